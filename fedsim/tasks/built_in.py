"""What the built-in tasks have in common: they know the scores that a model must give."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.data.pieces import pieces
from fedsim.errors import require
from fedsim.tasks.settings import parse_weights
from fedsim.tasks.task import Fields, Task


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


@dataclass(frozen=True)
class WithClasses(BuiltIn):
    """A task whose training loss takes `--class-weights` and `--label-smoothing`."""

    class_weights: str | None = None
    label_smoothing: float = 0.0

    @cached_property
    def _weights(self) -> Tensor | None:
        """One for each class, or None if all count alike."""
        if self.class_weights is None:
            return None
        weights = parse_weights(self.class_weights) or self._balanced_weights()
        names = textwrap.shorten(", ".join(self.data.class_names), 200)
        require(
            len(weights) == self.data.outputs,
            f"--class-weights {self.class_weights} needs a number for each of the data's {self.data.outputs} "
            f"classes, with colons between them, in this order: {names}",
        )
        return torch.tensor(weights, dtype=torch.float32, device=self.device)

    def _balanced_weights(self) -> np.ndarray:
        raise NotImplementedError

    def _target_pieces(self) -> Iterator[np.ndarray]:
        """The training targets, a few at a time, since masks may be larger than the memory."""
        return pieces(self.data.train.fields()["y"])


def trial_batch(task: Task, batch: Fields, number: int) -> Fields:
    return task.for_trial(batch, number) if isinstance(task, BuiltIn) else batch


def for_evaluation(task: Task) -> Task:
    """Without class weights or label smoothing, so that test losses compare across those settings."""
    if not isinstance(task, WithClasses):
        return task
    return replace(task, class_weights=None, label_smoothing=0.0).attach(task.data, task.device)
