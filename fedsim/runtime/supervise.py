"""The parent's side of a run: start the trial and the workers, relay their events, and end them."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from fedsim.errors import BadInput, RunFailed
from fedsim.runtime import events
from fedsim.runtime.children import Alive, Child, Result
from fedsim.runtime.job import Experiment, Findings, Job
from fedsim.runtime.placement import Share
from fedsim.runtime.pulse import INTERVAL, Pulse, Watchdog

# How long the real cause may take to arrive, after a worker has reported a broken collective.
_GRACE = 3.0


def run_trial(experiment: Experiment, share: Share, scratch: Path, stop: threading.Event) -> Findings:
    child = Child(partial(_trial, experiment, share), scratch)
    watchdog = Watchdog(1, experiment.settings.placement.timeout)
    try:
        while True:
            if child.pipe.poll(INTERVAL):
                message = child.receive()
                if isinstance(message, Result):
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
    job: Job, scratch: Path, stop: threading.Event, show: Callable[[events.Event], None]
) -> events.Ended:
    with ExitStack() as stack:
        workers = []
        for rank in range(len(job.findings.placement.devices)):
            workers.append(Child(partial(_work, job, rank, scratch), scratch))
            stack.callback(workers[-1].end)
        watchdog = Watchdog(len(workers), job.experiment.settings.placement.timeout)
        return _relay(workers, watchdog, stop, show)


def _relay(
    workers: list[Child], watchdog: Watchdog, stop: threading.Event, show: Callable[[events.Event], None]
) -> events.Ended:
    """Returns at the first real failure, or when every worker has ended."""
    running = {worker.pipe: rank for rank, worker in enumerate(workers)}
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
        ready = wait(list(running), INTERVAL)
        for pipe, rank in [(pipe, rank) for pipe, rank in running.items() if pipe in ready]:
            match workers[rank].receive():
                case None:
                    return events.Ended("failed", cause=f"worker {rank} {workers[rank].cause_of_death()}")
                case Alive(liveness):
                    watchdog.hear(rank, liveness)
                case Result(ended) if ended.status in ("failed", "refused"):
                    return ended
                case Result(ended):
                    endings[rank] = ended
                    watchdog.leave(running.pop(pipe))
                    if ended.status == "lost":
                        deadline = min(deadline, time.monotonic() + _GRACE)
                case event:
                    show(event)
        frozen = watchdog.frozen()
        if frozen:
            return frozen
    lost = [ended for ended in endings.values() if ended.status == "lost"]
    return lost[0] if lost else endings[0]


# The two tasks below import in the child, which has torch already.
def _trial(experiment: Experiment, share: Share, pulse: Pulse, send: Any) -> Findings | BadInput:
    import torch

    from fedsim.runtime.trial import try_out

    torch.set_num_threads(1)
    try:
        return try_out(experiment, share)
    except BadInput as error:
        return error


def _work(job: Job, rank: int, scratch: Path, pulse: Pulse, send: Any) -> events.Ended:
    from fedsim.runtime.worker import work_locally

    return work_locally(job, rank, scratch, pulse, send)
