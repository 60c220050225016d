"""The rules for calls that name axes. Most are the same call on the rows, with each axis one further on."""

from collections.abc import Sequence
from functools import partial
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import kernels
from fedsim.engine.stacked.tensor import (
    Operand,
    Rule,
    Stacked,
    aligned,
    clients_of,
    rows_of,
    rule,
    shares_memory,
)

_AXIS_FIRST = "unsqueeze squeeze unflatten select narrow softmax log_softmax sum mean cumsum".split()  # noqa: SIM905
"""Functions and methods whose first argument after the tensor is `dim`."""
_AXIS_SECOND = ("split", "chunk")
_BASIC_INDICES = (int, slice, NoneType, EllipsisType)


def _shifted(dim: int, ndim: int) -> int:
    """The rows' axis for one client's. Counting from the end must not reach the clients."""
    if dim < -ndim:
        raise IndexError(f"Dimension {dim} is out of range")
    return dim + 1 if dim >= 0 else dim


def _wrapped(input: Stacked, rows: Tensor) -> Stacked:
    return input.view_of(rows) if shares_memory(input.raw, rows) else Stacked(rows)


def _along_axis(function: Rule, place: int, input: Operand, *args: Any, **kwargs: Any) -> Any:
    """`place` is that of `dim` among the arguments after the tensor."""
    dim = args[place] if len(args) > place else kwargs.get("dim")
    others = (*args, *kwargs.values())
    if type(dim) is not int or any(isinstance(value, Operand) for value in others) or not input.ndim:
        return None
    adds_axis = function in (torch.unsqueeze, Tensor.unsqueeze)
    dim = _shifted(dim, input.ndim + 1 if adds_axis else input.ndim)
    if len(args) > place:
        args = (*args[:place], dim, *args[place + 1 :])
    else:
        kwargs["dim"] = dim
    # `squeeze(0, 1)` names a second axis.
    if function in (torch.squeeze, Tensor.squeeze) and len(args) > 1:
        return None
    assert isinstance(input, Stacked)
    result = function(input.rows, *args, **kwargs)
    if isinstance(result, Tensor):
        return _wrapped(input, result)
    return tuple(_wrapped(input, part) for part in result)


def _sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[int] | None:
    """The numbers in `f(2, 3)` or `f((2, 3))`. None for any other form."""
    sizes = args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args
    return None if kwargs or not all(isinstance(size, int) for size in sizes) else sizes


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
def _reshape(input: Stacked, *args: Any, **kwargs: Any) -> Stacked | None:
    sizes = _sizes(args, kwargs)
    if sizes is None:
        return None
    # `view` would refuse the memory order, which the model's author never chose.
    return input.view_of(_in_order(input.rows).reshape(len(input.raw), *sizes))


@rule(torch.transpose, Tensor.transpose)
def _transpose(input: Stacked, dim0: int, dim1: int) -> Stacked | None:
    if not input.ndim:
        return None
    return input.view_of(input.rows.transpose(_shifted(dim0, input.ndim), _shifted(dim1, input.ndim)))


@rule(torch.permute, Tensor.permute)
def _permute(input: Stacked, *args: Any, **kwargs: Any) -> Stacked | None:
    dims = _sizes(args, kwargs)
    if dims is None:
        return None
    return input.view_of(input.rows.permute(0, *(_shifted(dim, input.ndim) for dim in dims)))


@rule(Tensor.expand)
def _expand(input: Stacked, *args: Any, **kwargs: Any) -> Stacked | None:
    sizes = _sizes(args, kwargs)
    return None if sizes is None else input.view_of(aligned(input, len(sizes)).expand(-1, *sizes))


@rule(torch.unbind, Tensor.unbind)
def _unbind(input: Stacked, dim: int = 0) -> tuple[Stacked, ...]:
    unbind = kernels.Unbind.apply if input.is_cpu else torch.unbind
    return tuple(map(input.view_of, unbind(input.rows, _shifted(dim, input.ndim))))


@rule(Tensor.is_contiguous)
def _is_contiguous(input: Stacked, **kwargs: Any) -> bool:
    return input.raw[0].is_contiguous(**kwargs)


@rule(Tensor.contiguous)
def _contiguous(input: Stacked, **kwargs: Any) -> Stacked | None:
    if kwargs:
        return None
    return input if _is_contiguous(input) else Stacked(input.rows.contiguous())


@rule(Tensor.__getitem__)
def _getitem(input: Operand, index: Any) -> Stacked | None:
    parts = index if isinstance(index, tuple) else (index,)
    if not isinstance(input, Stacked) or not all(type(part) in _BASIC_INDICES for part in parts):
        return None
    return input.view_of(input.rows[(slice(None), *parts)])


def _join(function: Rule, tensors: Sequence[Operand], dim: int = 0, **kwargs: Any) -> Stacked | None:
    ndim = tensors[0].ndim
    # `cat` passes over an empty vector among tensors of any shape.
    if kwargs or any(tensor.ndim != ndim for tensor in tensors):
        return None
    clients = clients_of(*tensors)
    dim = _shifted(dim, ndim + 1 if function is torch.stack else ndim)
    return Stacked(function([rows_of(tensor, clients) for tensor in tensors], dim))


for _place, _names in enumerate([_AXIS_FIRST, _AXIS_SECOND]):
    for _function in (getattr(owner, name) for owner in (torch, Tensor) for name in _names):
        rule(_function)(partial(_along_axis, _function, _place))
for _function in (F.softmax, F.log_softmax):
    rule(_function)(partial(_along_axis, _function, 0))
for _function in (torch.cat, torch.stack):
    rule(_function)(partial(_join, _function))
