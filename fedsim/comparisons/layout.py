"""A table laid out for people: its rows, its columns, the best of each, and its footnotes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from fedsim.comparisons import differences
from fedsim.comparisons.fields import COUNT, MISSING, STATUS, Cost, Field, Result, Setting, find_fields
from fedsim.comparisons.grouping import SCENARIO, Group, by, split, varies
from fedsim.comparisons.names import FAMILIES, family_of
from fedsim.comparisons.options import TableOptions, items
from fedsim.comparisons.table import Table, status
from fedsim.comparisons.text import printable
from fedsim.runs.scores import Score

_MOST_WITHOUT_FAMILIES = 10
"""With more algorithms than this, each family gets a heading."""
_UNFEDERATED = "central"
"""It has all the data in one place, so it is a yardstick for the others and no rival."""

Row = Sequence[Group | None]
"""A group under each value that stands across the top."""


class Cell(NamedTuple):
    text: str
    is_best: bool = False


@dataclass
class Column:
    """A heading and the cells under it."""

    heading: str
    cells: list[Cell]
    is_numeric: bool = False
    span: str = ""
    """A heading above its own, which it shares with its neighbours."""


@dataclass
class Layout:
    """A table as text, which each format only has to escape and align."""

    labels: list[Column]
    """The columns that name the rows."""
    figures: list[Column]
    sections: dict[int, str] = field(default_factory=dict)
    """Headings between the rows, each under the index of the row that follows it."""
    footnotes: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[Column]:
        return self.labels + self.figures

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))


def lay_out(table: Table, options: TableOptions) -> Layout:
    return _Arrangement(table, options).layout()


class _Arrangement:
    """Where each group of a table goes, and what is said of it there."""

    def __init__(self, table: Table, options: TableOptions) -> None:
        self.table = table
        self.comparison = table.comparison
        self.across = [self.comparison.find_key(key) for key in items(options.across)]
        self.down = differences.naming_keys(self.comparison, self.across)
        groups = self.comparison.groups
        ordered = sorted(groups, key=lambda group: self.comparison.rank(group, self.across))
        self.blocks = list(split(ordered, by(self.across)).values())
        """The groups under each value that stands across the top."""
        self.has_families = (
            "algo" in self.down
            and "algo" not in self.comparison.order
            and len({group.algo for group in groups}) > _MOST_WITHOUT_FAMILIES
            and len({family_of(group.algo) for group in groups}) > 1
        )
        self.rows = self._rows()
        chosen = find_fields(table, items(options.show)) or self._usual_fields()
        chosen += find_fields(table, items(options.columns))
        labels = [Setting(key) for key in (*self.down, *self.across)]
        self.fields = [each for each in dict.fromkeys(chosen) if each not in labels] or [COUNT]
        self.seeds = Counter(len(group.done) for group in groups if group.done).most_common(1)

    def layout(self) -> Layout:
        firsts = [next(filter(None, row)) for row in self.rows]
        labels = [self._column(Setting(key), firsts) for key in self.down]
        figures = []
        for index, block in enumerate(self.blocks):
            value = ", ".join(self.comparison.describe(block[0], [key]) or MISSING for key in self.across)
            for each in self.fields:
                column = self._column(each, [row[index] for row in self.rows])
                column.span = printable(value)
                if self.across and len(self.fields) == 1:
                    column = Column(column.span, column.cells, column.is_numeric, span=column.heading)
                figures.append(column)
        sections: dict[int, str] = {}
        if self.has_families:
            families = [family_of(group.algo) for group in firsts]
            for family in dict.fromkeys(families):
                sections[families.index(family)] = printable(self.comparison.names.own(family, family))
        return Layout(labels, figures, sections, [printable(note) for note in self._footnotes()])

    def _rows(self) -> list[Row]:
        leading = [key for key in self.down if key in SCENARIO]
        groups = sorted(
            self.comparison.groups, key=lambda group: self.comparison.rank(group, leading + self.down)
        )
        if self.has_families:
            groups.sort(key=lambda group: self.comparison.names.value("algo", group.algo).lower())
            groups.sort(key=lambda group: FAMILIES.index(family_of(group.algo)))
        rows: list[Row] = []
        for alike in split(groups, by(self.down)).values():
            # Where no value could be picked, all are left, and each takes a row.
            rows += zip_longest(*([group for group in alike if group in block] for block in self.blocks))
        return rows

    def _usual_fields(self) -> list[Field]:
        table = self.table
        picked = self.comparison.picked
        results = [name for name in table.results if not (picked and _is_validation(name))]
        costs: list[Field] = [Cost(name) for name in table.costs]
        if self.across:
            goals = {Score.of(headline).name for headline in table.headlines}
            scores = [name for name in results if Score.of(name).name in goals and not _is_validation(name)]
            scores = table.headlines if table.metric else scores or table.headlines
            return [*map(Result, scores), *(costs if table.target else []), *map(Setting, picked)]
        usual = differences.usual_values(self.comparison)
        settings = [Setting(key) for key in differences.telling_keys(self.comparison) if key not in usual]
        all_done = all(len(group.done) == len(group.runs) for group in self.comparison.groups)
        return [*settings, COUNT, *map(Result, results), *costs, *([] if all_done else [STATUS])]

    def _column(self, field: Field, groups: Row) -> Column:
        best = self._best(field)
        cells = [Cell(printable(self._text(field, group)), group in best) for group in groups]
        heading = self._heading(field)
        figures = [self._heading(each) for each in self.fields if not isinstance(each, Setting)]
        if isinstance(field, Setting) and heading in figures:
            heading += " (setting)"
        return Column(printable(heading), cells, field.is_numeric)

    def _heading(self, field: Field) -> str:
        return self.comparison.names.own(field.name, field.heading(self.table))

    def _text(self, field: Field, group: Group | None) -> str:
        if group is None:
            return MISSING
        text = field.text(self.table, group)
        first_figure = next((each for each in self.fields if isinstance(each, Result | Cost)), None)
        if field != first_figure:
            return text
        # This cell says what the columns for the status and the count of seeds would have said.
        if not group.done and STATUS not in self.fields:
            states = {run.status for run in group.runs} & {"diverged", "failed"}
            return min(states, default="unfinished")
        if group.done and COUNT not in self.fields and len(group.done) != self.seeds[0][0]:
            return f"{text} (n={len(group.done)})"
        return text

    def _best(self, field: Field) -> list[Group]:
        """Only groups that were set the same problem compete, and a lone one wins nothing."""
        groups = [group for group in self.comparison.groups if group.algo != _UNFEDERATED]
        groups = groups or self.comparison.groups
        keys = [key for key in (*self.down, *self.across) if key in SCENARIO]
        # Where algorithms go down, each column is a contest of its own.
        if "algo" in self.down and varies(groups, "algo"):
            keys += self.across
        best = []
        for rivals in split(groups, by(keys)).values():
            merits = {group: field.merit(self.table, group) for group in rivals}
            highest = max((merit for merit in merits.values() if not math.isnan(merit)), default=None)
            winners = [group for group in rivals if merits[group] == highest]
            if len(winners) < len(rivals):
                best += winners
        return best

    def _footnotes(self) -> list[str]:
        comparison = self.comparison
        notes = []
        if COUNT not in self.fields and self.seeds:
            count = self.seeds[0][0]
            notes.append("One seed." if count == 1 else f"Mean ± standard deviation over {count} seeds.")
        algos = {group.algo for group in comparison.groups}
        if _UNFEDERATED in algos and len(algos) > 2:
            notes.append(f"Bold marks the best, apart from {comparison.names.value('algo', _UNFEDERATED)}.")
        if STATUS not in self.fields:
            mixed = [group for group in comparison.groups if 0 < len(group.done) < len(group.runs)]
            for words, groups in split(mixed, status).items():
                notes.append(f"{words} for {differences.who(comparison, groups)}.")
        shown = {*self.down, *self.across, *(each.name for each in self.fields if isinstance(each, Setting))}
        for key in differences.telling_keys(comparison):
            if key in shown:
                continue
            if key in comparison.picked:
                notes.append(f"{comparison.names.key(key)} was picked on validation data.")
            else:
                notes.append(f"{differences.in_words(comparison, key)}.")
        return notes


def _is_validation(column: str) -> bool:
    return Score.of(column).scope in ("val", "personal_val")
