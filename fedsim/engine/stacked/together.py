"""Copying or adding to many of a model's tensors with one kernel on a GPU.

A tensor's [client, ...] view of the rows has gaps between its clients, and torch's `_foreach_` operations
take such tensors one kernel each. One client's part has no gaps, so they are given those parts instead.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_MOST_CLIENTS = 16
"""A kernel takes some 64 parts. With more clients than this, a kernel for each tensor is about as few."""


def copy_together(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """`target.copy_(source)` for each pair of [client, ...] tensors, in any order. Dtypes may differ."""
    by_dtypes: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in pairs:
        if _is_worth_splitting(target) and _lie_alike(target, source):
            targets, sources = by_dtypes[target.dtype, source.dtype]
            targets += target.unbind()
            sources += source.unbind()
        else:
            target.copy_(source)
    for targets, sources in by_dtypes.values():
        torch._foreach_copy_(targets, sources)


def add_together(targets: list[Tensor], amounts: list[int]) -> None:
    """`target += amount` for each [client, ...] tensor."""
    parts: list[Tensor] = []
    repeated: list[int] = []
    for target, amount in zip(targets, amounts, strict=True):
        own = target.unbind() if _is_worth_splitting(target) else (target,)
        parts += own
        repeated += [amount] * len(own)
    if parts:
        torch._foreach_add_(parts, repeated)


def _is_worth_splitting(rows: Tensor) -> bool:
    return not rows.is_cpu and len(rows) <= _MOST_CLIENTS


def _lie_alike(target: Tensor, source: Tensor) -> bool:
    """A single pair in unlike memory orders would cost every part in the list a kernel of its own."""
    if target.shape != source.shape or target.device != source.device:
        return False
    axes = range(1, target.ndim)
    return all(target.size(axis) == 1 or target.stride(axis) == source.stride(axis) for axis in axes)
