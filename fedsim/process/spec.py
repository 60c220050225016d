"""All that a worker is told. It needs no torch to be made or read."""

from dataclasses import dataclass
from pathlib import Path

from fedsim.engine.facts import ModelFacts
from fedsim.experiment.experiment import Experiment
from fedsim.experiment.placement import Placement
from fedsim.experiment.privacy import Budget
from fedsim.runs.claim import Ticket


@dataclass(frozen=True)
class Preflight:
    """What was found out before the run about the machine and the model."""

    placement: Placement
    model_facts: ModelFacts
    weights: int
    privacy: Budget | None
    versions: dict[str, str]
    hardware: dict[str, object]


@dataclass(frozen=True)
class WorkerSpec:
    """An experiment, the place where it runs, and the folder that it is written to."""

    experiment: Experiment
    preflight: Preflight
    folder: Path
    resume: bool
    ticket: Ticket | None = None
    """With which the first worker writes the folder. `folder` is only where that was at the start."""
