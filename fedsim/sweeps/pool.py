"""Runs side by side, each on its share of the machine. A thread only watches its run's processes."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from queue import SimpleQueue

from fedsim.errors import BadInput, RunFailed
from fedsim.experiment.placement import Share
from fedsim.launch.launch import launch
from fedsim.process import machine
from fedsim.process.spec import Preflight
from fedsim.sweeps.folder import Entry, SweepFolder
from fedsim.sweeps.grid import Point
from fedsim.util import usercode

_PAUSE = 0.2
"""Seconds to wait after finding that another process has a run."""


def side_by_side(points: list[Point], preflights: list[Preflight]) -> int:
    """A GPU or a core for each worker. Finished runs count too, so that going on changes no placement."""
    gpus = [found.hardware["gpus"] for found in preflights if found.placement.devices[0] != "cpu"]
    room = len(gpus[0]) if gpus and isinstance(gpus[0], list) else machine.cores()
    workers = max(point.settings.placement.workers or 1 for point in points)
    return max(1, min(len(points), room // workers))


class Pool:
    """A queue of runs, and a thread for each share of the machine that takes the next from it.

    A run that another process has goes to the back of the queue. By its next turn it may be done, or be
    this sweep's to resume.
    """

    def __init__(self, folder: SweepFolder, entries: list[Entry], stop: threading.Event) -> None:
        """After `stop`, the runs under way save a checkpoint and no other starts."""
        self._folder = folder
        self._waiting = deque(entries)
        self._stop = stop
        # Each thread's last word is None.
        self._ended: SimpleQueue[Entry | None] = SimpleQueue()

    def run(self, jobs: int) -> Iterator[Entry]:
        """Each entry with its new status, as it ends."""
        for index in range(jobs):
            threading.Thread(target=self._work, args=[Share(index, jobs)]).start()
        try:
            for _ in range(jobs):
                yield from iter(self._ended.get, None)
        except BaseException:
            # Nobody is listening any more, so the runs must not go on unseen.
            self._stop.set()
            raise

    def _work(self, share: Share) -> None:
        try:
            while not self._stop.is_set():
                try:
                    planned = self._waiting.popleft()
                except IndexError:
                    return
                ended = self._attempt(planned, share)
                if ended:
                    self._ended.put(ended)
                else:
                    self._waiting.append(planned)
                    self._stop.wait(_PAUSE)
        finally:
            self._ended.put(None)

    def _attempt(self, planned: Entry, share: Share) -> Entry | None:
        """The entry as its run has ended, or None if it has to wait."""
        try:
            with self._folder.claim(planned) as entry:
                if entry is None or entry.status == "running":
                    return None
                return self._launch(entry, share) if entry.due else entry
        except KeyboardInterrupt:  # stopped before it had touched its folder
            return None
        except (BadInput, RunFailed) as error:
            return replace(planned, status="failed", message=str(error))
        except Exception as error:
            return replace(planned, status="failed", message=usercode.explain(error))

    def _launch(self, entry: Entry, share: Share) -> Entry | None:
        place = "out" if entry.status == "new" else "resume"
        try:
            outcome = launch(entry.point.given | {place: entry.folder, "quiet": True}, share, self._stop)
        except BadInput:
            # `fedsim run --resume` takes no part in the sweeps' claims, and may have got there first.
            now = self._folder.look_up(entry.point)
            if now and now.status in ("running", "done"):
                return None
            raise
        return replace(entry, status=outcome.status, message=outcome.message)
