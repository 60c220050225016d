"""A run's settings, its data and its split, settled once in the parent."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedsim.data import partition
from fedsim.data.dataset import Dataset
from fedsim.data.load import prepare
from fedsim.errors import require
from fedsim.experiment.earlier import data_settings
from fedsim.experiment.plan import Plan
from fedsim.orders import Asynchronous, order_of
from fedsim.settings import suited
from fedsim.settings.combinations import check_combination
from fedsim.settings.groups import MAX_ROUNDS
from fedsim.settings.run import RunSettings
from fedsim.settings.timing import is_first_come
from fedsim.util import usercode


@dataclass(frozen=True)
class Experiment:
    """The maths of a run, which is the same wherever it is placed."""

    settings: RunSettings
    """With every default that depends on the data filled in."""
    dataset: Dataset
    plan: Plan
    members: np.ndarray
    """The training samples of client 0, then those of client 1, and so on."""
    class_counts: np.ndarray
    """[client, class], or for other tasks than classification [client, group]."""

    @property
    def task_name(self) -> str:
        """A built-in task's, or the name of the user's class."""
        return usercode.describe(self.settings.data.task or self.dataset.task).rpartition(":")[2]

    @property
    def client_names(self) -> tuple[str, ...]:
        """Empty unless the clients are those that a table names."""
        return self.dataset.client_names if self.settings.data.partition == "natural" else ()

    def is_logged(self, rounds: int) -> bool:
        """Whether an evaluation follows when this many rounds are finished."""
        return rounds == self.plan.rounds or rounds % (self.settings.model.eval_every or 1) == 0


def build_experiment(settings: RunSettings, scratch: Path) -> Experiment:
    """Load and split the data, and settle what depends on it."""
    dataset = prepare(data_settings(settings), scratch)
    settings = suited.for_data(settings, dataset)
    rounds = settings.rounds
    parts = partition.split(
        settings.data.partition, dataset.train, len(dataset.group_names), rounds.clients, rounds.seed
    )
    rounds = replace(rounds, clients=len(parts))
    sizes = np.array([len(part) for part in parts])
    plan = Plan(rounds, settings.rate, sizes, poisson=settings.stages.dp_clip is not None)
    plan = replace(plan, first_come=is_first_come(settings))
    plan = plan.with_extra_local_epochs(settings.algorithm.extra_local_epochs)
    if settings.algorithm.pools_data:
        plan = plan.pooled()
    order = order_of(settings.algorithm)
    if isinstance(order, Asynchronous):
        concurrency = order.concurrency or plan.cohort_size
        plan = replace(
            plan, arrivals=order.arrivals, concurrency=concurrency, mixes_versions=order.starts_differ
        )
    require(plan.rounds <= MAX_ROUNDS, f"the run has {plan.rounds:,} rounds, and the limit is {MAX_ROUNDS:,}")
    swa_start = settings.model.swa_start
    require(
        swa_start is None or plan.rounds_in(swa_start) <= plan.rounds,
        f"--swa-start {swa_start} is past the run's {plan.rounds * plan.epochs_per_round:.4g} epochs",
    )
    usual_gap = plan.evaluation_gap(scored=len(dataset.test) + len(dataset.val or ()))
    settings = replace(
        settings,
        rounds=rounds,
        rate=replace(settings.rate, warmup_epochs=plan.warmup_epochs),
        data=replace(settings.data, augment=dataset.augment),
        model=replace(settings.model, eval_every=settings.model.eval_every or usual_gap),
    )
    check_combination(settings)
    counts = partition.class_counts(parts, dataset.train.groups, len(dataset.group_names))
    return Experiment(settings, dataset, plan, np.concatenate(parts), counts)
