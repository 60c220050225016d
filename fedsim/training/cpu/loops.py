"""Compiling a loop, and running it on tensors with as many threads as torch uses."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba.core.registry import cpu_target
from torch import Tensor

Array = np.ndarray
"""Flat, inside a loop."""

# Numba sets itself up as it first loads a loop. Here, the fork server does that once for all workers.
cpu_target.target_context.refresh()


def part(function: Callable[..., Any]) -> Callable[..., Any]:
    """A piece of a loop."""
    options: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, forceinline=True, **options)


def loop(function: Callable[..., None]) -> Callable[..., None]:
    """`function(low, high, *args)` is called as `(count, *args)`, and each thread takes a range.

    No two ranges may write the same number, so the result does not depend on the threads.
    """
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    # With no folder to write to, every process compiles for itself.
    with suppress(RuntimeError):
        compiled.enable_caching()

    def run(count: int, *args: Any) -> None:
        plain = [arg.detach().view(-1).numpy() if isinstance(arg, Tensor) else arg for arg in args]
        threads = max(1, min(count, torch.get_num_threads()))
        ranges = [(count * i // threads, count * (i + 1) // threads) for i in range(threads)]
        others = [_helpers().submit(compiled, *span, *plain) for span in ranges[1:]]
        compiled(*ranges[0], *plain)
        for other in others:
            other.result()

    return run


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, initializer=torch.set_flush_denormal, initargs=(True,))
