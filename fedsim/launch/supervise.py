"""The parent's side of a run: start the preflight and the workers, relay their events, and end them."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.errors import BadInput, RunFailed
from fedsim.experiment.experiment import Experiment
from fedsim.experiment.placement import Share
from fedsim.models import hub
from fedsim.process import events
from fedsim.process.children import Alive, Child, Returned, next_messages
from fedsim.process.heartbeat import INTERVAL, Heartbeat, Watchdog
from fedsim.process.spec import Preflight, WorkerSpec

# How long the real cause may take to arrive, after a worker has reported a broken collective.
_GRACE = 3.0


def wait_for_preflight(
    experiment: Experiment, share: Share, scratch: Path, stop: threading.Event
) -> Preflight:
    hub.prefetch(experiment.settings.model.model, experiment.settings.output.quiet)
    child = Child(partial(_preflight, experiment, share), scratch)
    watchdog = Watchdog(1, experiment.settings.placement.timeout)
    try:
        while True:
            if child.pipe.poll(INTERVAL):
                message = child.receive()
                if isinstance(message, Returned):
                    break
                if message is None:
                    raise RunFailed(f"the process that tries the model out {child.cause_of_death()}")
            if stop.is_set():
                raise KeyboardInterrupt
            if watchdog.frozen():
                raise RunFailed("the model or the algorithm froze on its first few samples (--timeout)")
    finally:
        child.end()
    if isinstance(message.value, BadInput):
        raise message.value
    return message.value


def run_workers(
    spec: WorkerSpec, scratch: Path, stop: threading.Event, show: Callable[[events.Event], None]
) -> events.Ended:
    with ExitStack() as stack:
        workers = []
        for rank in range(len(spec.preflight.placement.devices)):
            workers.append(Child(partial(_work, spec, rank, scratch), scratch))
            stack.callback(workers[-1].end)
        watchdog = Watchdog(len(workers), spec.experiment.settings.placement.timeout)
        return _relay(workers, watchdog, stop, show)


def _relay(
    workers: list[Child], watchdog: Watchdog, stop: threading.Event, show: Callable[[events.Event], None]
) -> events.Ended:
    """Returns at the first real failure, or when every worker has ended."""
    running = dict(enumerate(workers))
    endings: dict[int, events.Ended] = {}
    deadline = float("inf")
    asked = False
    while running and time.monotonic() < deadline:
        if stop.is_set() and not asked:
            asked = True
            watchdog.hurry()
            for worker in workers:
                worker.ask_to_stop()
            show(events.Note("Stopping and saving; a second Ctrl-C does not wait for that"))
        for rank, message in next_messages(running, INTERVAL).items():
            match message:
                case None:
                    return events.Ended("failed", cause=f"worker {rank} {workers[rank].cause_of_death()}")
                case Alive(liveness):
                    watchdog.hear(rank, liveness)
                case Returned(ended) if ended.status in ("failed", "refused"):
                    return ended
                case Returned(ended):
                    endings[rank] = ended
                    del running[rank]
                    watchdog.leave(rank)
                    if ended.status == "lost":
                        deadline = min(deadline, time.monotonic() + _GRACE)
                case event:
                    show(event)
        frozen = watchdog.frozen()
        if frozen:
            return frozen
    lost = [ended for ended in endings.values() if ended.status == "lost"]
    return lost[0] if lost else endings[0]


# The two functions below import in the child, which has torch already.
def _preflight(experiment: Experiment, share: Share, heartbeat: Heartbeat, send: Any) -> Preflight | BadInput:
    import torch

    from fedsim.startup.preflight import run_preflight

    torch.set_num_threads(1)
    try:
        return run_preflight(experiment, share)
    except BadInput as error:
        return error


def _work(spec: WorkerSpec, rank: int, scratch: Path, heartbeat: Heartbeat, send: Any) -> events.Ended:
    from fedsim.worker.main import work_locally

    return work_locally(spec, rank, scratch, heartbeat, send)
