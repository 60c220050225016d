"""The tuned engine's kernels for a CPU: loops over fp32 vectors, which Numba compiles for the machine.

This module is their only door. It imports Numba when a kernel is first called, so other runs never load it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    Lazy = Callable[[], Tensor]

RUNTIME = f"{__name__}.loops"
"""The module whose import sets Numba up. A fork server can do that once for all of its workers."""


def is_enabled() -> bool:
    """With FEDSIM_NUMBA=0 a CPU runs torch's own kernels, as a GPU does."""
    return os.environ.get("FEDSIM_NUMBA") != "0"


def serves(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.itemsize == 4 and is_enabled()


def conv2d(
    images: Tensor, kernel: Tensor, bias: Tensor | None, padding: tuple[int, int], stock: Lazy, exact: bool
) -> tuple[Lazy, Callable[[Lazy], Tensor]]:
    """The convolution alone, and together with a 2 x 2 max-pool. `stock` is torch's, and `exact` fp32."""
    from fedsim.engine.stacked.cpu import pooled, winograd

    # bf16 is too coarse for Winograd, which rounds partial sums.
    if exact and winograd.pays(images, kernel, padding):
        stock = partial(winograd.conv3x3, images, kernel, bias, padding)
    return stock, partial(pooled.conv2d, images, kernel, bias, padding)


def sparse_product(left: Tensor, right: Tensor, add_to: Tensor | None) -> Tensor | None:
    """A batched product that skips the zeros of `left`. None if it has too few of them."""
    from fedsim.engine.stacked.cpu import dense

    if not dense.pays(left):
        return None
    total = left.new_zeros(*left.shape[:2], right.shape[2]) if add_to is None else add_to
    return dense.add_product(total, left, right)


def drop_out(values: Tensor, p: float) -> Tensor:
    from fedsim.engine.stacked.cpu import dropout

    return dropout.dropout(values, p)
