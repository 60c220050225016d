"""A worker process, from joining its group to saying how its run ended."""

import errno
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import fedsim.startup.preflight  # noqa: F401  (loaded once by the fork server, with this module)
from fedsim.errors import BadInput, PeerLost, RunFailed
from fedsim.exchange.collectives import Group
from fedsim.process import events
from fedsim.process.environment import keep_to_loopback
from fedsim.process.heartbeat import Heartbeat
from fedsim.process.spec import WorkerSpec
from fedsim.startup import tuning
from fedsim.util import usercode
from fedsim.worker.simulation import Simulation

Report = Callable[[events.Event], None]


class Ranks(NamedTuple):
    """A worker's place in its group."""

    rank: int
    world_size: int
    local_rank: int
    """Which of the placement's devices is its own."""


def work_locally(
    spec: WorkerSpec, rank: int, scratch: Path, heartbeat: Heartbeat, report: Report
) -> events.Ended:
    """Be one of the workers that fedsim started on this machine."""
    workers = len(spec.preflight.placement.devices)
    keep_to_loopback()
    # A file needs no port.
    store = dist.FileStore(str(scratch / "group"), workers)
    ranks = Ranks(rank, workers, local_rank=rank)
    return work(spec, store, ranks, heartbeat, report if rank == 0 else lambda event: None)


def work(
    spec: WorkerSpec, store: dist.Store, ranks: Ranks, heartbeat: Heartbeat, report: Report
) -> events.Ended:
    """Run to the end. Every failure is returned, so that the other workers can be told of it."""
    try:
        placement = spec.preflight.placement
        device = torch.device(placement.devices[ranks.local_rank])
        tuning.configure_process(device, placement.threads, spec.experiment.settings.engine.deterministic)
        group = _join_group(store, ranks, placement.backend, device, heartbeat)
        ended = Simulation(spec, group, device, heartbeat, report).run()
        # No worker may leave while another still reads from it.
        group.any(False)
        return ended
    except BadInput as error:
        return events.Ended("failed" if heartbeat.beats else "refused", cause=str(error), trouble="final")
    except PeerLost as error:
        return events.Ended(
            "lost", cause=f"worker {ranks.rank} lost its group: {error}", trouble="collective"
        )
    except RunFailed as error:
        return events.Ended("failed", cause=str(error), trouble="final")
    except BaseException as error:
        what, trouble = _diagnose(error)
        cause = f"worker {ranks.rank} {what}"
        return events.Ended("failed", cause=cause, details=traceback.format_exc(), trouble=trouble)


def _join_group(
    store: dist.Store, ranks: Ranks, backend: str, device: torch.device, heartbeat: Heartbeat
) -> Group:
    heartbeat.waiting = lambda: True
    try:
        with tuning.patient_threads():
            group = Group(store, ranks.rank, ranks.world_size, backend, device)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError as error:
        raise PeerLost(f"it could not be formed: {error}") from error
    heartbeat.waiting = lambda: group.waiting
    return group


def _diagnose(error: BaseException) -> tuple[str, events.Trouble]:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        way_out = "lower --wave or --workers, or start a new run with a lower --batch-size"
        return f"ran out of memory; {way_out}. {usercode.explain(error)}", "outside"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        way_out = "The last checkpoint is whole; make room"
        return f"cannot write the run's folder: {error.strerror}. {way_out}", "outside"
    what = f"failed: {usercode.explain(error)}"
    if isinstance(error, dist.DistError):
        return what, "collective"
    # The fault of a GPU or a disk may not come again.
    return what, "outside" if isinstance(error, torch.AcceleratorError | OSError) else "code"
