"""The rules for normalisation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import filler
from fedsim.engine.stacked.tensor import Operand, Stacked, aligned, grouped, rows_of, rule, shared, ungrouped


def _joined(value: Operand | None, clients: int) -> Tensor | None:
    """All clients' values for their channels, as one vector."""
    # With one channel, `flatten` gives a strided view, which BatchNorm's CPU kernel misreads as dense.
    return None if value is None else rows_of(value, clients).flatten().contiguous()


@rule(F.batch_norm)
def _batch_norm(
    input: Stacked,
    running_mean: Stacked | None,
    running_var: Stacked | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Stacked:
    clients = len(input.raw)
    mean, var, scale, shift = (_joined(value, clients) for value in (running_mean, running_var, weight, bias))
    masked = filler.current()
    normalise = F.batch_norm if masked is None else masked.batch_norm
    output = normalise(grouped(input.rows), mean, var, scale, shift, training, momentum, eps)
    # The kernel has updated the joined statistics, which may be copies.
    for kept, updated in ((running_mean, mean), (running_var, var)):
        if training and kept is not None and updated is not None:
            kept.raw = updated.view(clients, -1)
    return Stacked(ungrouped(output, clients))


@rule(F.group_norm)
def _group_norm(
    input: Stacked,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Stacked:
    clients = len(input.raw)
    scale = _joined(weight, clients)
    shift = _joined(bias, clients)
    images = grouped(input.rows)
    if torch.is_grad_enabled() and not images.requires_grad:
        # Torch 2.11's channels-last backward pass crashes unless the input wants a gradient.
        images = images.contiguous()
    output = F.group_norm(images, num_groups * clients, scale, shift, eps)
    return Stacked(ungrouped(output, clients))


def _for_all(value: Operand | None) -> Tensor | None:
    """The weight as torch's own kernel can take it: a lone client's, or one that all share."""
    if isinstance(value, Stacked) and len(value.raw) == 1:
        return value.rows.squeeze(0)
    return None if value is None else shared(value)


def _scaled(normal: Tensor, weight: Operand | None, bias: Operand | None) -> Stacked:
    """Normalised rows under each client's own weight and bias."""
    ndim = normal.ndim - 1
    if weight is None:
        output = normal if bias is None else normal + aligned(bias, ndim)
    elif bias is None:
        output = normal * aligned(weight, ndim)
    else:
        output = torch.addcmul(aligned(bias, ndim), normal, aligned(weight, ndim))
    return Stacked(output.to(normal.dtype))


@rule(F.layer_norm)
def _layer_norm(
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Stacked | None:
    if not isinstance(input, Stacked):
        return None
    scale = _for_all(weight)
    shift = _for_all(bias)
    if scale is not None and (bias is None or shift is not None):
        return Stacked(F.layer_norm(input.rows, normalized_shape, scale, shift, eps))
    return _scaled(F.layer_norm(input.rows, normalized_shape, eps=eps), weight, bias)


@rule(F.rms_norm)
def _rms_norm(
    input: Operand, normalized_shape: Sequence[int], weight: Operand | None = None, eps: float | None = None
) -> Stacked | None:
    if not isinstance(input, Stacked):
        return None
    scale = _for_all(weight)
    normal = F.rms_norm(input.rows, normalized_shape, scale, eps)
    return _scaled(normal, weight if scale is None else None, None)
