"""A run whose processes torchrun has started, perhaps on several machines. fedsim starts none.

Only rank 0 reads or writes the run's folder, so the machines need no shared file system.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from fedsim import usercode
from fedsim.errors import BadInput, RunFailed, require
from fedsim.runtime.guard import Guard
from fedsim.runtime.job import Job, set_up
from fedsim.runtime.launch import Outcome, scratch_folder
from fedsim.runtime.placement import Share
from fedsim.runtime.pulse import Pulse, handling_signals
from fedsim.runtime.reporter import Reporter
from fedsim.runtime.request import Request, read_request
from fedsim.runtime.trial import try_out
from fedsim.runtime.worker import keep_to_loopback, work
from fedsim.settings.sources import spell_out

T = TypeVar("T")


def join(given: Mapping[str, Any]) -> Outcome:
    base, rank, size = next(dist.rendezvous("env://"))
    # After a restart the agent's store still holds the keys of the last attempt.
    store = dist.PrefixStore(f"fedsim/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", base)
    local_rank, here = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if here == size:
        keep_to_loopback()

    def on_all(stage: str, action: Callable[[], T]) -> list[T]:
        """Every rank's result. An error on one is raised on all, so that none is left waiting."""
        where = f"on rank {rank}: " if rank else ""
        try:
            packed = cloudpickle.dumps(action())
        except (BadInput, KeyboardInterrupt) as error:
            packed = cloudpickle.dumps(type(error)(f"{where}{error}"))
        except Exception as error:
            packed = cloudpickle.dumps(RunFailed(where + usercode.explain(error)))
        store.set(f"{stage}/{rank}", packed)
        results = [cloudpickle.loads(store.get(f"{stage}/{other}")) for other in range(size)]
        for failure in (value for value in results if isinstance(value, BaseException)):
            raise failure
        return results

    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        request = on_all("request", lambda: read_request(given) if rank == 0 else None)[0]
        assert request is not None
        wanted = request.settings.placement
        require(
            request.resumed or wanted.workers in (None, size),
            f"torchrun started {size} workers; drop --workers",
        )
        guard = Guard(store, (rank, size), wanted.timeout, scratch)
        guard.start()
        stack.callback(guard.retire)
        # From here on it is the guard that tells a slow rank from a lost one.
        store.set_timeout(timedelta(days=14))
        jobs: list[Job] = []

        def prepare() -> tuple[str, str]:
            jobs.append(_prepare(request, given if rank else {}, here, scratch))
            return jobs[0].experiment.dataset.fingerprint, jobs[0].findings.placement.backend

        def claim() -> Path:
            folder = request.claim(jobs[0].experiment, jobs[0].findings)
            guard.reporter = stack.enter_context(closing(Reporter(jobs[0], folder)))
            return folder.path

        data, backends = zip(*on_all("prepare", prepare), strict=True)
        require(len(set(data)) == 1, "the machines hold different copies of the data set")
        require(len(set(backends)) == 1, "some machines would use NCCL and others Gloo; give --backend gloo")
        guard.pulse = pulse = Pulse()
        stack.enter_context(handling_signals(pulse.ask_to_stop))
        path = on_all("claim", lambda: claim() if rank == 0 else Path())[0]
        job = replace(jobs[0], folder=path.absolute())
        show = guard.reporter.show if guard.reporter else lambda event: None
        ended = work(job, dist.PrefixStore("group", store), (rank, size), local_rank, pulse, show)
        outcome = Outcome(path, *guard.conclude(ended))
        if outcome.status != "failed":
            dist.destroy_process_group()
        return outcome


def _prepare(request: Request, own: Mapping[str, Any], workers_here: int, scratch: Path) -> Job:
    """Rank 0's settings hold everywhere, except that a machine's `own` flags say where its data is."""
    places = {key: value for key, value in spell_out(own).items() if key in ("dataset", "data_dir")}
    experiment = set_up(replace(request.settings, data=replace(request.settings.data, **places)), scratch)
    findings = try_out(experiment, Share(workers=workers_here))
    return Job(experiment, findings, Path(), resume=bool(request.resumed))
