"""Running what may hang, crash or print: in child processes, against a time limit."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from fedsim.launch.launch import scratch_folder
from fedsim.process.children import Child, Returned, next_messages

Announce: TypeAlias = Callable[[str], None]
Probe: TypeAlias = Callable[[Announce, Path], Any]
"""Runs in a child. It announces each stage that it begins, and shares the folder with the other probes."""

STARTING = "starting"


class Overdue(BaseException):
    """A time limit has passed. Like Ctrl-C, it must get through any `except Exception` on its way."""


@dataclass
class Answer:
    """How far one probe got."""

    stage: str = STARTING
    value: Any = None
    finished: bool = False
    error: str | None = None
    """Why it failed. It stays None for a probe that was ended because another had failed."""
    hung: bool = False
    output: str = ""
    """What it printed, C libraries included."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `Overdue` in the main thread after so long. A signal also gets it out of a blocking read."""

    def ring(number: int, frame: object) -> None:
        raise Overdue

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the children that start meanwhile."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def ask(probes: Sequence[Probe], seconds: float, as_group: bool = False) -> list[Answer]:
    """Run the probes side by side. In a group the first failure ends all, as the others would wait for it."""
    answers = [Answer() for _ in probes]
    with scratch_folder() as scratch:
        logs = [scratch / f"{index}.log" for index in range(len(probes))]
        try:
            with ExitStack() as stack, time_limit(seconds):
                children = []
                for probe, log in zip(probes, logs, strict=True):
                    children.append(Child(partial(_run, probe, log), scratch))
                    stack.callback(children[-1].end)
                _listen(children, answers, as_group)
        except Overdue:
            for answer in answers:
                if not answer.finished and not answer.error:
                    answer.hung = True
                    answer.error = f"no answer in {seconds:g} s"
        except (EOFError, ConnectionError):
            for answer in answers:
                answer.error = "the process that imports torch died"
        for answer, log in zip(answers, logs, strict=True):
            with suppress(FileNotFoundError):
                answer.output = log.read_text(errors="replace")
    return answers


def _listen(children: list[Child], answers: list[Answer], as_group: bool) -> None:
    running = dict(enumerate(children))
    while running:
        for index, message in next_messages(running).items():
            answer = answers[index]
            match message:
                case None:
                    answer.error = f"the process {children[index].cause_of_death()}"
                case str(stage):
                    answer.stage = stage
                case Returned((value, error)):
                    answer.value = value
                    answer.error = error
                    answer.finished = error is None
            if answer.error and as_group:
                return
            if answer.error or answer.finished:
                del running[index]


def _run(probe: Probe, log: Path, heartbeat: object, send: Announce) -> tuple[Any, str | None]:
    """The probe's value, or else its error."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        return probe(send, log.parent), None
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"
