"""The table of a comparison: which figures it has, and their means over seeds."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedsim.comparisons.goal import Target
from fedsim.comparisons.grouping import Comparison, Group
from fedsim.comparisons.records import Record
from fedsim.runs.log import COLUMNS
from fedsim.runs.scores import Score

COSTS = {"round": "rounds", "bytes": "bytes", "sim_s": "simulated s"}

_SCOPES = ("test", "personal", "val", "personal_val", "swa")
_CLIENT_SCOPES = ("client", "worst")
_TELLING_GAP = 1.0
"""Points between accuracy and balanced accuracy, above which accuracy alone would mislead."""


class Spread(NamedTuple):
    """The mean and the sample standard deviation of `n` runs; NaN where there are too few."""

    mean: float
    std: float
    n: int

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        known = np.array([value for value in values if not np.isnan(value)])
        mean = float(known.mean()) if len(known) else np.nan
        with np.errstate(invalid="ignore"):  # epsilon is infinite without noise
            std = float(known.std(ddof=1)) if len(known) > 1 else np.nan
        return cls(mean, std, len(known))


@dataclass
class Table:
    """A row for each group: its differing settings, its final results, and what they cost."""

    comparison: Comparison
    target: Target | None = None
    """Give the costs of reaching this, in place of the whole run's."""
    per_client: bool = False
    """Show people the clients' scores too. CSV always has them."""
    metric: str | None = None
    """The column to lead with, in place of each run's own."""
    decimals: int | None = None
    """Of each score, where people read it."""

    @cached_property
    def headlines(self) -> list[str]:
        if self.metric:
            return [self.metric]
        runs = self.comparison.runs
        return list(dict.fromkeys(run.headline for run in runs if run.is_scored)) or [runs[0].headline]

    @cached_property
    def results(self) -> list[str]:
        """The metrics that people are shown."""
        return self._results(self.per_client)

    @cached_property
    def costs(self) -> dict[str, str]:
        """The costs that get a column, with their headings."""
        costs = {name: title for name, title in COSTS.items() if self._is_recorded(name)}
        if any("round" not in run.metrics for run in self.comparison.runs):
            return {"epoch": "epochs"} | costs
        return costs

    def cost(self, group: Group, name: str) -> Spread:
        """At the first evaluation that reaches the target, or at the end if there is no target."""
        if self.target is None:
            return final(group, name)
        reached = (run.column(name)[self.target.is_reached(run)] for run in group.done)
        return Spread.of(values[0] for values in reached if len(values))

    def values(self) -> list[dict[str, Any]]:
        """The rows for programs: every setting that differs, and unrounded numbers, each in its column."""
        groups = self.comparison.groups
        recorded = [name for run in self.comparison.runs for name in run.metrics if _is_result(run, name)]
        results = list(dict.fromkeys([*self._results(per_client=True), *recorded]))
        partial = [name for name in results if any(_is_partial(group, name) for group in groups)]
        suffix = "" if self.target is None else "_to_target"
        rows = []
        for group in groups:
            row = settings_of(self.comparison, group, taken=("n", "reached", "status"))
            row["n"] = len(group.done)
            if self.target is not None:
                row["reached"] = self.cost(group, self.target.column).n
            for name in results:
                row |= _spread_columns(name, final(group, name))
                if name in partial:
                    row[f"{name}_n"] = final(group, name).n
            for name in self.costs:
                row |= _spread_columns(name + suffix, self.cost(group, name))
            row["status"] = status(group)
            rows.append(row)
        return rows

    def _results(self, per_client: bool) -> list[str]:
        runs = self.comparison.runs
        scopes: tuple[str, ...] = _SCOPES + _CLIENT_SCOPES if per_client else _SCOPES
        if not any(run.shows_personal for run in runs):
            scopes = tuple(scope for scope in scopes if not scope.startswith("personal"))
        columns = []
        for headline in self.headlines:
            twins = [Score(scope, Score.of(headline).name).column for scope in scopes]
            columns += [headline, *filter(self._is_recorded, twins)]
        for run in runs:
            if run.scoring.goal != "acc" or (run.is_scored and _is_imbalanced(run)):
                columns += [name for name in run.metrics if _is_test_metric(name) and run.has(name)]
        if self._is_recorded("epsilon"):
            columns.append("epsilon")
        return list(dict.fromkeys(columns))

    def _is_recorded(self, name: str) -> bool:
        return any(run.has(name) for run in self.comparison.runs)


def settings_of(comparison: Comparison, group: Group, taken: Container[str]) -> dict[str, Any]:
    """The settings that differ, for a row whose other columns have the `taken` names."""
    return {f"{key}_setting" if key in taken else key: group.settings.get(key) for key in comparison.keys}


def final(group: Group, name: str) -> Spread:
    """A metric at the end of the group's finished runs."""
    return Spread.of(run.final(name) for run in group.done)


def status(group: Group) -> str:
    """Such as `2 done, 1 diverged`. A lone unfinished run also says how far it has got."""
    parts = []
    for state, count in Counter(run.status for run in group.runs).items():
        if state in ("done", "diverged", "failed"):
            words = state
        elif count == 1:
            run = next(run for run in group.runs if run.status == state)
            words = f"unfinished ({state}{_progress(run)})"
        else:
            words = f"unfinished ({state})"
        parts.append(words if len(group.runs) == 1 else f"{count} {words}")
    return ", ".join(parts)


def _progress(run: Record) -> str:
    if not run.is_scored or not run.has("round"):
        return ""
    if run.has(run.headline):
        score = run.scoring.text(run.headline, run.final(run.headline))
    else:
        personal = f"personal_{run.scoring.goal}"
        score = "personal " + run.scoring.text(personal, run.final(personal))
    planned = f" of {run.info['rounds']}" if run.info.get("rounds") else ""
    return f": {score} at round {run.final('round'):.0f}{planned}"


def _is_imbalanced(run: Record) -> bool:
    return abs(run.final("test_acc") - run.final("test_balanced_acc")) > _TELLING_GAP


def _is_test_metric(column: str) -> bool:
    return Score.of(column).scope == "test" and column != "test_loss"


def _is_result(run: Record, column: str) -> bool:
    """Whether this is a score or a value that the algorithm logged, and not a cost."""
    return (column not in COLUMNS or Score.of(column).scope == "test") and run.has(column)


def _is_partial(group: Group, name: str) -> bool:
    """Whether only some of the group's seeds recorded this metric."""
    return 0 < final(group, name).n < len(group.done)


def _spread_columns(name: str, spread: Spread) -> dict[str, float]:
    return {f"{name}_mean": spread.mean, f"{name}_std": spread.std}
