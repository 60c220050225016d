"""Setting a worker's process, and torch in it, up for speed and for runs that repeat."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def configure_process(device: torch.device, threads: int, deterministic: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    # Subnormal numbers, which decaying momentum reaches, slow a CPU down many times over.
    torch.set_flush_denormal(True)
    libc = ctypes.CDLL(None)
    if sys.platform == "linux" and hasattr(libc, "mallopt"):
        # Otherwise each step returns its large tensors to the system, and the next faults them in again.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device)
        # Even turning it off would import the compiler, which takes a second.
        if deterministic:
            torch.use_deterministic_algorithms(True)


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that start within this block do not take a core from another thread when they wake.

    Gloo's polling thread would take it from the thread that it waits for: 2 ms a collective in place of 0.3.
    Threads that compute must be left out, or on a busy machine each kernel waits for a whole time slice.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            # Sandboxes may refuse.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def configure_kernels() -> None:
    """Call it once the user's files have run, since scripts often set these for a whole process."""
    # Kernels that are picked by timing, or that add in any order, would make runs unrepeatable.
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    # fp32 means all of its 24 bits, on any card. TF32 keeps 11.
    torch.backends.fp32_precision = "none"  # type: ignore[attr-defined]
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
