"""How the common layers, convolution and pooling apart, run for many clients at once."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import filler, kernels, low_rank
from fedsim.engine.stacked.tensor import (
    Counter,
    Operand,
    Stacked,
    grouped,
    is_batch,
    rows_of,
    rule,
    shares_memory,
    ungrouped,
)


def _joined(value: Operand | None, clients: int) -> Tensor | None:
    """All clients' values for their channels, as one vector."""
    # With one channel, `flatten` gives a strided view, which BatchNorm's CPU kernel misreads as dense.
    return None if value is None else rows_of(value, clients).flatten().contiguous()


@rule(F.linear)
def _linear(input: Stacked, weight: Stacked, bias: Operand | None = None) -> Stacked | None:
    if not isinstance(input, Stacked) or not is_batch(weight, 2):
        return None
    rows = input.rows
    offset = None if bias is None else rows_of(bias, len(rows))
    if isinstance(weight, low_rank.Withheld):
        return Stacked(weight.layer.linear(rows, weight.raw, offset))
    matrix = weight.rows
    # An input that is itself a weight may have taken its step by the time the factors are multiplied.
    factors = None if shares_memory(rows, matrix) else weight.factors
    if rows.ndim == 3:
        return Stacked(kernels.dense(rows, matrix, offset, factors))
    output = kernels.dense(rows.reshape(len(rows), -1, rows.shape[-1]), matrix, offset, factors)
    return Stacked(output.view(*rows.shape[:-1], -1))


@rule(F.embedding)
def _embedding(
    input: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Stacked | None:
    """`vmap` joins the tables too, but then pads only the first client's and reads past each one's end."""
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("an embedding with max_norm or scale_grad_by_freq")
    if not isinstance(weight, Stacked):
        return None
    clients, size = weight.rows.shape[:2]
    ids = rows_of(input, clients)
    starts = size * torch.arange(clients, device=ids.device).view(-1, *[1] * (ids.ndim - 1))
    output = F.embedding((ids + starts).where((ids >= 0) & (ids < size), -1), weight.rows.flatten(0, 1))
    if padding_idx is not None:
        output = output.where((ids != padding_idx % size)[..., None], output.detach())
    return Stacked(output)


@rule(F.embedding_bag)
def _embedding_bag(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("an embedding bag")


@rule(F.multi_head_attention_forward)
def _attention(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("nn.MultiheadAttention")


@rule(F.relu, torch.relu, Tensor.relu)
def _relu(input: Stacked, inplace: bool = False) -> Stacked | None:
    """Only marks the tensor. The ReLU is applied when its value is needed."""
    # Applied later, outside a `no_grad` block, it would get a gradient that it must not have.
    if not torch.is_grad_enabled() and not input.pending and input.requires_grad:
        return None
    output = input.written() if inplace else input.twin()
    output.owes_relu = True
    return output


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


@rule(F.dropout)
def _dropout(input: Stacked, p: float = 0.5, training: bool = True, inplace: bool = False) -> Stacked:
    if not training or not p:
        return input
    output = input if inplace else input.twin()
    output.raw = kernels.dropout(input.raw, p)
    return output


def _in_order(rows: Tensor) -> Tensor:
    """Images in the default memory order, so that they can be reshaped."""
    return rows if rows.ndim != 5 or rows.is_contiguous() else kernels.Contiguous.apply(rows)


@rule(torch.flatten, Tensor.flatten)
def _flatten(input: Stacked, start_dim: int = 0, end_dim: int = -1) -> Stacked | None:
    if not input.ndim:
        return None
    first = start_dim % input.ndim + 1
    last = end_dim % input.ndim + 1
    return input.view_of(_in_order(input.rows).flatten(first, last))


@rule(Tensor.view, Tensor.reshape, torch.reshape)
def _reshape(input: Stacked, *shape: Any) -> Stacked:
    # `view` would refuse the memory order, which the model's author never chose.
    sizes = shape if isinstance(shape[0], int) else shape[0]
    return input.view_of(_in_order(input.rows).reshape(len(input.raw), *sizes))


def _add(in_place: bool, left: Any, right: Any, **kwargs: Any) -> Stacked | None:
    """Residual connections and step counters, without the cost of entering `vmap`."""
    if in_place and isinstance(left, Counter) and isinstance(right, int) and not kwargs:
        return left.count(right)
    if not isinstance(left, Stacked) or not (isinstance(right, int) or is_batch(right, left.ndim)):
        return None
    total = torch.add(left.rows, right if isinstance(right, int) else right.rows, **kwargs)
    if not in_place:
        return Stacked(total)
    left.raw = total.to(left.raw.dtype)
    return left


rule(Tensor.__add__, Tensor.add, torch.add)(partial(_add, False))
rule(Tensor.__iadd__, Tensor.add_)(partial(_add, True))
rule(torch.relu_, Tensor.relu_)(partial(_relu, inplace=True))
