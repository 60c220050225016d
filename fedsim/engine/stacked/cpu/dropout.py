"""Dropout in one pass. Each value's fate is a hash of its place, so no mask is drawn or kept."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.engine.stacked.cpu.loops import Array, loop, part


def dropout(values: Tensor, p: float) -> Tensor:
    """For 0 < p < 1."""
    return _Dropout.apply(values, float(p), tuple(torch.randint(2**32, (2,)).tolist()))


class _Dropout(torch.autograd.Function):
    """The backward pass makes the same mask again from the same keys."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, p: float, keys: tuple[int, int]) -> Tensor:
        # Places are counted in the order of memory, which the gradient must then share.
        order = sorted(range(values.ndim), key=values.stride, reverse=True)
        ctx.rule = order, p, keys
        return _masked(values, *ctx.rule)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _masked(grad, *ctx.rule), None, None


def _masked(values: Tensor, order: list[int], p: float, keys: tuple[int, int]) -> Tensor:
    source = values.permute(order).contiguous()
    target = torch.empty_like(source)
    _drop(source.numel(), target, source, int(p * 2**32), 1 / (1 - p), keys)
    return target.permute(np.argsort(order).tolist())


@part
def _mixed(bits: Any) -> Any:
    """MurmurHash3's finaliser: each bit of the input flips each bit of the result half of the time."""
    bits = np.uint32((bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ bits >> np.uint32(16))


@loop
def _drop(
    low: int, high: int, target: Array, source: Array, cut: int, scale: float, keys: tuple[int, int]
) -> None:
    for at in range(np.uint64(low), np.uint64(high)):
        bits = _mixed(np.uint32(_mixed(np.uint32(np.uint32(at) + np.uint32(keys[0]))) ^ np.uint32(keys[1])))
        target[at] = source[at] * (np.float32(scale) if bits >= np.uint32(cut) else np.float32(0))
