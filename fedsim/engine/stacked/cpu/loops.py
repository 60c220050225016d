"""Compiling a loop, and running it on tensors with as many threads as torch uses."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core.registry import cpu_target
from torch import Tensor

Array = np.ndarray
"""Flat, inside a loop. An index of type `uint64` spares Numba's test for a negative one."""

# Numba sets itself up as it first loads a loop. Here, the fork server does that once for all workers.
cpu_target.target_context.refresh()


def part(function: Callable[..., Any]) -> Callable[..., Any]:
    """A piece of a loop."""
    options: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, forceinline=True, **options)


def loop(function: Callable[..., None]) -> Callable[..., None]:
    """`function(low, high, *args)` is called as `(count, *args)`, and each thread takes a range.

    No two ranges may write the same number, so the result does not depend on the threads.
    Every call must pass the same types: processes that cache two signatures at once can swap their code.
    """
    # Numba names a loop's cache files after it.
    function.__qualname__ += f"_{_fingerprint()}"
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    # With no folder to write to, every process compiles for itself.
    with suppress(RuntimeError):
        compiled.enable_caching()

    def run(count: int, *args: Any) -> None:
        plain = [arg.detach().view(-1).numpy() if isinstance(arg, Tensor) else arg for arg in args]
        if not compiled.overloads:
            # Only saving the code can fail so, as on a full disk, and by then it is ready to use.
            with suppress(OSError):
                compiled(0, 0, *plain)
        threads = max(1, min(count, torch.get_num_threads()))
        ranges = [(count * i // threads, count * (i + 1) // threads) for i in range(threads)]
        others = [_helpers().submit(compiled, *span, *plain) for span in ranges[1:]]
        compiled(*ranges[0], *plain)
        for other in others:
            other.result()

    return run


@cache
def _fingerprint() -> str:
    """Of all that shapes the compiled code.

    Numba itself watches only a loop's own file, not those that it inlines. And it keeps the code for
    unlike CPUs in one index, which machines that share a folder can mix up by writing at once.
    """
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    machine = cpu_target.target_context.codegen().magic_tuple()
    facts = sources, machine, numba.__version__, os.environ.get("NUMBA_BOUNDSCHECK")
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, initializer=torch.set_flush_denormal, initargs=(True,))
