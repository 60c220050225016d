"""Faster forms of the dense layer, flattening and dropout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Factors = list[tuple[Tensor, Tensor]]
"""Pairs of [n, out, batch] and [n, batch, in], whose products add up to a dense weight's gradient."""
# Up to this batch the product is bound by memory, and gains nothing from bf16.
_SMALL_BATCH = 32
_WIDE = 2**18


def dense(inputs: Tensor, weight: Tensor, factors: Factors | None) -> Tensor:
    """[n, batch, in] times the transpose of [n, out, in]. The weight's gradient may go to `factors`."""
    device = inputs.device.type
    if torch.is_autocast_enabled(device) and weight.dtype == torch.float32:
        inputs, weight = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (inputs, weight))
        factors = factors if inputs.shape[1] <= _SMALL_BATCH else None
    return _Dense.apply(inputs, weight, factors)


def product(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """A batched matrix product whose left side is a gradient, and so may be mostly zeros."""
    batch, outputs = sorted(left.shape[1:])
    is_wide = batch <= _SMALL_BATCH and outputs * right.shape[2] >= _WIDE
    if is_wide and left.is_cpu and left.dtype == torch.float32:
        from fedsim.training.cpu import dense

        if dense.pays(left):
            total = left.new_zeros(*left.shape[:2], right.shape[2]) if add_to is None else add_to
            return dense.add_product(total, left, right)
    return torch.bmm(left, right) if add_to is None else add_to.baddbmm_(left, right)


class _Dense(torch.autograd.Function):
    """`bmm`'s own backward pass gives the weight's gradient transposed, which is slow to copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, factors: Factors | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.factors = factors
        return torch.bmm(inputs, weight.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs = product(grad, weight) if ctx.needs_input_grad[0] else None
        if ctx.factors is None:
            return for_inputs, torch.bmm(grad.mT, inputs), None
        # Detached, or a layer that is applied twice would keep its own graph alive for ever.
        ctx.factors.append((grad.mT, inputs.detach()))
        return for_inputs, None, None


class Contiguous(torch.autograd.Function):
    """A contiguous copy whose gradient returns to the original's memory order, as earlier layers want it."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.strides = torch.empty_like(values).stride()
        return values.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.new_empty_strided(grad.shape, ctx.strides).copy_(grad)


def dropout(values: Tensor, p: float) -> Tensor:
    """`F.dropout`. On a CPU it spends 16 random bits on a value, and scales by the chance that they give."""
    dropped = round(p * 2**16)
    if not values.is_cpu or not 0 < dropped < 2**16:
        return F.dropout(values, p)
    seed = int(torch.randint(2**62, ()))
    keep = torch.from_numpy((random_bits(values.numel(), seed) >= dropped).view(np.uint8))
    # Laid out like the values, so that the product runs straight through memory.
    mask = keep.as_strided(values.shape, torch.empty_like(values).stride()).to(values.dtype)
    return values * mask.mul_(2**16 / (2**16 - dropped))


def random_bits(count: int, seed: int) -> np.ndarray:
    """Uniform 16-bit numbers, several times faster than from torch's CPU generator."""
    return np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
