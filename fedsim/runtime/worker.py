"""A worker process, from joining its group to saying how its run ended."""

import errno
import os
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import fedsim.runtime.trial  # noqa: F401  (loaded once by the fork server, with this module)
from fedsim import usercode
from fedsim.collectives import Group
from fedsim.errors import BadInput, PeerLost
from fedsim.runtime import events, setup
from fedsim.runtime.job import Job
from fedsim.runtime.pulse import Pulse
from fedsim.runtime.simulation import Simulation

Report = Callable[[events.Event], None]


def work_locally(job: Job, rank: int, scratch: Path, pulse: Pulse, report: Report) -> events.Ended:
    """Be one of the workers that fedsim started on this machine."""
    workers = len(job.findings.placement.devices)
    keep_to_loopback()
    # A file needs no port.
    store = dist.FileStore(str(scratch / "group"), workers)
    return work(job, store, (rank, workers), rank, pulse, report if rank == 0 else lambda event: None)


def keep_to_loopback() -> None:
    """Have the back ends listen on no other interface, unless the user has named one."""
    loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
    for name, value in (
        ("GLOO_SOCKET_IFNAME", loopback),
        ("NCCL_SOCKET_IFNAME", loopback),
        ("NCCL_RAS_ENABLE", "0"),
    ):
        os.environ.setdefault(name, value)


def work(
    job: Job, store: dist.Store, seat: tuple[int, int], local_rank: int, pulse: Pulse, report: Report
) -> events.Ended:
    """`seat` is the rank and the number of workers."""
    placement = job.findings.placement
    device = torch.device(placement.devices[local_rank])
    try:
        setup.configure_process(device, placement.threads, job.experiment.settings.engine.deterministic)
        group = Group(store, *seat, placement.backend, device)
        pulse.waiting = lambda: group.waiting
        ended = Simulation(job, group, device, pulse, report).run()
        # No worker may leave while another still reads from it.
        group.any(False)
        return ended
    except BadInput as error:
        return events.Ended("failed" if pulse.beats else "refused", cause=str(error))
    except PeerLost as error:
        return events.Ended("lost", cause=f"worker {seat[0]} lost its group: {error}")
    except BaseException as error:
        return events.Ended(
            "failed", cause=f"worker {seat[0]} {_what_happened(error)}", details=traceback.format_exc()
        )


def _what_happened(error: BaseException) -> str:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return f"ran out of memory; lower --batch-size, --wave or --workers. {usercode.explain(error)}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"cannot write the run's folder: {error.strerror}. The last checkpoint is whole; make room"
    return f"failed: {usercode.explain(error)}"
