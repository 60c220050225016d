"""`fedsim.run`, and the choice between starting workers and joining torchrun's."""

import os
from collections.abc import Mapping
from typing import Any

from fedsim.errors import RunFailed
from fedsim.results.run import Run
from fedsim.runtime.launch import Outcome, launch


def run(**settings: Any) -> Run:
    """Run a simulation, and return it with its `metrics` as a DataFrame.

    The keywords are the flags, with `_` for `-`. `algo` may also be a class, and `model` and `dataset`
    functions, from a notebook too:

        fedsim.run(algo="fedprox", mu=0.1, dataset="synthetic", clients=10, rounds=20).metrics

    Bad input raises `BadInput`, and a worker's failure `RunFailed`. A run that diverges is a result:
    it is returned, with `status` "diverged".
    """
    outcome = start(settings)
    if outcome.status == "failed":
        raise RunFailed(outcome.message)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt(outcome.message)
    if outcome.message and not settings.get("quiet"):
        print(outcome.message)
    return Run(outcome.folder)


def start(given: Mapping[str, Any]) -> Outcome:
    # A lone process under torchrun is an ordinary start: its workers get a group of their own.
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        from fedsim.runtime.torchrun import join

        return join(given)
    return launch(given)
