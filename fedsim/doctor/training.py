"""A few real rounds, to be compared with the same rounds on one CPU worker."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.doctor.isolation import Announce, Overdue, ask, time_limit
from fedsim.errors import BadInput, RunFailed
from fedsim.experiment.placement import Share
from fedsim.launch.launch import launch
from fedsim.process import machine
from fedsim.runs.run import Run

ROUNDS = 3
MOST_ERROR = 0.02
"""As a share of how far training moved the weights. Steps that did nothing would give 1."""
_MODEL = "lenet"
_SHAPE = (3, 32, 32)
_CLASSES = 10
_BATCH = 8
_SEED = 0


class Hung(RunFailed):
    """A run did not end within its time limit."""


@dataclass(frozen=True)
class Trained:
    """A finished run of the exercise."""

    run: Run
    notes: list[str]
    """What the run said about its engine and its graphs."""


class Exercise:
    """One small problem, which must give the same weights wherever it is trained."""

    def __init__(self, workers: int, scratch: Path, seconds: float) -> None:
        self._scratch = scratch
        self._seconds = seconds
        # With two clients each, the workers batch their clients as in a real run.
        clients = 2 * workers
        _write_noise(scratch / "noise.npz", samples=4 * _BATCH * clients)
        self._settings = {
            "algo": "localsgd",
            "dataset": scratch / "noise.npz",
            "model": _MODEL,
            "seed": _SEED,
            "clients": clients,
            "rounds": ROUNDS,
            "eval_every": ROUNDS,
            "tau": 4,
            "batch_size": _BATCH,
            "lr": 0.01,
            "precision": "fp32",
        }

    def train(self, name: str, **placement: Any) -> Trained:
        """Raises `RunFailed` unless the run ends well, and in time."""
        settings = self._settings | placement | {"out": self._scratch / name}
        # A share of one core means one thread. More only wait for each other on so small a model.
        share = Share(count=machine.cores()) if placement["device"] == "cpu" else Share()
        try:
            with redirect_stdout(io.StringIO()) as printed, time_limit(self._seconds):
                outcome = launch(settings, share)
        except Overdue:
            raise Hung(f"no end in {self._seconds:g} s") from None
        except BadInput as error:
            raise RunFailed(str(error)) from error
        if outcome.status == "interrupted":
            raise KeyboardInterrupt
        run = Run(outcome.folder)
        if outcome.status != "done":
            # The outcome's own message points into a folder that is about to be removed.
            raise RunFailed(run.info.get("error") or outcome.status)
        # The first line only says how the run is placed.
        lines = printed.getvalue().splitlines()[1:]
        return Trained(run, [line for line in lines if "graph" in line or " engine" in line])

    def error(self, found: Trained, expected: Trained) -> float:
        """The distance between two final models, over the distance that the expected one has moved."""
        (answer,) = ask([partial(_relative_error, found.run.path, expected.run.path)], self._seconds)
        if answer.error:
            raise RunFailed(f"the models cannot be compared: {answer.error}")
        return answer.value


def _write_noise(path: Path, samples: int) -> None:
    """Random images do, since the runs must agree and need not learn."""
    random = np.random.default_rng(_SEED)
    images = random.integers(256, size=(samples, *_SHAPE), dtype=np.uint8)
    labels = np.arange(samples) % _CLASSES
    np.savez(path, x_train=images, y_train=labels, x_test=images[:20], y_test=labels[:20])


def _relative_error(found: Path, expected: Path, announce: Announce, folder: Path) -> float:
    import torch

    from fedsim.models import catalog

    initial = catalog.build(_MODEL, _SHAPE, _CLASSES, _SEED).state_dict()

    def movement(run: Path) -> torch.Tensor:
        final = torch.load(run / "model.pt", map_location="cpu", weights_only=True)
        return torch.cat([(final[name] - start).flatten() for name, start in initial.items()])

    return float((movement(found) - movement(expected)).norm() / movement(expected).norm())
