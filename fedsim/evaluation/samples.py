"""What an evaluation keeps of each sample, and the figures that a task makes of it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.errors import Stopped, require
from fedsim.runs.scores import Scoring
from fedsim.tasks.batch import map_tensors, tensors_of
from fedsim.tasks.contract import require_name
from fedsim.tasks.task import Fields, Samples, Task
from fedsim.util import usercode

Figures = dict[str, float | None]
"""None for a figure that these samples leave undefined, as AUC is on one class."""
_Part = tuple[list[np.ndarray], dict[str, Any]]


class SampleTable:
    """One worker's results for its samples of a split. They stay on the device until all are scored."""

    def __init__(self, task: Task, samples: int) -> None:
        self._task = task
        self._capacity = samples
        self._samples: list[np.ndarray] = []
        self._count = 0
        self._rows: dict[str, Any] = {}

    def add(self, samples: np.ndarray, output: Any, batch: Fields) -> None:
        """Score one client's output. Its batch begins with these samples, and may have filler after them."""
        task = self._task
        results = {
            "means": {"loss": task.loss(output, batch), **task.measure(output, batch)},
            "records": dict(task.record(output, batch)),
        }
        if not self._rows:
            self._rows = map_tensors(lambda first: first.new_empty(self._capacity, *first.shape[1:]), results)
        for rows, values in zip(tensors_of(self._rows), tensors_of(results), strict=True):
            rows[self._count : self._count + len(samples)] = values[: len(samples)]
        self._samples.append(samples)
        self._count += len(samples)

    def on_host(self) -> _Part:
        return self._samples, map_tensors(lambda rows: _as_array(rows[: self._count]), self._rows)

    def scored(self, parts: list[_Part], total: int) -> "Scored":
        """Every worker's `on_host`, in the split's order. Raises `Stopped` if one of them has left off."""
        parts = [part for part in parts if part[0]]
        samples = [batch for batches, _ in parts for batch in batches]
        if sum(map(len, samples)) < total:
            raise Stopped
        places = np.empty(total, np.int64)
        places[np.concatenate(samples)] = np.arange(total)
        columns = zip(*(tensors_of(rows, np.ndarray) for _, rows in parts), strict=True)
        whole = map_tensors(lambda _: np.concatenate(next(columns))[places], parts[0][1], np.ndarray)
        means = map_tensors(lambda values: values.astype(np.float64), whole["means"], np.ndarray)
        return Scored(self._task, means, whole["records"])


class Scored:
    """Some samples' results: the loss and what `measure` gave, which are averaged, and what `record` gave."""

    def __init__(self, task: Task, means: Samples, records: Samples) -> None:
        self.task = task
        self.means = means
        self._records = records

    def of(self, samples: np.ndarray) -> "Scored":
        own = map_tensors(lambda values: values[samples], (self.means, self._records), np.ndarray)
        return Scored(self.task, *own)

    @np.errstate(all="ignore")
    def figures(self) -> Figures:
        """Only the loss may be infinite or NaN, which ends the run."""
        loss = float(self.means["loss"].mean())
        if not math.isfinite(loss):
            return {"loss": loss}
        found = {name: values.mean() for name, values in self.means.items()}
        source = f"{type(self.task).__name__}.summarise"
        with usercode.user_errors(f"{source} fails"):
            summary = self.task.summarise(self.means | self._records)
        require(isinstance(summary, Mapping), f"{source} must return a dict of numbers")
        for name in summary:
            require_name(name, source)
        with usercode.user_errors(f"{source} must give one number under each name"):
            figures = {name: finite(value) for name, value in (found | dict(summary)).items()}
        require(
            self.task.goal in figures,
            f"{type(self.task).__name__}.goal is {self.task.goal!r}, "
            f"but the task's figures are {', '.join(figures)}",
        )
        return figures


def scoring_of(task: Task) -> Scoring:
    """What run.json says of the task's figures. A task's `better` adds to its parents'."""
    better: dict[str, Any] = {}
    for parent in reversed(type(task).__mro__):
        better |= vars(parent).get("better", {})
    scoring = Scoring(task.goal, better, tuple(task.percent))
    owner = type(task).__name__
    for name, direction in better.items():
        require(
            direction in ("higher", "lower"),
            f'{owner}.better[{name!r}] must be "higher" or "lower", not {direction!r}',
        )
    require(
        scoring.direction(f"test_{task.goal}"),
        f'say which way {owner}.goal is better, as in `better = {{"{task.goal}": "higher"}}`',
    )
    return scoring


def _as_array(values: Tensor) -> np.ndarray:
    return values.to("cpu", torch.float32 if values.dtype == torch.bfloat16 else values.dtype).numpy()


def finite(value: Any) -> float | None:
    return None if value is None or not math.isfinite(value) else float(value)
