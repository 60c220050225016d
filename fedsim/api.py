"""`fedsim.run` and `fedsim.sweep`, and the choice between starting workers and joining torchrun's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedsim.data.in_memory import InMemory
from fedsim.errors import BadInput, RunFailed
from fedsim.launch.launch import RunOutcome, launch
from fedsim.process import environment
from fedsim.trained.run import Run

if TYPE_CHECKING:
    from fedsim.comparisons.results import Results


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
    return Run(outcome.folder, settings)


def sweep(**settings: Any) -> Results | None:
    """Run every combination of some settings' values, and return the results as `fedsim.compare` does.

    The keywords are those of `fedsim.run`, each with one value or a list, and `pick`, `jobs`, `name`, `out`
    and `config`. A dict under an algorithm's name has values for it alone:

        results = fedsim.sweep(algo=["fedavg", "fedprox"], seed=range(3), fedprox={"mu": [0.01, 0.1]})

    The same call again skips the runs that have finished, and resumes the others. If any run fails, the
    rest go on, and `RunFailed` is raised at the end. With `dry_run=True` it shows the plan and returns None.
    """
    # A single run need not wait for these.
    from fedsim.sweeps.keywords import as_lists
    from fedsim.sweeps.progress import tally
    from fedsim.sweeps.sweep import planned

    with planned(as_lists(settings)) as runs:
        if runs.settings.dry_run:
            return None
        runs.run()
    if runs.was_stopped:
        raise KeyboardInterrupt(f"interrupted ({tally(runs.entries)}); the same call goes on from here")
    if runs.failures:
        first = runs.failures[0]
        raise RunFailed(
            f"{first.point.label}: {first.message}\n"
            f"The runs are in {runs.settings.folder} ({tally(runs.entries)}); the same call tries again."
        )
    return runs.results()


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
