"""Making one worker ready: its process and its trainer."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import nn

from fedsim.hooks import Hooks
from fedsim.runtime.job import Job
from fedsim.runtime.kit import Kit
from fedsim.runtime.memory import Footprint, gpu_room
from fedsim.training.engines import Engine, Tuned
from fedsim.training.graphs import Graphs
from fedsim.training.local import Trainer
from fedsim.training.model.snapshot import Snapshot
from fedsim.training.store import Store

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_process(device: torch.device, threads: int, deterministic: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    # Subnormal numbers, which decaying momentum reaches, slow a CPU down many times over.
    torch.set_flush_denormal(True)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # Otherwise each step returns its large tensors to the system, and the next faults them in again.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Gloo's polling thread, which inherits this, would otherwise take the core from the thread that it
        # is waiting for: 2 ms a collective in place of 0.3. Sandboxes may refuse.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device)
        # Even turning it off would import the compiler, which takes a second.
        if deterministic:
            torch.use_deterministic_algorithms(True)


def configure_kernels() -> None:
    """Call it once the user's files have run, since scripts often set these for a whole process."""
    # Kernels that are picked by timing, or that add in any order, would make runs unrepeatable.
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    # fp32 means all of its 24 bits, on any card. TF32 keeps 11.
    torch.backends.fp32_precision = "none"  # type: ignore[attr-defined]
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")


def make_trainer(
    job: Job, kit: Kit, engine: Engine, workers: int, note: Callable[[str], None]
) -> tuple[Trainer, Store]:
    device = kit.layout.device
    traits = job.findings.traits
    footprint = Footprint(job.experiment, kit, traits)
    room = gpu_room(job.findings.placement, device)
    tuned = isinstance(engine, Tuned)
    wave = footprint.wave(workers, room) if tuned else 1
    graphs = _make_graphs(job, kit, note) if tuned and room else None
    shape = wave, footprint.batch
    trainer = Trainer(engine, traits, kit.optimizer, kit.hooks, kit.inputs, kit.template, shape, graphs)
    on_device = room is not None and footprint.store_fits(workers, wave, room)
    return trainer, Store(kit.template, device if on_device else torch.device("cpu"))


def _make_graphs(job: Job, kit: Kit, note: Callable[[str], None]) -> Graphs | None:
    if kit.traffic.steps_read_progress:
        note("Steps run without CUDA graphs: `correct` reads the server's round, epoch, cohort or rate")
        return None
    if _keeps_python_state(kit.hooks):
        note("Steps run without CUDA graphs: the algorithm keeps state in Python, which a graph would freeze")
        return None
    # Which steps are eager and which are replayed follows placement, so an exact run replays none.
    return None if job.experiment.settings.engine.deterministic else Graphs(note)


def _keeps_python_state(hooks: Hooks) -> bool:
    """Whether a round changes a global, a closure's variable or a class's attribute that the hooks use."""
    holder = nn.Module()
    vars(holder)["algorithm"] = type(hooks.algorithm)
    before = Snapshot(holder)
    hooks.rehearse()
    has_iterator = any(isinstance(value, Iterator) for value in before.values.values())
    changed = bool(before.differences(Snapshot(holder)))
    before.restore()
    return changed or has_iterator
