"""The table of a comparison: which figures it has, and how each is written."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedsim.comparisons.goal import Target, scoring_of
from fedsim.comparisons.grouping import Comparison, Group, show
from fedsim.comparisons.records import Record
from fedsim.comparisons.text import printable
from fedsim.runs.folder import escape_formula
from fedsim.runs.log import COLUMNS
from fedsim.runs.scores import Score

COSTS = {"round": "rounds", "bytes": "bytes", "sim_s": "simulated s"}
MISSING = "-"

_SCOPES = ("test", "personal", "val", "personal_val", "swa")
_CLIENT_SCOPES = ("client", "worst")
_TELLING_GAP = 1.0
"""Points between accuracy and balanced accuracy, above which accuracy alone would mislead."""
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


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


class Cells(NamedTuple):
    """A table as text, for people to read."""

    header: list[str]
    rows: list[list[str]]
    numeric: range
    """The columns that hold numbers."""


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
    further: Sequence[str] = ()
    """Other columns that the user asked for."""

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

    def cells(self) -> Cells:
        groups = self.comparison.groups
        keys = self.comparison.keys
        results = self.results
        goal = "" if self.target is None else f" to {self.target}"
        with_status = any(len(group.done) < len(group.runs) for group in groups)

        figures = ["n", *(self._heading(name) for name in results)]
        figures += [heading + goal for heading in self.costs.values()]
        header = [f"{key} (setting)" if key in (*figures, "status") else key for key in keys] + figures
        numeric = range(len(keys), len(header))
        if with_status:
            header.append("status")

        rows = []
        for group in groups:
            row = [show(group.settings.get(key, MISSING)) or "none" for key in keys]
            row.append(str(len(group.done)))
            row += [self._result_cell(group, name) for name in results]
            row += [self._cost_cell(group, name) for name in self.costs]
            if with_status:
                row.append(status(group))
            rows.append([printable(cell) for cell in row])
        return Cells([printable(cell) for cell in header], rows, numeric)

    def values(self) -> list[dict[str, object]]:
        """The rows for programs: unrounded numbers, each in a column of its own."""
        groups = self.comparison.groups
        recorded = [name for run in self.comparison.runs for name in run.metrics if _is_result(run, name)]
        results = list(dict.fromkeys([*self._results(per_client=True), *recorded]))
        partial = [name for name in results if any(_is_partial(group, name) for group in groups)]
        suffix = "" if self.target is None else "_to_target"
        rows = []
        for group in groups:
            row: dict[str, object] = {}
            for key in self.comparison.keys:
                value = group.settings.get(key)
                heading = f"{key}_setting" if key in ("n", "reached", "status") else escape_formula(key)
                row[heading] = escape_formula(value) if isinstance(value, str) else show(value)
            row["n"] = len(group.done)
            if self.target is not None:
                row["reached"] = self._cost(group, self.target.column).n
            for name in results:
                row |= _spread_columns(escape_formula(name), _final(group, name))
                if name in partial:
                    row[escape_formula(f"{name}_n")] = _final(group, name).n
            for name in self.costs:
                row |= _spread_columns(name + suffix, self._cost(group, name))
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
            if run.scoring.goal != "acc" or _is_imbalanced(run):
                columns += [name for name in run.metrics if _is_test_metric(name) and run.has(name)]
        if self._is_recorded("epsilon"):
            columns.append("epsilon")
        return list(dict.fromkeys([*columns, *self.further]))

    def _heading(self, name: str) -> str:
        return scoring_of(self.comparison.runs, name).heading(name)

    def _result_cell(self, group: Group, name: str) -> str:
        result = _final(group, name)
        if not result.n:
            return MISSING
        decimals = 2 if name == "epsilon" else scoring_of(group.done, name).decimals(name, result.mean)
        text = f"{result.mean:.{decimals}f}"
        if not np.isnan(result.std):
            text += f" ± {result.std:.{decimals}f}"
        return text + _share(result, group)

    def _is_recorded(self, name: str) -> bool:
        return any(run.has(name) for run in self.comparison.runs)

    def _cost(self, group: Group, name: str) -> Spread:
        """At the first evaluation that reaches the target, or at the end if there is no target."""
        if self.target is None:
            return _final(group, name)
        reached = (run.column(name)[self.target.is_reached(run)] for run in group.done)
        return Spread.of(values[0] for values in reached if len(values))

    def _cost_cell(self, group: Group, name: str) -> str:
        cost = self._cost(group, name)
        if cost.n:
            return _cost_text(cost, name) + _share(cost, group)
        if self.target is None:
            return MISSING
        was_scored = _final(group, self.target.column).n > 0
        reached_target = self._cost(group, self.target.column).n > 0
        return "never" if was_scored and not reached_target else MISSING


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
    return printable(", ".join(parts))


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


def _final(group: Group, name: str) -> Spread:
    return Spread.of(run.final(name) for run in group.done)


def _is_partial(group: Group, name: str) -> bool:
    """Whether only some of the group's seeds recorded this metric."""
    return 0 < _final(group, name).n < len(group.done)


def _spread_columns(name: str, spread: Spread) -> dict[str, object]:
    columns = {f"{name}_mean": spread.mean, f"{name}_std": spread.std}
    return {key: "" if np.isnan(value) else value for key, value in columns.items()}


def _share(spread: Spread, group: Group) -> str:
    """Marks a mean over only some of the seeds that finished."""
    return f" ({spread.n} of {len(group.done)})" if spread.n < len(group.done) else ""


def _cost_text(cost: Spread, name: str) -> str:
    """Three significant digits, or a whole count of rounds or epochs."""
    mean = cost.mean
    std = cost.std
    unit = ""
    if name == "bytes":
        power = min(int(np.log10(max(mean, 1)) // 3), len(_BYTE_UNITS) - 1)
        mean /= 1000**power
        std /= 1000**power
        unit = " " + _BYTE_UNITS[power]
    is_count = name in ("round", "epoch") and mean.is_integer() and not std > 0
    decimals = 0 if is_count or mean <= 0 else int(np.clip(2 - np.floor(np.log10(mean)), 0, 6))
    text = f"{mean:.{decimals}f}"
    if std >= 0.5 / 10**decimals:
        text += f" ± {std:.{decimals}f}"
    return text + unit
