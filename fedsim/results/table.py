"""The table of a comparison, and its four text formats."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedsim.results.folder import inert
from fedsim.results.grouping import Comparison, Group, show
from fedsim.results.records import Record

TITLES = {
    "test_acc": "test accuracy (%)",
    "val_acc": "validation accuracy (%)",
    "swa_acc": "SWA accuracy (%)",
    "client_acc": "client accuracy (%)",
    "client_acc_worst": "worst clients (%)",
    "epsilon": "epsilon",
}
COSTS = {"round": "rounds", "bytes": "bytes", "sim_s": "simulated s"}
MISSING = "-"

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}
# Even the shortest table is wider than a paper's column, and would run off the page.
_SHRINK = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


class Spread(NamedTuple):
    """The mean and the sample standard deviation of `n` runs; NaN where there are too few."""

    mean: float
    std: float
    n: int

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        known = np.array([value for value in values if not np.isnan(value)])
        with np.errstate(invalid="ignore"):  # epsilon is infinite without noise
            std = float(known.std(ddof=1)) if len(known) > 1 else np.nan
        return cls(float(known.mean()) if len(known) else np.nan, std, len(known))


@dataclass
class Table:
    comparison: Comparison
    target: float | None = None
    per_client: bool = False
    """Show people the clients' accuracies too. CSV always has them."""

    def __post_init__(self) -> None:
        self.groups, self.keys = self.comparison.groups, self.comparison.keys
        runs = [run for group in self.groups for run in group.runs]
        recorded = [name for name in (*TITLES, *COSTS) if any(not np.isnan(run.final(name)) for run in runs)]
        self.results = [name for name in TITLES if name in recorded or name == "test_acc"]
        self.costs = {name: COSTS[name] for name in COSTS if name in recorded}
        if any("round" not in run.metrics for run in runs):
            self.costs = {"epoch": "epochs"} | self.costs

    def cells(self) -> tuple[list[str], list[list[str]], range]:
        """The headings and rows for people to read, and which columns hold numbers."""
        goal = "" if self.target is None else f" to {self.target:g}%"
        results = [name for name in self.results if self.per_client or not name.startswith("client_")]
        header = [*self.keys, "n", *(TITLES[name] for name in results)]
        header += [title + goal for title in self.costs.values()]
        numeric = range(len(self.keys), len(header))
        rows = []
        for group in self.groups:
            row = [show(group.settings.get(key, MISSING)) or "none" for key in self.keys]
            row.append(str(len(group.done)))
            for name in results:
                mean, std, n = Spread.of(run.final(name) for run in group.done)
                row.append(MISSING if not n else f"{mean:.2f}" + ("" if np.isnan(std) else f" ± {std:.2f}"))
            rows.append([*row, *(self._cost_cell(group, name) for name in self.costs)])
        if any(len(group.done) < len(group.runs) for group in self.groups):
            header.append("status")
            rows = [[*row, status(group)] for row, group in zip(rows, self.groups, strict=True)]
        return [printable(cell) for cell in header], [list(map(printable, row)) for row in rows], numeric

    def terminal(self) -> str:
        header, rows, numeric = self.cells()
        lines = _pad([header, *rows], numeric)
        lines.insert(1, ["-" * len(cell) for cell in lines[0]])
        return "".join("  ".join(line).rstrip() + "\n" for line in lines)

    def markdown(self) -> str:
        header, rows, numeric = self.cells()
        lines = _pad([[_markdown(cell) for cell in row] for row in (header, *rows)], numeric, least=3)
        rule = ["-" * (len(cell) - 1) + (":" if i in numeric else "-") for i, cell in enumerate(lines[0])]
        return "".join(f"| {' | '.join(line)} |\n" for line in (lines[0], rule, *lines[1:]))

    def latex(self) -> str:
        header, rows, numeric = self.cells()
        escaped = [[cell.translate(str.maketrans(_LATEX)) for cell in row] for row in (header, *rows)]
        head, *body = (" & ".join(line) + r" \\" for line in _pad(escaped, numeric))
        columns = "".join("r" if index in numeric else "l" for index in range(len(header)))
        start = [r"% needs \usepackage{booktabs,graphicx}", _SHRINK, rf"\begin{{tabular}}{{{columns}}}"]
        end = [r"\bottomrule", r"\end{tabular}}", ""]
        return "\n".join([*start, r"\toprule", head, r"\midrule", *body, *end])

    def csv(self) -> str:
        """For programs: unrounded numbers, each in a column of its own."""
        rows = []
        for group in self.groups:
            row: dict[str, object] = {
                inert(key): inert(value) if isinstance(value, str) else show(value)
                for key, value in zip(self.keys, group.values(self.keys), strict=True)
            }
            row["n"] = len(group.done)
            spreads = {name: Spread.of(run.final(name) for run in group.done) for name in self.results}
            if self.target is not None:
                row["reached"] = self._cost(group, "test_acc").n
            suffix = "" if self.target is None else "_to_target"
            spreads |= {name + suffix: self._cost(group, name) for name in self.costs}
            for name, spread in spreads.items():
                for part, value in (("mean", spread.mean), ("std", spread.std)):
                    row[f"{name}_{part}"] = "" if np.isnan(value) else value
            rows.append(row | {"status": status(group)})
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def _cost(self, group: Group, name: str) -> Spread:
        """At the first evaluation that reaches the target, or at the end if there is no target."""
        if self.target is None:
            return Spread.of(run.final(name) for run in group.done)
        reached = (run.column(name)[run.column("test_acc") >= self.target] for run in group.done)
        return Spread.of(values[0] for values in reached if len(values))

    def _cost_cell(self, group: Group, name: str) -> str:
        mean, std, n = self._cost(group, name)
        if not n:
            return "never" if group.done and not self._cost(group, "test_acc").n else MISSING
        power = int(np.clip(np.log10(max(mean, 1)) // 3, 0, 5)) if name == "bytes" else 0
        mean, std = mean / 1000**power, std / 1000**power
        whole = name in ("round", "epoch") and mean.is_integer() and not std > 0
        digits = 0 if whole or mean <= 0 else int(np.clip(2 - np.floor(np.log10(mean)), 0, 6))
        text = f"{mean:.{digits}f}" + (f" ± {std:.{digits}f}" if std >= 0.5 / 10**digits else "")
        text += " " + ("B", "kB", "MB", "GB", "TB", "PB")[power] if name == "bytes" else ""
        return text + (f" ({n} of {len(group.done)})" if n < len(group.done) else "")


FORMATS: dict[str, Callable[[Table], str]] = {
    "terminal": Table.terminal,
    "csv": Table.csv,
    "markdown": Table.markdown,
    "latex": Table.latex,
}


def status(group: Group) -> str:
    """Such as `2 done, 1 diverged`. A lone unfinished run also says how far it has got."""
    parts = []
    for state, count in Counter(run.status for run in group.runs).items():
        word = state if state in ("done", "diverged", "failed") else f"unfinished ({state})"
        if count == 1 and word != state:
            run = next(run for run in group.runs if run.status == state)
            word = f"unfinished ({state}{_progress(run)})"
        parts.append(word if len(group.runs) == 1 else f"{count} {word}")
    return printable(", ".join(parts))


def printable(text: str) -> str:
    """`text` on one line, with nothing that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def _progress(run: Record) -> str:
    if np.isnan(run.final("test_acc") + run.final("round")):
        return ""
    planned = f" of {run.info['rounds']}" if run.info.get("rounds") else ""
    return f": {run.final('test_acc'):.2f}% at round {run.final('round'):.0f}{planned}"


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _pad(rows: list[list[str]], numeric: range, least: int = 1) -> list[list[str]]:
    widths = [max(least, *map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i]) for i, cell in enumerate(row)]
        for row in rows
    ]
