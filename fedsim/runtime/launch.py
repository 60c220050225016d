"""A whole run, as the command line, the Python call and a sweep all start it."""

import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.errors import BadInput
from fedsim.runtime import children, events, supervise
from fedsim.runtime.job import Job, set_up
from fedsim.runtime.placement import Share
from fedsim.runtime.pulse import handling_signals
from fedsim.runtime.reporter import Reporter
from fedsim.runtime.request import read_request

WHOLE_MACHINE = Share()


@dataclass(frozen=True)
class Outcome:
    folder: Path
    status: str
    message: str
    """For a run that is not done: why, and how to go on."""


def launch(
    given: Mapping[str, Any], share: Share = WHOLE_MACHINE, stop: threading.Event | None = None
) -> Outcome:
    """Run to the end. Bad input raises `BadInput`. Without a `stop` event, signals stop the run."""
    request = read_request(given)
    children.warm_up()
    with scratch_folder() as scratch:
        # There is no work to keep yet, but the scratch folder must still go.
        with handling_signals(signal.default_int_handler) if stop is None else nullcontext():
            experiment = set_up(request.settings, scratch)
            findings = supervise.run_trial(experiment, share, scratch, stop or threading.Event())
        with stopped_by_signals(stop) as stop:
            folder = request.claim(experiment, findings)
            job = Job(experiment, findings, folder.path.absolute(), resume=bool(request.resumed))
            with closing(Reporter(job, folder)) as reporter:
                try:
                    ended = supervise.run_workers(job, scratch, stop, reporter.show)
                except KeyboardInterrupt:
                    ended = events.Ended("interrupted")
                except BadInput as error:
                    ended = events.Ended("refused", cause=str(error))
                except OSError as error:
                    ended = events.Ended("failed", cause=f"cannot go on with {folder.path}: {error}")
                return Outcome(folder.path, *reporter.finish(ended))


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
    """An event that Ctrl-C and SIGTERM set, unless one is given. A second Ctrl-C does not wait."""
    stop, presses = given or threading.Event(), 0

    def handle(number: int, frame: object) -> None:
        nonlocal presses
        presses += number == signal.SIGINT
        stop.set()
        if presses > 1:
            raise KeyboardInterrupt

    with nullcontext() if given else handling_signals(handle):
        yield stop
