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

from fedsim.launch import advice
from fedsim.launch.reporter import Reporter
from fedsim.process import events
from fedsim.process.heartbeat import INTERVAL, Heartbeat, Liveness, Watchdog
from fedsim.util.terminal import complain

# After a collective breaks, the time that the other ranks have to show that they are alive.
_ROLL_CALL = 2.0
# How long the first rank waits for the others to leave.
_FAREWELL = 3.0


def leave(store: dist.Store, rank: int, world_size: int) -> None:
    """Without torchrun the store lives in the first rank, which must stay until all have read the end."""
    deadline = time.monotonic() + _FAREWELL
    with suppress(RuntimeError):
        store.add("left", 1)
        while rank == 0 and store.add("left", 0) < world_size and time.monotonic() < deadline:
            time.sleep(0.02)


class TorchrunWatchdog(threading.Thread):
    """Passes signs of life and the first failure through the ranks' store, and ends a rank that is stuck."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: float, scratch: Path) -> None:
        super().__init__(daemon=True)
        self.heartbeat: Heartbeat | None = None
        """Until there is one, being alive counts as progress: a download may take any time."""
        self.reporter: Reporter | None = None
        self.backend = "gloo"
        self._store = store.clone()
        self._rank = rank
        self._world_size = world_size
        self._scratch = scratch
        self._watchdog = Watchdog(world_size, timeout)
        self._keys = [f"liveness/{other}" for other in range(world_size)]
        self._counts: dict[int, int] = {}
        """The serial number of each rank's last report."""
        self._turn = threading.Lock()
        self._retired = False

    def run(self) -> None:
        for count in itertools.count(1):
            with self._turn:
                if self._retired:
                    return
                ended = self._look(count)
                if ended:
                    self._end_process(ended)
            time.sleep(INTERVAL)

    def retire(self) -> None:
        with self._turn:
            self._retired = True

    def conclude(self, ended: events.Ended) -> tuple[str, str]:
        """Stop watching, and return the run's status and message."""
        if ended.status == "lost":
            ended = self._call_roll() or replace(ended, status="failed")
        self.retire()
        if ended.status in ("failed", "refused"):
            ended = self._publish(ended)
            if self._rank:
                # torchrun ends the others once this process is gone, and they should record the cause first.
                time.sleep(4 * INTERVAL)
        return self._finish(ended)

    def _publish(self, ended: events.Ended) -> events.Ended:
        """Tell the others of a failure. Returns the first that any rank has told of."""
        with suppress(RuntimeError):
            first = self._store.compare_set("failure", "", json.dumps(asdict(ended)))
            return events.Ended(**json.loads(first))
        return ended

    def _end_process(self, ended: events.Ended) -> None:
        """The main thread may be blocked in a collective that will never finish, so it is not asked."""
        try:
            ended = self._publish(ended)
            _, message = self._finish(replace(ended, status="failed"))
            complain(message)
            if self.reporter:
                self.reporter.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
            leave(self._store, self._rank, self._world_size)
        finally:
            os._exit(2 if ended.status == "refused" else 1)

    def _look(self, count: int) -> events.Ended | None:
        try:
            liveness = self.heartbeat.liveness() if self.heartbeat else Liveness(beats=count)
            self._store.set(self._keys[self._rank], json.dumps([count, *liveness]))
            reports = self._store.multi_get(self._keys) if self._store.check(self._keys) else []
            if self._store.check(["failure"]):
                return events.Ended(**json.loads(self._store.get("failure")))
        except RuntimeError:
            return events.Ended("failed", cause="the first rank, or the machine at MASTER_ADDR, is gone")
        for rank, (number, beats, waiting) in enumerate(map(json.loads, reports)):
            if self._counts.get(rank) != number:
                self._counts[rank] = number
                self._watchdog.hear(rank, Liveness(beats, waiting))
        if self.heartbeat and self.heartbeat.stop:
            self._watchdog.hurry()
        return self._watchdog.frozen()

    def _call_roll(self) -> events.Ended | None:
        time.sleep(2 * INTERVAL)
        before = dict(self._counts)
        time.sleep(_ROLL_CALL)
        for rank, count in before.items():
            if self._counts[rank] == count:
                cause = f"worker {rank} is gone: it was killed, or its machine is lost"
                return events.Ended("failed", cause=cause)
        return None

    def _finish(self, ended: events.Ended) -> tuple[str, str]:
        if self.reporter:
            return self.reporter.finish(ended)
        if ended.status in ("failed", "refused"):
            return "failed", "\n".join([ended.cause, *advice.on_collectives(ended, self.backend)])
        return ended.status, ""
