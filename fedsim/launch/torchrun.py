"""A run whose processes torchrun or srun has started, perhaps on several machines. fedsim starts none.

Only rank 0 reads or writes the run's folder, so the machines need no shared file system.
"""

import gc
import itertools
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from fedsim.errors import BadInput, RunFailed, require
from fedsim.experiment.experiment import build_experiment
from fedsim.experiment.placement import Share
from fedsim.launch import hosts
from fedsim.launch.guard import TorchrunWatchdog, leave
from fedsim.launch.launch import RunOutcome, scratch_folder
from fedsim.launch.reporter import Reporter
from fedsim.launch.request import Request, read_request
from fedsim.process.heartbeat import Heartbeat, handling_signals
from fedsim.process.spec import WorkerSpec
from fedsim.settings.sources import spell_out
from fedsim.startup.preflight import run_preflight
from fedsim.util import usercode
from fedsim.worker.main import Ranks, work

T = TypeVar("T")

# Until the run's own --timeout is known.
_MEETING = timedelta(seconds=300)
# A script may make several runs, and none may read the keys of the one before.
_RUNS = itertools.count()


def join(given: Mapping[str, Any]) -> RunOutcome:
    """Be one rank of the group that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe."""
    meeting = _Meeting()
    try:
        with closing(meeting), ExitStack() as stack:
            return _take_part(given, meeting, stack)
    except dist.DistError as error:
        raise RunFailed(f"rank {meeting.rank} lost touch with the others: {error}") from error


class _Meeting:
    """The ranks' store, through which they settle everything that precedes their process group."""

    def __init__(self) -> None:
        try:
            rank = int(os.environ["RANK"])
            size = int(os.environ["WORLD_SIZE"])
            if not 0 <= rank < size:
                raise ValueError(f"RANK is {rank}, and WORLD_SIZE is {size}")
            base, _, _ = next(dist.rendezvous("env://", timeout=_MEETING))
        except ValueError as error:
            raise BadInput(
                f"cannot join a group of several processes: {error}. Each needs WORLD_SIZE, MASTER_ADDR, "
                "MASTER_PORT and a RANK of its own from 0; for a run by itself, unset RANK"
            ) from error
        except RuntimeError as error:
            place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise RunFailed(f"the {size} ranks could not meet at {place}: {error}") from error
        self.rank = rank
        self.size = size
        # After a restart the agent's store still holds the keys of the last attempt.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self.store = dist.PrefixStore(f"fedsim/{attempt}/{next(_RUNS)}", base)

    def on_all(self, stage: str, action: Callable[[], T]) -> list[T]:
        """Every rank's result. An error on one is raised on all, so that none is left waiting."""
        where = f"on rank {self.rank}: " if self.rank else ""
        try:
            packed = cloudpickle.dumps(action())
        except (BadInput, KeyboardInterrupt) as error:
            packed = cloudpickle.dumps(type(error)(f"{where}{error}"))
        except RunFailed as error:
            packed = cloudpickle.dumps(RunFailed(f"{where}{error}"))
        except Exception as error:
            packed = cloudpickle.dumps(RunFailed(where + usercode.explain(error)))
        self.store.set(f"{stage}/{self.rank}", packed)
        results = [self.store.get(f"{stage}/{other}") for other in range(self.size)]
        with usercode.user_errors(f"rank {self.rank} cannot load what the others sent"):
            values = [cloudpickle.loads(result) for result in results]
        for value in values:
            if isinstance(value, BaseException):
                raise value
        return values

    def close(self) -> None:
        leave(self.store, self.rank, self.size)


def _take_part(given: Mapping[str, Any], meeting: _Meeting, stack: ExitStack) -> RunOutcome:
    rank = meeting.rank
    size = meeting.size
    folders: list[Path] = []
    meeting.on_all("scratch", lambda: folders.append(stack.enter_context(scratch_folder())))
    scratch = folders[0]
    request = meeting.on_all("request", lambda: read_request(given) if rank == 0 else None)[0]
    assert request is not None
    wanted = request.settings.placement
    require(
        request.resumed or wanted.workers in (None, size),
        f"{size} processes were started, and each is a worker; drop --workers",
    )
    watchdog = TorchrunWatchdog(meeting.store, rank, size, wanted.timeout, scratch)
    watchdog.start()
    stack.callback(watchdog.retire)
    # From here on it is the watchdog that tells a slow rank from a lost one.
    meeting.store.set_timeout(timedelta(days=14))
    everyone = meeting.on_all("hosts", lambda: hosts.look_around(use_gpus=wanted.device != "cpu"))
    hosts.choose_interfaces(everyone, rank)
    sharers = hosts.sharers(everyone, rank)
    specs: list[WorkerSpec] = []

    def prepare() -> tuple[str, str]:
        specs.append(_prepare(request, given if rank else {}, len(sharers), sharers.index(rank), scratch))
        return str(specs[0].experiment.dataset.identity), specs[0].preflight.placement.backend

    def claim() -> Path:
        folder = request.claim(specs[0].experiment, specs[0].preflight)
        specs[0] = replace(specs[0], ticket=folder.claim.ticket)
        watchdog.reporter = stack.enter_context(closing(Reporter(specs[0], folder, size)))
        # The watchdog must be gone before its reporter is.
        stack.callback(watchdog.retire)
        return folder.path

    data, backends = zip(*meeting.on_all("prepare", prepare), strict=True)
    require(len(set(data)) == 1, "the machines hold different copies of the data set")
    require(len(set(backends)) == 1, "some machines would use NCCL and others Gloo; give --backend gloo")
    heartbeat = Heartbeat()
    watchdog.heartbeat = heartbeat
    watchdog.backend = backends[0]
    stack.enter_context(handling_signals(heartbeat.ask_to_stop))
    path = meeting.on_all("claim", lambda: claim() if rank == 0 else Path())[0]
    spec = replace(specs[0], folder=path.absolute())
    reporter = watchdog.reporter
    show = reporter.show if reporter else lambda event: None
    ranks = Ranks(rank, size, local_rank=sharers.index(rank))
    ended = work(spec, dist.PrefixStore("group", meeting.store), ranks, heartbeat, show)
    status, message = watchdog.conclude(ended)
    if status != "failed":
        dist.destroy_process_group()
        # Gloo's threads live as long as anything refers to their group. One that lets go of a tensor while
        # Python exits aborts the process, or hangs it.
        heartbeat.waiting = lambda: False
        gc.collect()
    return RunOutcome(reporter.path if reporter else path, status, message)


def _prepare(
    request: Request, own: Mapping[str, Any], workers_here: int, local_rank: int, scratch: Path
) -> WorkerSpec:
    """Rank 0's settings hold everywhere, except that a machine's `own` flags say where its data is."""
    places = {key: value for key, value in spell_out(own).items() if key in ("dataset", "data_dir")}
    experiment = build_experiment(
        replace(request.settings, data=replace(request.settings.data, **places)), scratch
    )
    preflight = run_preflight(experiment, Share(workers=workers_here), local_rank)
    return WorkerSpec(experiment, preflight, Path(), resume=bool(request.resumed))
