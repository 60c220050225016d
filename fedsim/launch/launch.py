"""A whole run, as the command line, the Python call and a sweep all start it."""

import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.engine.stacked import cpu
from fedsim.errors import BadInput
from fedsim.experiment.experiment import build_experiment
from fedsim.experiment.placement import Share
from fedsim.launch import supervise
from fedsim.launch.reporter import Reporter
from fedsim.launch.request import read_request
from fedsim.process import children, events, machine
from fedsim.process.heartbeat import handling_signals
from fedsim.process.spec import WorkerSpec
from fedsim.settings.run import RunSettings
from fedsim.util.terminal import discard_dead_output

WHOLE_MACHINE = Share()


@dataclass(frozen=True)
class RunOutcome:
    """How a run ended."""

    folder: Path
    """Where it is now, if it was moved meanwhile."""
    status: str
    message: str
    """For a run that is not done: why, and how to go on."""


def launch(
    given: Mapping[str, Any], share: Share = WHOLE_MACHINE, stop: threading.Event | None = None
) -> RunOutcome:
    """Run to the end. Bad input raises `BadInput`. Without a `stop` event, signals stop the run."""
    request = read_request(given)
    warm_up_for([request.settings])
    with scratch_folder() as scratch:
        # There is no work to keep yet, but the scratch folder must still go.
        with handling_signals(signal.default_int_handler) if stop is None else nullcontext():
            experiment = build_experiment(request.settings, scratch)
            preflight = supervise.wait_for_preflight(experiment, share, scratch, stop or threading.Event())
        with stopped_by_signals(stop) as stop:
            folder = request.claim(experiment, preflight)
            spec = WorkerSpec(
                experiment, preflight, folder.path.absolute(), bool(request.resumed), folder.claim.ticket
            )
            workers = len(preflight.placement.devices)
            with closing(Reporter(spec, folder, workers)) as reporter:
                try:
                    ended = supervise.run_workers(spec, scratch, stop, reporter.show)
                except KeyboardInterrupt:
                    ended = events.Ended("interrupted")
                except BadInput as error:
                    ended = events.Ended("refused", cause=str(error))
                except OSError as error:
                    ended = events.Ended("failed", cause=f"cannot go on with {folder.path}: {error}")
                status, message = reporter.finish(ended)
                return RunOutcome(reporter.path, status, message)


def warm_up_for(runs: Iterable[RunSettings]) -> None:
    """Start the fork server, with Numba only if one of these runs may use it."""
    modules = [cpu.RUNTIME] if any(map(_may_use_numba, runs)) else []
    children.warm_up(*modules)


def _may_use_numba(settings: RunSettings) -> bool:
    """A guess, made without torch. A wrong one costs only the time of an import."""
    if not cpu.is_enabled() or settings.engine.engine == "plain" or settings.placement.device == "cuda":
        return False
    return settings.placement.device == "cpu" or not machine.seems_to_have_gpus()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder for the prepared data and the workers' meeting place."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="fedsim-", ignore_cleanup_errors=True)
    except OSError as error:
        raise BadInput(f"cannot make a temporary folder: {error}; free some space, or set TMPDIR") from error
    with folder as name:
        yield Path(name)


@contextmanager
def stopped_by_signals(given: threading.Event | None = None) -> Iterator[threading.Event]:
    """An event that the stop signals set, unless one is given. A second Ctrl-C does not wait."""
    stop = given or threading.Event()
    presses = 0

    def handle(number: int, frame: object) -> None:
        nonlocal presses
        if number == signal.SIGINT:
            presses += 1
        discard_dead_output()
        stop.set()
        if presses > 1:
            raise KeyboardInterrupt

    with nullcontext() if given else handling_signals(handle):
        yield stop
