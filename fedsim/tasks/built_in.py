"""What the built-in tasks have in common: they know the scores that a model must give."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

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


def trial_batch(task: Task, batch: Fields, number: int) -> Fields:
    return task.for_trial(batch, number) if isinstance(task, BuiltIn) else batch
