"""Which worker runs on which device, and hosts which clients. These are pure functions."""

import heapq
from dataclasses import dataclass

import numpy as np

from fedsim.errors import require
from fedsim.settings.groups import PlacementSettings

# More processes than this spend longer on averaging than the extra parallelism saves.
_MOST_CPU_WORKERS = 32


@dataclass(frozen=True)
class Placement:
    devices: list[str]
    """One for each worker on this machine."""
    backend: str
    threads: int
    """Of each worker."""


@dataclass(frozen=True)
class Share:
    """The part of the machine that a run may use, when `count` runs go side by side."""

    index: int = 0
    count: int = 1
    workers: int | None = None
    """Processes that torchrun has already started here."""

    def of(self, gpus: list[int], cores: int) -> tuple[list[int], int]:
        """With more runs than GPUs, runs take the GPUs in turn."""
        mine = gpus[self.index % len(gpus) :: self.count][: max(1, len(gpus) // self.count)] if gpus else []
        return mine, max(1, cores // self.count)


def place(settings: PlacementSettings, cohort: int, gpus: list[int], cores: int) -> Placement:
    """`gpus` are the indices that may be used."""
    require(
        gpus or (settings.device != "cuda" and settings.backend != "nccl"),
        f"{'--backend nccl' if settings.backend == 'nccl' else '--device cuda'} needs a GPU, and torch "
        "sees none; use --backend gloo with --device cpu, or leave both out",
    )
    on_gpus = bool(gpus) and settings.device != "cpu"
    workers = settings.workers or min(cohort, len(gpus) if on_gpus else min(cores, _MOST_CPU_WORKERS))
    devices = [f"cuda:{gpus[rank % len(gpus)]}" if on_gpus else "cpu" for rank in range(workers)]
    own_gpus = on_gpus and workers <= len(gpus)
    require(
        own_gpus or settings.backend != "nccl",
        f"NCCL needs a GPU for each worker, and there are {len(gpus)} for {workers}; use --backend gloo",
    )
    backend = "nccl" if own_gpus and settings.backend != "gloo" else "gloo"
    # A GPU's worker does only small sums on the host, which more threads would slow down.
    return Placement(devices, backend, 1 if on_gpus else max(1, cores // workers))


def assign_workers(loads: np.ndarray, workers: int) -> np.ndarray:
    """A worker for each load: the heaviest first, each to the worker that has least so far."""
    if not len(loads) or np.ptp(loads) == 0:
        return np.arange(len(loads)) * min(workers, len(loads)) // max(1, len(loads))
    worker_of = np.empty(len(loads), int)
    totals = [(0, worker) for worker in range(workers)]
    for place in np.argsort(-loads, kind="stable").tolist():
        least, worker = totals[0]
        worker_of[place] = worker
        heapq.heapreplace(totals, (least + int(loads[place]), worker))
    return worker_of


def count_waves(clients: int, wave_size: int) -> int:
    return max(1, -(-clients // wave_size))
