"""Under torchrun no parent watches the workers, so each rank has a thread that stands in for one."""

import itertools
import json
import os
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch.distributed as dist

from fedsim.complaints import complain
from fedsim.runtime import events
from fedsim.runtime.pulse import INTERVAL, Pulse, Watch
from fedsim.runtime.reporter import Reporter

# After a collective breaks, the time that the other ranks have to show that they are alive.
_ROLL_CALL = 2.0


class Guard(threading.Thread):
    """Passes signs of life and the first failure through torchrun's store, and ends a rank that is stuck."""

    def __init__(self, store: dist.Store, seat: tuple[int, int], timeout: float, scratch: Path) -> None:
        super().__init__(daemon=True)
        self.pulse: Pulse | None = None
        """Until there is one, being alive counts as progress: a download may take any time."""
        self.reporter: Reporter | None = None
        self._store, (self._rank, size), self._scratch = store.clone(), seat, scratch
        self._watch = Watch(size, timeout)
        self._keys = [f"sign/{rank}" for rank in range(size)]
        self._counts: dict[int, int] = {}
        self._turn, self._retired = threading.Lock(), False

    def run(self) -> None:
        for count in itertools.count(1):
            with self._turn:
                if self._retired:
                    return
                if ended := self._look(count):
                    # The main thread may be blocked in a collective that will never finish.
                    try:
                        complain(self._finish(replace(ended, status="failed"))[1])
                        if self.reporter:
                            self.reporter.close()
                        shutil.rmtree(self._scratch, ignore_errors=True)
                    finally:
                        os._exit(2 if ended.status == "refused" else 1)
            time.sleep(INTERVAL)

    def retire(self) -> None:
        with self._turn:
            self._retired = True

    def conclude(self, ended: events.Ended) -> tuple[str, str]:
        """Stop guarding, and return the run's status and message."""
        if ended.status == "lost":
            ended = self._call_roll() or replace(ended, status="failed")
        self.retire()
        if ended.status in ("failed", "refused"):
            with suppress(RuntimeError):
                first = self._store.compare_set("failure", "", json.dumps(asdict(ended)))
                ended = events.Ended(**json.loads(first))
            # torchrun ends the others once this process is gone, and they should record the cause first.
            time.sleep(4 * INTERVAL * bool(self._rank))
        return self._finish(ended)

    def _look(self, count: int) -> events.Ended | None:
        try:
            sign = self.pulse.sign() if self.pulse else (count, False)
            self._store.set(self._keys[self._rank], json.dumps([count, *sign]))
            signs = self._store.multi_get(self._keys) if self._store.check(self._keys) else []
            if self._store.check(["failure"]):
                return events.Ended(**json.loads(self._store.get("failure")))
        except RuntimeError:
            return events.Ended("failed", cause="the machine that holds torchrun's store is gone")
        for rank, (number, beats, waiting) in enumerate(map(json.loads, signs)):
            if self._counts.get(rank) != number:
                self._counts[rank] = number
                self._watch.hear(rank, (beats, waiting))
        cause = self._watch.frozen()
        return events.Ended("failed", cause=cause) if cause else None

    def _call_roll(self) -> events.Ended | None:
        time.sleep(2 * INTERVAL)
        before = dict(self._counts)
        time.sleep(_ROLL_CALL)
        for rank in (rank for rank, count in before.items() if self._counts[rank] == count):
            return events.Ended(
                "failed", cause=f"worker {rank} is gone: it was killed, or its machine is lost"
            )
        return None

    def _finish(self, ended: events.Ended) -> tuple[str, str]:
        if self.reporter:
            return self.reporter.finish(ended)
        return ("failed", ended.cause) if ended.status in ("failed", "refused") else (ended.status, "")
