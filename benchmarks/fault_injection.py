"""Kill a worker or the parent of a real run at random moments, and check what is left.

    python benchmarks/fault_injection.py --cases 50

A case passes if the command ends in time with the right status, none of its processes is left, and
`--resume` then gives the weights, metrics and trace of a run that was never interrupted, bit for bit.
The seed decides the algorithm, the victim and the moment; where exactly a kill lands is up to the scheduler.
"""

import argparse
import csv
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from fedsim.launch.launch import launch
from fedsim.runs.folder import RunFolder

ROUNDS, WORKERS = 40, 2
_STRAGGLERS = {"speed_spread": 1, "jitter": 0.5}
# Between them: a reduce in flight, state on clients and server, sampled cohorts, a change of order, and
# whatever each order holds between rounds. A case with an "algo" is a variant of that algorithm.
ALGORITHMS: dict[str, dict[str, Any]] = {
    "overlap": {},
    "scaffold": {"cohort": 3},
    "fedadam": {"cohort": 2},
    "localsgd": {"gmf": 0.5},
    "postlocal": {},
    "diloco": {},
    "fedbuff": _STRAGGLERS | {"buffer": 8, "concurrency": 3, "availability": 0.7, "availability_period": 1},
    "fedasync": _STRAGGLERS,
    "asyncdiloco": _STRAGGLERS,
    "buffered-fedprox": _STRAGGLERS | {"algo": "fedprox", "order": "buffered", "buffer": 2},
    "first-come": _STRAGGLERS | {"algo": "scaffold", "cohort": 2, "overselect": 1.5, "deadline": 0.05},
    "dpsgd": {},
    "sgp": {},
    "tracking": {"graph": "one-peer"},
    "hierarchical": {"groups": 2, "group_rounds": 3, "cohort": 3},
    "streaming": {"tau": 4, "fragments": 2, "delay": 3},
}
MODEL = """from torch import nn

def model(shape, classes):
    return nn.Sequential(
        nn.Linear(shape[0], 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, classes)
    )
"""
DEADLINE = 10.0
"""Seconds from the kill until every process must be gone."""
_START_UP, _ATTEMPTS = 120.0, 5


class Broken(Exception):
    """A promise that the run did not keep."""


@dataclass(frozen=True)
class Case:
    algo: str
    victim: int | None
    """A worker's rank, or None for the parent."""
    round: int
    """The kill comes after this round; 0 is while the workers start."""
    in_write: bool
    """Wait until a checkpoint is being written; otherwise wait for `delay` seconds."""
    delay: float

    @classmethod
    def draw(cls, seed: int, number: int) -> "Case":
        dice = random.Random(f"{seed}/{number}")
        algo, victim = dice.choice(sorted(ALGORITHMS)), dice.choice([None, None, *range(WORKERS)])
        after = 0 if dice.random() < 0.1 else dice.randrange(1, ROUNDS - 8)
        return cls(algo, victim, after, dice.random() < 0.4, dice.uniform(0, 0.03))

    def __str__(self) -> str:
        victim = "the parent" if self.victim is None else f"worker {self.victim}"
        when = "in a checkpoint" if self.in_write else f"{1000 * self.delay:.0f} ms"
        return f"{self.algo}: {victim}, {when} after round {self.round}"


@dataclass(frozen=True)
class Ending:
    """How a killed run ended."""

    seconds: float
    """From the kill until every process was gone."""
    in_write: bool
    """A checkpoint was being written as the victim was killed."""
    torn: bool
    """A checkpoint was left half written. A writer that is not the victim may still finish."""


