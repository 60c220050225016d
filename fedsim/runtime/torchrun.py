"""A run whose processes torchrun has started, perhaps on several machines. fedsim starts none.

Only rank 0 reads or writes the run's folder, so the machines need no shared file system.
"""

import json
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from fedsim.errors import BadInput, require
from fedsim.runtime import events
from fedsim.runtime.job import Job, set_up
from fedsim.runtime.launch import Outcome
from fedsim.runtime.placement import Share
from fedsim.runtime.pulse import INTERVAL, Pulse, Watch
from fedsim.runtime.reporter import Reporter
from fedsim.runtime.request import read_request
from fedsim.runtime.trial import try_out
from fedsim.runtime.worker import work

T = TypeVar("T")


def join(given: Mapping[str, Any]) -> Outcome:
    base, rank, size = next(dist.rendezvous("env://"))
    # After a restart the agent's store still holds the keys of the last attempt.
    store = dist.PrefixStore(f"fedsim/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", base)
    local_rank, here = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def on_all(stage: str, action: Callable[[], T]) -> list[T]:
        """Every rank's result. Bad input on one is raised on all, so that none is left waiting."""
        try:
            result: T | BadInput = action()
        except BadInput as error:
            result = BadInput(f"on rank {rank}: {error}" if rank else str(error))
        store.set(f"{stage}/{rank}", cloudpickle.dumps(result))
        results = [cloudpickle.loads(store.get(f"{stage}/{other}")) for other in range(size)]
        for error in (value for value in results if isinstance(value, BadInput)):
            raise error
        return results

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsim-")))
        request = on_all("request", lambda: read_request(given) if rank == 0 else None)[0]
        assert request is not None
        jobs: list[Job] = []
        reporters: list[Reporter] = []

        def prepare() -> tuple[str, str]:
            settings = request.settings
            require(
                settings.placement.workers in (None, size), f"torchrun started {size} workers; drop --workers"
            )
            # Each machine has its own copy of the data, in a folder of its own choice.
            if rank and "data_dir" in given:
                settings = replace(settings, data=replace(settings.data, data_dir=str(given["data_dir"])))
            experiment = set_up(settings, scratch)
            findings = try_out(experiment, Share(workers=here))
            jobs.append(Job(experiment, findings, Path(), resume=bool(request.resumed)))
            return experiment.dataset.fingerprint, findings.placement.backend

        def claim() -> Path:
            folder = request.claim(jobs[0].experiment, jobs[0].findings)
            reporters.append(stack.enter_context(closing(Reporter(jobs[0], folder))))
            return folder.path

        data, backends = zip(*on_all("prepare", prepare), strict=True)
        require(len(set(data)) == 1, "the machines hold different copies of the data set")
        require(len(set(backends)) == 1, "some machines would use NCCL and others Gloo; give --backend gloo")
        pulse = Pulse()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(pulse, "stop", True))
        path = on_all("claim", lambda: claim() if rank == 0 else Path())[0]
        job = replace(jobs[0], folder=path.absolute())
        guard = _Guard(store, (rank, size), pulse, job, reporters[0] if reporters else None)
        guard.start()
        show = reporters[0].show if reporters else lambda event: None
        ended = work(job, dist.PrefixStore("group", store), (rank, size), local_rank, pulse, show)
        return Outcome(path, *guard.conclude(ended))


class _Guard(threading.Thread):
    """Stands in for the parent: it passes signs of life and the first failure through torchrun's store."""

    def __init__(
        self, store: dist.Store, seat: tuple[int, int], pulse: Pulse, job: Job, reporter: Reporter | None
    ) -> None:
        super().__init__(daemon=True)
        self._store, (self._rank, size), self._pulse, self._reporter = store.clone(), seat, pulse, reporter
        self._watch = Watch(size, job.experiment.settings.placement.timeout)
        self._keys = [f"sign/{rank}" for rank in range(size)]
        self._turn = threading.Lock()

    def run(self) -> None:
        heard: dict[int, int] = {}
        for count in range(2**62):
            time.sleep(INTERVAL)
            with self._turn:
                try:
                    self._store.set(self._keys[self._rank], json.dumps([count, *self._pulse.sign()]))
                    signs = self._store.multi_get(self._keys) if self._store.check(self._keys) else []
                    for rank, (number, beats, waiting) in enumerate(map(json.loads, signs)):
                        if heard.get(rank) != number:
                            heard[rank] = number
                            self._watch.hear(rank, (beats, waiting))
                    ended = self._failure()
                except RuntimeError:
                    ended = events.Ended("failed", cause="the machine that holds torchrun's store is gone")
                cause = self._watch.frozen()
                if ended := ended or (events.Ended("failed", cause=cause) if cause else None):
                    # The main thread may be blocked in a collective that will never finish.
                    message = self._finish(replace(ended, status="failed"))[1]
                    os.write(2, f"fedsim: {message or ended.cause}\n".encode())
                    os._exit(1)

    def conclude(self, ended: events.Ended) -> tuple[str, str]:
        """Stop guarding, and return the run's status and message."""
        self._turn.acquire()
        with suppress(RuntimeError):
            if ended.status in ("failed", "refused"):
                self._store.set("failure", cloudpickle.dumps(ended))
                # torchrun kills the others as soon as this process ends; rank 0 should record the cause first.
                time.sleep(4 * INTERVAL * bool(self._rank))
            elif ended.status == "lost":
                ended = self._failure() or ended
        return self._finish(ended)

    def _failure(self) -> events.Ended | None:
        return cloudpickle.loads(self._store.get("failure")) if self._store.check(["failure"]) else None

    def _finish(self, ended: events.Ended) -> tuple[str, str]:
        if self._reporter:
            return self._reporter.finish(ended)
        failed = ended.status in ("failed", "refused", "lost")
        return ("failed", ended.cause) if failed else (ended.status, "")
