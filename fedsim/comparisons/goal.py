"""The column that a comparison goes by, which way it is better, and the value to reach."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsim.comparisons.records import Record
from fedsim.errors import BadInput, require
from fedsim.runs.scores import Direction, Score, Scoring
from fedsim.util.fields import CliText, convert
from fedsim.util.names import choose, normalise_name


class Target(NamedTuple):
    """A value that a column has to reach, from below or from above."""

    column: str
    value: float
    direction: Direction
    unit: str

    def is_reached(self, run: Record) -> np.ndarray:
        """At each of the run's evaluations."""
        values = run.column(self.column)
        return values >= self.value if self.direction == "higher" else values <= self.value

    def __str__(self) -> str:
        return f"{self.value:.12g}{self.unit}"


def find_column(runs: Sequence[Record], typed: str) -> str:
    """The column that the user means. A metric's bare name, such as `auc`, means its test column."""
    columns = {name: None for run in runs for name in run.metrics}
    spellings = {normalise_name(name) for name in columns}
    if normalise_name(typed) not in spellings and normalise_name(f"test_{typed}") in spellings:
        typed = f"test_{typed}"
    return choose("column", typed, columns)


def scoring_of(runs: Sequence[Record], column: str) -> Scoring:
    """That of the first run which has this column."""
    return next((run.scoring for run in runs if column in run.metrics), runs[0].scoring)


def shared_headline(runs: Sequence[Record], asker: str) -> str:
    # A run that ended before its first evaluation may not have said what its goal was.
    headlines = sorted({run.headline for run in runs if run.is_scored}) or [runs[0].headline]
    require(
        len(headlines) == 1,
        f"{asker} needs one metric, and these runs go by {' and '.join(headlines)}; choose with --metric",
    )
    return headlines[0]


def direction_of(runs: Sequence[Record], column: str) -> Direction:
    having = [run for run in runs if column in run.metrics] or runs
    directions = {run.scoring.direction(column) for run in having} - {None}
    if directions == {"higher"}:
        return "higher"
    if directions == {"lower"}:
        return "lower"
    cause = "these runs disagree on" if directions else "nothing says"
    raise BadInput(f"{cause} which way {column} is better; add --better higher or --better lower")


def override_direction(runs: Sequence[Record], column: str, typed: str) -> None:
    """Let `--better` stand in place of what the runs say."""
    direction: Direction = (
        "higher" if choose("direction", typed, ("higher", "lower")) == "higher" else "lower"
    )
    for run in runs:
        run.info["better"] = {**run.scoring.better, Score.of(column).name: direction}


def read_target(runs: Sequence[Record], column: str, text: str) -> Target:
    value = convert("target", float, CliText(text.removesuffix("%")))
    unit = scoring_of(runs, column).unit(column)
    if unit:
        least = 0 if text.endswith("%") else 1
        require(least < value <= 100, f"--target is {column} in percent, such as 70, not {text}")
    else:
        require(
            math.isfinite(value) and not text.endswith("%"),
            f"--target is a value of {column}, which is no percentage; give a plain number, not {text}",
        )
    return Target(column, value, direction_of(runs, column), unit)
