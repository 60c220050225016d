"""How the common layers run for many clients at once.

Images lie in memory as [batch, height, width, client, channel]. That is one channels-last batch in
which each client is a group of channels, so convolution, pooling and normalisation take one call each.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.training import kernels
from fedsim.training.stacked import RULES, Stacked

Rule = Callable[..., Any]
Operand = Stacked | Tensor


def rule(*functions: Rule) -> Callable[[Rule], Rule]:
    def register(serve: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, serve))
        return serve

    return register


def _grouped(rows: Tensor) -> Tensor:
    """[client, batch, channel, ...] as [batch, client * channel, ...]."""
    if rows.ndim != 5:
        return rows.transpose(0, 1).flatten(1, 2)
    return rows.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def _ungrouped(grouped: Tensor, clients: int) -> Tensor:
    return grouped.unflatten(1, (clients, -1)).transpose(0, 1)


def _rows(value: Operand, clients: int) -> Tensor:
    """A frozen weight is one tensor for all clients."""
    return value.rows if isinstance(value, Stacked) else value.expand(clients, *value.shape)


def _joined(value: Operand | None, clients: int) -> Tensor | None:
    return None if value is None else _rows(value, clients).flatten()


def _is_batch(value: Operand, ndim: int) -> bool:
    return isinstance(value, Stacked) and value.ndim == ndim


@rule(F.conv2d)
def _conv2d(
    input: Stacked,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Stacked | None:
    if not _is_batch(input, 4):
        return None
    clients = len(input.raw)
    kernel = _rows(weight, clients).permute(0, 1, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)
    output = kernels.conv2d(
        _grouped(input.rows), kernel, _joined(bias, clients), stride, padding, dilation, groups * clients
    )
    return Stacked(_ungrouped(output, clients))


@rule(F.linear)
def _linear(input: Stacked, weight: Operand, bias: Operand | None = None) -> Stacked | None:
    if not isinstance(input, Stacked) or not _is_batch(weight, 2):
        return None
    clients = len(input.raw)
    output = kernels.dense(input.rows.reshape(clients, -1, input.shape[-1]), _rows(weight, clients))
    if bias is not None:
        output = output + _rows(bias, clients)[:, None].to(output.dtype)
    return Stacked(output.view(*input.raw.shape[:-1], -1))


@rule(F.relu, torch.relu, Tensor.relu)
def _relu(input: Stacked, inplace: bool = False) -> Stacked:
    output = input if inplace else Stacked(input.raw)
    output.owes_relu = True
    return output


@rule(F.max_pool2d)
def _max_pool2d(input: Stacked, *args: Any, **kwargs: Any) -> Stacked | None:
    if input.ndim != 4:
        return None
    output = F.max_pool2d(_grouped(input.raw), *args, **kwargs)
    return Stacked(_ungrouped(output, len(input.raw)), input.owes_relu)


def _by_channel(function: Rule, input: Stacked, *args: Any, **kwargs: Any) -> Stacked | None:
    if input.ndim != 4:
        return None
    return Stacked(_ungrouped(function(_grouped(input.rows), *args, **kwargs), len(input.raw)))


for _function in (F.avg_pool2d, F.adaptive_avg_pool2d):
    rule(_function)(partial(_by_channel, _function))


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
    output = F.batch_norm(_grouped(input.rows), mean, var, scale, shift, training, momentum, eps)
    # The kernel has updated the joined statistics, which are copies whenever there are several clients.
    for kept, updated in ((running_mean, mean), (running_var, var)):
        if training and kept is not None and updated is not None:
            kept.raw = updated.view(clients, -1)
    return Stacked(_ungrouped(output, clients))


@rule(F.group_norm)
def _group_norm(
    input: Stacked,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Stacked:
    clients = len(input.raw)
    scale, shift = _joined(weight, clients), _joined(bias, clients)
    output = F.group_norm(_grouped(input.rows), num_groups * clients, scale, shift, eps)
    return Stacked(_ungrouped(output, clients))


@rule(F.dropout)
def _dropout(input: Stacked, p: float = 0.5, training: bool = True, inplace: bool = False) -> Stacked:
    if not training or not p:
        return input
    output = input if inplace else Stacked(input.raw, input.owes_relu)
    output.raw = kernels.dropout(input.raw, p)
    return output


@rule(torch.flatten, Tensor.flatten)
def _flatten(input: Stacked, start_dim: int = 0, end_dim: int = -1) -> Stacked | None:
    if not input.ndim:
        return None
    return Stacked(input.rows.flatten(start_dim % input.ndim + 1, end_dim % input.ndim + 1))


@rule(Tensor.view, Tensor.reshape, torch.reshape)
def _reshape(input: Stacked, *shape: Any) -> Stacked:
    # `view` would refuse the memory order, which the model's author never chose.
    sizes = shape if isinstance(shape[0], int) else shape[0]
    return Stacked(input.rows.reshape(len(input.raw), *sizes))


def _add(in_place: bool, left: Any, right: Any, **kwargs: Any) -> Stacked | None:
    """Residual connections and step counters, without the cost of entering `vmap`."""
    if not isinstance(left, Stacked) or not (isinstance(right, int) or _is_batch(right, left.ndim)):
        return None
    total = torch.add(left.rows, right if isinstance(right, int) else right.rows, **kwargs)
    if not in_place:
        return Stacked(total)
    left.raw = total.to(left.raw.dtype)
    return left


rule(Tensor.__add__, Tensor.add, torch.add)(partial(_add, False))
rule(Tensor.__iadd__, Tensor.add_)(partial(_add, True))
rule(torch.relu_, Tensor.relu_)(partial(_relu, inplace=True))
