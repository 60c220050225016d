"""What the built-in tasks have in common: they know the scores that a model must give."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from fedsim.data.dataset import Dataset
from fedsim.errors import require
from fedsim.tasks.settings import parse_weights
from fedsim.tasks.task import Fields, Task

_PIECE = 2**22


class Wanted(NamedTuple):
    """The scores that a task needs for one sample."""

    kind: Literal["class", "label", "target"]
    """Classes exclude each other, labels are each true or false, and targets are numbers."""
    width: int
    """How many of those there are."""
    before: tuple[int, ...] = ()
    """Further axes before the scores' own, such as the places in a text."""
    after: tuple[int, ...] = ()
    """And after it, such as height and width. A model may give these at a lower resolution."""
    labels: tuple[int, ...] | None = None
    """Each class's label as the user gave it."""


@dataclass(frozen=True)
class BuiltIn(Task):
    """A task whose methods get one tensor of scores, which fedsim finds in whatever the model returns."""

    def wanted(self, batch: Fields) -> Wanted:
        raise NotImplementedError

    def for_trial(self, batch: Fields, number: int) -> Fields:
        """The batch to try a model on, as the trial with this number."""
        return batch


def trial_batch(task: Task, batch: Fields, number: int) -> Fields:
    return task.for_trial(batch, number) if isinstance(task, BuiltIn) else batch


def for_evaluation(task: Task) -> Task:
    """Without class weights or label smoothing, so that test losses compare across those settings."""
    if not isinstance(task, BuiltIn):
        return task
    unshaped: dict[str, Any] = {"class_weights": None, "label_smoothing": 0.0}
    own = {name: value for name, value in unshaped.items() if name in vars(task)}
    return replace(task, **own).attach(task.data, task.device)


def target_pieces(data: Dataset) -> Iterator[np.ndarray]:
    """The training targets, a few at a time, since masks may be larger than the memory."""
    targets = data.train.fields()["y"]
    rows = max(1, _PIECE // targets[0].size)
    return (targets[start : start + rows] for start in range(0, len(targets), rows))


def given_weights(spec: str, data: Dataset) -> np.ndarray | None:
    """The numbers of `--class-weights`, or None for `balanced`."""
    weights = parse_weights(spec)
    if weights is None:
        return None
    require(
        len(weights) == data.outputs,
        f"--class-weights {spec} needs a number for each of the data's {data.outputs} classes, with colons "
        f"between them, in this order: {textwrap.shorten(', '.join(data.class_names), 200)}",
    )
    return np.array(weights)
