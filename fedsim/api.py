"""`fedsim.run`, and the choice between starting workers and joining torchrun's."""

import os
from collections.abc import Mapping
from typing import Any

from fedsim.data.in_memory import InMemory
from fedsim.errors import BadInput, RunFailed
from fedsim.launch.launch import RunOutcome, launch
from fedsim.process import environment
from fedsim.runs.run import Run


def run(**settings: Any) -> Run:
    """Run a simulation, and return it with its `metrics` as a DataFrame.

    The keywords are the flags, with `_` for `-`. `algo` and `task` may also be classes, and `model` and
    `dataset` functions, from a notebook too:

        fedsim.run(algo="fedprox", mu=0.1, dataset="synthetic", clients=10, rounds=20).metrics

    `dataset` may also be what such a function would return, such as a Hugging Face `DatasetDict`.

    Bad input raises `BadInput`, and a worker's failure `RunFailed`. A run that diverges is a result:
    it is returned, with `status` "diverged".
    """
    if InMemory.fits(settings.get("dataset")):
        settings["dataset"] = InMemory(settings["dataset"])
    outcome = start(settings)
    if outcome.status == "failed":
        raise RunFailed(outcome.message)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt(outcome.message)
    if outcome.message and not settings.get("quiet"):
        print(outcome.message)
    return Run(outcome.folder)


def start(given: Mapping[str, Any]) -> RunOutcome:
    """Start workers, or be one of those that torchrun or srun has started."""
    # A lone process under torchrun is an ordinary start: its workers get a group of their own.
    if "RANK" not in os.environ or _world_size() < 2:
        return launch(given)
    # Before torch is imported.
    environment.set_defaults()
    from fedsim.launch.torchrun import join

    return join(given)


def _world_size() -> int:
    text = os.environ.get("WORLD_SIZE", "1")
    try:
        return int(text)
    except ValueError:
        raise BadInput(f"RANK is set, and WORLD_SIZE is {text!r}, not a number of processes") from None
