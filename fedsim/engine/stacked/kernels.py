"""Faster forms of the dense layer, flattening and dropout."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import cpu

Factors = list[tuple[Tensor, Tensor]]
"""Pairs of [n, out, batch] and [n, batch, in], whose products add up to a dense weight's gradient."""
# Up to this batch the product is bound by memory, and gains nothing from bf16.
_SMALL_BATCH = 32
_WIDE = 2**18


def dense(inputs: Tensor, weight: Tensor, bias: Tensor | None, factors: Factors | None) -> Tensor:
    """[n, batch, in] times the transpose of [n, out, in]. The weight's gradient may go to `factors`."""
    device = inputs.device.type
    if torch.is_autocast_enabled(device) and weight.dtype == torch.float32:
        inputs, weight = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (inputs, weight))
        factors = factors if inputs.shape[1] <= _SMALL_BATCH else None
    return _Dense.apply(inputs, weight, bias, factors)


def product(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """A batched matrix product whose left side is a gradient, and so may be mostly zeros."""
    batch, outputs = sorted(left.shape[1:])
    is_wide = batch <= _SMALL_BATCH and outputs * right.shape[2] >= _WIDE
    if is_wide and cpu.serves(left):
        total = cpu.sparse_product(left, right, add_to)
        if total is not None:
            return total
    return torch.bmm(left, right) if add_to is None else add_to.baddbmm_(left, right)


class _Dense(torch.autograd.Function):
    """`bmm`'s own backward pass gives the weight's gradient transposed, which is slow to copy."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, factors: Factors | None
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.factors = factors
        output = torch.bmm(inputs, weight.mT)
        return output if bias is None else output.add_(bias.unsqueeze(1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs = product(grad, weight) if ctx.needs_input_grad[0] else None
        for_bias = grad.sum(1) if ctx.needs_input_grad[2] else None
        if ctx.factors is None:
            return for_inputs, torch.bmm(grad.mT, inputs), for_bias, None
        # Detached, or a layer that is applied twice would keep its own graph alive for ever.
        ctx.factors.append((grad.mT, inputs.detach()))
        return for_inputs, None, for_bias, None


class Contiguous(torch.autograd.Function):
    """A contiguous copy whose gradient returns to the original's memory order, as earlier layers want it."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.strides = torch.empty_like(values).stride()
        return values.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.new_empty_strided(grad.shape, ctx.strides).copy_(grad)


class Unbind(torch.autograd.Function):
    """Its gradient is gathered in the original's memory order, which saves attention's input a copy."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, dim: int) -> tuple[Tensor, ...]:
        ctx.layout = values.shape, torch.empty_like(values).stride()
        ctx.dim = dim
        return values.unbind(dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        whole = grads[0].new_empty_strided(*ctx.layout)
        for part, grad in zip(whole.unbind(ctx.dim), grads, strict=True):
            part.copy_(grad)
        return whole, None


def dropout(values: Tensor, p: float) -> Tensor:
    """`F.dropout`, whose random numbers are slow on a CPU."""
    return cpu.drop_out(values, p) if cpu.serves(values) and 0 < p < 1 else F.dropout(values, p)


def token_dropout(values: Tensor, p: float) -> Tensor:
    """Dropout on so many values that a CPU gains from its own kernel even if they must be cast for it."""
    if values.is_cpu and values.dtype == torch.bfloat16 and cpu.is_enabled():
        return dropout(values.float(), p).to(values.dtype)
    return dropout(values, p)
