"""The rules for calls that treat each value alone: arithmetic, activations, casts and dropout."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import kernels
from fedsim.engine.stacked.tensor import Counter, Operand, Rule, Stacked, aligned, is_batch, rule

_NAMES = """sub mul div pow neg abs square sqrt rsqrt exp log sin cos tanh sigmoid erf clamp maximum minimum
    eq ne lt le gt ge logical_not masked_fill where""".split()  # noqa: SIM905
"""Each is both a function of torch and a method."""
_OPERATORS = "radd sub rsub mul rmul truediv rtruediv pow neg and or invert eq ne lt le gt ge".split()  # noqa: SIM905
FUNCTIONS = (
    *(getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES),
    *(getattr(Tensor, f"__{name}__") for name in _OPERATORS),
    *(F.gelu, F.silu, F.mish, F.elu, F.leaky_relu, F.softplus),
)
SUMS = (Tensor.__add__, Tensor.add, torch.add)
CASTS = (Tensor.to, Tensor.type_as, Tensor.float, Tensor.double, Tensor.long, Tensor.int, Tensor.bool)


def _pointwise(function: Rule, *args: Any, **kwargs: Any) -> Stacked | None:
    """One call on all the rows, which broadcast as each client's tensors would."""
    if kwargs.get("inplace") or any(isinstance(value, Operand) for value in kwargs.values()):
        return None
    # A client's lone number counts for less in choosing the result's dtype than its rows would.
    if any(is_batch(value, 0) for value in args):
        return None
    # With one argument, `where` lists places.
    if function is torch.where and len(args) == 1:
        return None
    ndim = max(value.ndim for value in args if isinstance(value, Operand))
    return Stacked(function(*(aligned(value, ndim) for value in args), **kwargs))


def _add(in_place: bool, left: Any, right: Any, **kwargs: Any) -> Stacked | None:
    """Also in place, for residual connections and step counters."""
    if in_place and isinstance(left, Counter) and isinstance(right, int) and not kwargs:
        return left.count(right)
    if not isinstance(left, Stacked) or not (isinstance(right, int) or is_batch(right, left.ndim)):
        return None if in_place else _pointwise(torch.add, left, right, **kwargs)
    total = torch.add(left.rows, right if isinstance(right, int) else right.rows, **kwargs)
    if not in_place:
        return Stacked(total)
    left.raw = total.to(left.raw.dtype)
    return left


def _cast(function: Rule, input: Operand, *args: Any, **kwargs: Any) -> Operand | None:
    if "memory_format" in kwargs or any(isinstance(value, Stacked) for value in kwargs.values()):
        return None
    # Another tensor is only there to lend its dtype and device.
    args = tuple(value.raw if isinstance(value, Stacked) else value for value in args)
    if not isinstance(input, Stacked):
        return function(input, *args, **kwargs)
    rows = function(input.rows, *args, **kwargs)
    return input if rows is input.rows else Stacked(rows)


@rule(F.relu, torch.relu, Tensor.relu)
def _relu(input: Stacked, inplace: bool = False) -> Stacked | None:
    """Only marks the tensor. The ReLU is applied when its value is needed."""
    # Applied later, outside a `no_grad` block, it would get a gradient that it must not have.
    if not torch.is_grad_enabled() and not input.pending and input.requires_grad:
        return None
    output = input.written() if inplace else input.twin()
    output.owes_relu = True
    return output


@rule(F.dropout)
def _dropout(input: Stacked, p: float = 0.5, training: bool = True, inplace: bool = False) -> Stacked:
    if not training or not p:
        return input
    output = input if inplace else input.twin()
    drop = kernels.token_dropout if input.ndim == 3 else kernels.dropout
    output.raw = drop(input.raw, p)
    return output


@rule(torch.is_floating_point)
def _is_floating_point(input: Stacked) -> bool:
    return input.raw.is_floating_point()


for _function in FUNCTIONS:
    rule(_function)(partial(_pointwise, _function))
for _function in CASTS:
    rule(_function)(partial(_cast, _function))
rule(*SUMS)(partial(_add, False))
rule(Tensor.__iadd__, Tensor.add_)(partial(_add, True))
rule(torch.relu_, Tensor.relu_)(partial(_relu, inplace=True))
