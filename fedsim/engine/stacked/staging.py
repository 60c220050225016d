"""Copying a step's weights and statistics out of the rows, all at once, in the form that GPU kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsim.engine.stacked.together import copy_together
from fedsim.state.layout import Layout, Slot, Views

_WIDE_DENSE = 2**16
"""A dense weight of this size stays in the rows, where its gradient's factors can update it directly."""


class Staged(NamedTuple):
    views: Views
    """The given views, some of them replaced by copies that have no gaps between clients."""
    rounded: list[Tensor | None]
    """For each weight, its copy in bf16, if autocast is expected to want one."""


class Staging:
    """Knows which tensors each layer would otherwise copy or cast for itself, with a kernel or two each.

    It goes by the kind of layer that holds a tensor. A wrong guess costs a copy, and changes no result.
    """

    def __init__(self, layout: Layout, bf16: bool) -> None:
        layers = {
            id(holder): module
            for module in layout.module.modules()
            for holder in (module._parameters, module._buffers)
        }

        def layer_of(slot: Slot) -> nn.Module | None:
            holder, _ = slot.homes[0]
            return layers.get(id(holder))

        def is_rounded(slot: Slot) -> bool:
            if not bf16 or slot.dtype != torch.float32:
                return False
            if isinstance(layer_of(slot), nn.Linear):
                return len(slot.shape) == 2 and slot.shape.numel() < _WIDE_DENSE
            return isinstance(layer_of(slot), nn.Conv2d)

        def is_joined(slot: Slot) -> bool:
            """These layers take all clients' values as one tensor, with each client a group of channels."""
            return isinstance(layer_of(slot), nn.Conv2d | _BatchNorm | nn.GroupNorm) and not is_rounded(slot)

        self._rounded = [is_rounded(slot) for slot in layout.slots["weights"]]
        self._joined = {
            kind: [is_joined(slot) for slot in layout.slots[kind]] for kind in ("weights", "buffers")
        }

    @torch.no_grad()
    def stage(self, views: Views) -> Staged:
        # Clients that share one expanded row also share their products, which copies would prevent.
        if len(views["weights"][0]) > 1 and views["weights"][0].stride(0) == 0:
            return Staged(views, [None] * len(self._rounded))
        copies: list[tuple[Tensor, Tensor]] = []

        def copy_of(view: Tensor, dtype: torch.dtype) -> Tensor:
            copy = torch.empty_like(view, dtype=dtype)
            copies.append((copy, view))
            return copy

        rounded = [
            copy_of(view, torch.bfloat16) if wanted else None
            for view, wanted in zip(views["weights"], self._rounded, strict=True)
        ]
        staged = dict(views)
        # A single client's tensors have no gaps.
        if len(views["weights"][0]) > 1:
            for kind, joined in self._joined.items():
                staged[kind] = [
                    copy_of(view, view.dtype) if wanted else view
                    for view, wanted in zip(views[kind], joined, strict=True)
                ]
        copy_together(copies)
        return Staged(staged, rounded)
