"""Runs side by side, each on its share of the machine. A thread only watches its run's processes."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from queue import SimpleQueue

from fedsim import usercode
from fedsim.errors import BadInput, RunFailed
from fedsim.runtime import machine
from fedsim.runtime.job import Findings
from fedsim.runtime.launch import launch
from fedsim.runtime.placement import Share
from fedsim.sweep.grid import Point
from fedsim.sweep.plan import Entry


def side_by_side(points: list[Point], findings: list[Findings]) -> int:
    """A GPU or a core for each worker. Finished runs count too, so that going on changes no placement."""
    gpus = [found.hardware["gpus"] for found in findings if found.placement.devices[0] != "cpu"]
    room = len(gpus[0]) if gpus and isinstance(gpus[0], list) else machine.cores()
    workers = max(point.settings.placement.workers or 1 for point in points)
    return max(1, min(len(points), room // workers))


def run_all(entries: list[Entry], jobs: int, stop: threading.Event) -> Iterator[Entry]:
    """Each entry with its new status, as it ends. After `stop`, no further run starts."""
    free: SimpleQueue[Share] = SimpleQueue()
    for index in range(jobs):
        free.put(Share(index, jobs))

    def on_a_share(entry: Entry) -> Entry | None:
        share = free.get()
        try:
            return None if stop.is_set() else _run(entry, share, stop)
        finally:
            free.put(share)

    pool = ThreadPoolExecutor(jobs)
    try:
        for future in as_completed([pool.submit(on_a_share, entry) for entry in entries]):
            if ended := future.result():
                yield ended
    except BaseException:
        # Nobody is listening any more, so the runs must not go on unseen.
        stop.set()
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _run(entry: Entry, share: Share, stop: threading.Event) -> Entry | None:
    where = {"out" if entry.status == "new" else "resume": entry.folder, "quiet": True}
    try:
        outcome = launch(entry.point.given | where, share, stop)
    except KeyboardInterrupt:  # stopped before it had touched its folder
        return None
    except (BadInput, RunFailed) as error:
        return replace(entry, status="failed", message=str(error))
    except Exception as error:
        return replace(entry, status="failed", message=usercode.explain(error))
    return replace(entry, status=outcome.status, message=outcome.message)
