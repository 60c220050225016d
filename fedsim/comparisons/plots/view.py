"""From what the user asked to see to what is drawn."""

from pathlib import Path

from fedsim.comparisons.goal import find_column
from fedsim.comparisons.grouping import Comparison
from fedsim.comparisons.options import CurveOptions
from fedsim.comparisons.plots import panels
from fedsim.comparisons.plots.curves import View
from fedsim.comparisons.table import Table
from fedsim.errors import require
from fedsim.util.names import choose

_AXES = {"epoch": "epoch", "round": "round", "bytes": "bytes", "time": "sim_s", "wall": "wall_s"}
_OTHER_SPELLINGS = {"epochs": "epoch", "rounds": "round", "sim_s": "time", "wall_s": "wall"}


def choose_view(table: Table, options: CurveOptions, across: list[str]) -> View:
    """A setting that stands `across` the top of the table gets the panels, unless the user says otherwise."""
    comparison = table.comparison
    y = find_column(comparison.runs, options.y) if options.y else table.metric
    if options.x:
        axes = [_AXES[choose("axis", _OTHER_SPELLINGS.get(options.x.lower(), options.x), _AXES)]]
    else:
        axes = ["sim_s", "epoch", "round"] if comparison.is_timed else ["epoch", "round"]
    x = min(axes, key=lambda x: len(without_curves(comparison, View(x, y))))
    return View(x, y, _panel(comparison, options.panel, across), table.target, options.log_x)


def without_curves(comparison: Comparison, view: View) -> list[Path]:
    return [run.path for run in comparison.runs if not view.shows(run)]


def _panel(comparison: Comparison, typed: str | None, across: list[str]) -> str | None:
    if typed is None:
        key = comparison.find_key(across[-1]) if across else None
        fits = key and 1 < len(panels.panels_of(comparison, key)) <= panels.MAX_PANELS
        return key if fits else panels.choose_panel(comparison)
    if typed.lower() == "none":
        return None
    key = comparison.find_key(typed)
    count = len({group.settings.get(key) for group in comparison.groups})
    require(count <= panels.MAX_PANELS, f"--panel {key} has {count} values; the limit is {panels.MAX_PANELS}")
    return key