class Bench:
    """Kills runs in a folder, resumes them, and holds them against uninterrupted ones."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._runs = folder, 0
        dice = np.random.default_rng(0)
        labels = np.arange(400) % 4
        x = dice.normal(size=(400, 64)).astype(np.float32) + 2 * np.eye(64, dtype=np.float32)[labels]
        np.savez(folder / "data.npz", x_train=x[80:], y_train=labels[80:], x_test=x[:80], y_test=labels[:80])
        (folder / "model.py").write_text(MODEL)

    def try_case(self, case: Case) -> Ending:
        """Raises `Broken` unless the killed run ends cleanly and resumes exactly."""
        for _ in range(_ATTEMPTS):
            self._runs += 1
            out = self._folder / f"run-{self._runs}"
            # On a busy machine the run may be over before the kill, which would test nothing.
            ending = self._kill(case, out)
            if ending is not None:
                break
        else:
            raise Broken("the run kept ending before it could be killed")
        outcome = launch({"resume": str(out), "quiet": True})
        _expect(outcome.status == "done", f"the resumed run {outcome.status}: {outcome.message}")
        expected = self._folder / case.algo
        if not expected.exists():
            launch(self.settings(case.algo, expected) | {"quiet": True})
        for (name, found), wanted in zip(_results(out).items(), _results(expected).values(), strict=True):
            _expect(found == wanted, f"{name} differs from the uninterrupted run's")
        return ending

    def settings(self, algo: str, out: Path) -> dict[str, Any]:
        return {
            **{"dataset": f"{self._folder}/data.npz", "model": f"{self._folder}/model.py:model"},
            **{"algo": algo, "clients": 4, "workers": WORKERS, "device": "cpu", "partition": "dirichlet:1"},
            **{"rounds": ROUNDS, "tau": 2, "batch_size": 8, "eval_every": 1, "out": str(out)},
            **ALGORITHMS[algo],
        }

    def _kill(self, case: Case, out: Path) -> Ending | None:
        settings = self.settings(case.algo, out) | {"checkpoint_every": 0}
        flags = [f"--{key}={value}" for key, value in settings.items()]
        with (
            out.with_suffix(".log").open("w+") as log,
            psutil.Popen([sys.executable, "-m", "fedsim", "run", *flags], stdout=log, stderr=log) as parent,
        ):
            family = [parent]
            try:
                if not _strike(case, out, parent, family):
                    return None
                killed = time.monotonic()
                in_write = _is_writing(out)
                # The writer may have been paused, and must go on to notice the death.
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.resume()
                _expect(_wait(lambda: parent.poll() is not None, DEADLINE), "the command hangs")
                _expect(_wait(lambda: not any(map(_is_alive, family)), DEADLINE), "a process is left behind")
                seconds = time.monotonic() - killed
            finally:
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        if RunFolder(out).read_info()["status"] == "done":
            return None
        if case.victim is not None:
            said = out.with_suffix(".log").read_text()
            _expect(parent.returncode == 1, f"the command's status is {parent.returncode}, not 1")
            _expect(f"worker {case.victim} was killed" in said, f"the cause is not named: {said[-300:]}")
        return Ending(seconds, in_write, torn=_is_writing(out))


def _strike(case: Case, out: Path, parent: psutil.Popen, family: list[psutil.Process]) -> bool:
    """Kill the victim, unless the run ends first. `family` is given every process of the run."""

    def until(condition: Callable[[], object], gap: float = 0.002) -> None:
        _expect(_wait(lambda: condition() or parent.poll() is not None, _START_UP, gap), "the run is stuck")

    def workers() -> list[psutil.Process]:
        # The fork server's children, in the order in which they were started.
        found = [worker for server in parent.children() for worker in server.children()]
        return sorted(found, key=lambda worker: (worker.create_time(), worker.pid))

    until(RunFolder(out).is_run)
    _expect(RunFolder(out).is_run(), f"the run did not start: {out.with_suffix('.log').read_text()}")
    with suppress(psutil.NoSuchProcess):
        until(lambda: len(workers()) == WORKERS)
        family += parent.children(recursive=True)
        started = workers()
        until(lambda: len(_rows(out)) > case.round)
        if len(started) < WORKERS:
            return False
        if case.in_write:
            until(lambda: _is_writing(out) and _hold_in_write(started[0], out), gap=0)
        else:
            time.sleep(case.delay)
        (parent if case.victim is None else started[case.victim]).kill()
        return True
    return False


def _hold_in_write(writer: psutil.Process, out: Path) -> bool:
    """Pause the writer if that catches it inside a checkpoint. A write is too short to hit otherwise."""
    writer.suspend()
    _wait(lambda: writer.status() == psutil.STATUS_STOPPED, 1, gap=0)
    if not (caught := _is_writing(out)):
        writer.resume()
    return caught


def _wait(condition: Callable[[], object], seconds: float, gap: float = 0.002) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(gap)
    return True


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_writing(out: Path) -> bool:
    return any(out.glob(".tmp-*-checkpoint.pt"))


def _rows(out: Path) -> list[dict[str, str]]:
    with suppress(FileNotFoundError), (out / "metrics.csv").open() as file:
        return list(csv.DictReader(file))
    return []


def _results(out: Path) -> dict[str, object]:
    model = torch.load(out / "model.pt", weights_only=True)
    timed = dict.fromkeys(("compute_s", "comm_s", "wall_s"))
    return {
        "model.pt": {name: tensor.numpy().tobytes() for name, tensor in model.items()},
        "metrics.csv": [row | timed for row in _rows(out)],
        "rounds.csv": (out / "rounds.csv").read_text(),
    }


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise Broken(problem)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    passed = []
    with tempfile.TemporaryDirectory(prefix="fault-injection-") as name:
        bench = Bench(Path(name))
        for number in range(arguments.cases):
            case = Case.draw(arguments.seed, number)
            try:
                ending = bench.try_case(case)
            except Broken as problem:
                print(f"FAILED {case}: {problem}", flush=True)
                continue
            passed.append(ending)
            remark = ", half-written checkpoint" if ending.torn else ""
            print(f"ok     {case}; gone in {ending.seconds:.2f} s{remark}", flush=True)
    print(
        f"{len(passed)} of {arguments.cases} ended cleanly and resumed exactly; "
        f"{sum(ending.torn for ending in passed)} left a half-written checkpoint; "
        f"the slowest was gone in {max((ending.seconds for ending in passed), default=0):.2f} s"
    )
    return int(len(passed) < arguments.cases)


if __name__ == "__main__":
    sys.exit(main())
