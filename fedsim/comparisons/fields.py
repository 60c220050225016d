"""What a table can say of a group: a setting, a score, a cost, its count of seeds or its status."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedsim.comparisons.goal import find_column, scoring_of
from fedsim.comparisons.grouping import Group
from fedsim.comparisons.names import COST_SPELLINGS
from fedsim.comparisons.table import COSTS, Spread, Table, final, status
from fedsim.util.names import normalise_name

MISSING = "-"
_COST_TITLES = COSTS | {"epoch": "epochs", "wall_s": "wall-clock s"}
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


@dataclass(frozen=True)
class Field:
    """One column of a table, or one of those under each value that stands across the top."""

    name: str
    is_numeric: ClassVar[bool] = True

    def heading(self, table: Table) -> str:
        return self.name

    def text(self, table: Table, group: Group) -> str:
        raise NotImplementedError

    def merit(self, table: Table, group: Group) -> float:
        """Higher is better. NaN where the group cannot be the best."""
        return np.nan


class Setting(Field):
    is_numeric = False

    def heading(self, table: Table) -> str:
        return table.comparison.names.key(self.name)

    def text(self, table: Table, group: Group) -> str:
        if self.name not in group.settings:
            return MISSING
        return table.comparison.names.value(self.name, group.settings[self.name])


class Count(Field):
    def text(self, table: Table, group: Group) -> str:
        return str(len(group.done))


class Status(Field):
    is_numeric = False

    def text(self, table: Table, group: Group) -> str:
        return status(group)


class Result(Field):
    """A metric at the end of the run."""

    def heading(self, table: Table) -> str:
        return scoring_of(table.comparison.runs, self.name).heading(self.name)

    def text(self, table: Table, group: Group) -> str:
        result = final(group, self.name)
        if not result.n:
            return MISSING
        decimals = self._decimals(table, group, result.mean)
        text = f"{result.mean:.{decimals}f}"
        if not np.isnan(result.std):
            text += f" ± {result.std:.{decimals}f}"
        return text + _share(result, group)

    def merit(self, table: Table, group: Group) -> float:
        result = final(group, self.name)
        if not group.is_sound or result.n < len(group.done):
            return np.nan
        # Figures that read alike are tied.
        shown = round(result.mean, self._decimals(table, group, result.mean))
        direction = scoring_of(group.done, self.name).direction(self.name)
        return {"higher": shown, "lower": -shown, None: np.nan}[direction]

    def _decimals(self, table: Table, group: Group, mean: float) -> int:
        if self.name == "epsilon":
            return 2
        if table.decimals is None:
            return scoring_of(group.done, self.name).decimals(self.name, mean)
        return table.decimals


class Cost(Field):
    """Of the whole run, or of reaching the target."""

    def heading(self, table: Table) -> str:
        goal = "" if table.target is None else f" to {table.target}"
        return _COST_TITLES[self.name] + goal

    def text(self, table: Table, group: Group) -> str:
        cost = table.cost(group, self.name)
        if cost.n:
            return _cost_text(cost, self.name) + _share(cost, group)
        if table.target is None:
            return MISSING
        was_scored = final(group, table.target.column).n > 0
        reached_target = table.cost(group, table.target.column).n > 0
        return "never" if was_scored and not reached_target else MISSING

    def merit(self, table: Table, group: Group) -> float:
        cost = table.cost(group, self.name)
        if table.target is None or not group.is_sound or cost.n < len(group.done):
            return np.nan
        return -float(f"{cost.mean:.9g}")


COUNT = Count("n")
STATUS = Status("status")


def find_fields(table: Table, typed: Sequence[str]) -> list[Field]:
    """What the user means by each name. Of a setting and a metric of one name, such as `lr`, the setting."""
    known: dict[str, Field] = {
        key: Setting(key) for group in table.comparison.groups for key in group.settings
    }
    known |= {name: Cost(name) for name in _COST_TITLES}
    known |= {spelling: Cost(name) for spelling, name in COST_SPELLINGS.items()}
    known |= {field.name: field for field in (COUNT, STATUS)}
    by_spelling = {normalise_name(name): field for name, field in known.items()}
    return [
        by_spelling.get(normalise_name(name)) or Result(find_column(table.comparison.runs, name))
        for name in typed
    ]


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
