"""`--pick`: the first seed at every value of some settings, and the other seeds at the best values only."""

from collections.abc import Hashable

from fedsim.comparisons import grouping, records
from fedsim.comparisons.picking import pick
from fedsim.errors import require
from fedsim.runs.folder import RunFolder
from fedsim.settings.sources import SHORT, key_of
from fedsim.sweeps.folder import Entry
from fedsim.sweeps.grid import Point
from fedsim.util.fields import flag


def keys_to_pick(typed: str, points: list[Point]) -> list[str]:
    """The settings in `typed`, such as `lr,mu`, once it is clear that the sweep can pick them."""
    keys = [SHORT.get(key_of(name), key_of(name)) for name in typed.split(",")]
    swept = {key for point in points for key in point.swept} | {"algo"}
    for key in keys:
        require(key not in ("seed", "dp_seed"), "--pick takes settings such as lr, and a seed is none")
        require(key in swept, f"--pick {key} needs several values of {flag(key)} to pick from")
    require(
        all(point.settings.data.val_fraction for point in points),
        "--pick never looks at test data; add --val-fraction 0.1",
    )
    return keys


def trials(entries: list[Entry]) -> list[Entry]:
    """The runs that a pick waits for: each value's first seed, and any that failed and so would lose."""
    first_seeds = {seeds[0].point for seeds in grouping.split(entries, _experiment).values()}
    return [entry for entry in entries if entry.point in first_seeds or entry.status == "failed"]


def picked(entries: list[Entry], keys: list[str]) -> list[Entry]:
    """The runs of the values that `fedsim compare --pick` keeps, going by the runs that there are.

    They include the seeds that have not started, unless no seed of that value has finished.
    """
    started = {entry.folder.absolute(): entry for entry in entries if RunFolder(entry.folder).is_run()}
    if not started:
        return []
    comparison = grouping.compare(records.collect([str(folder) for folder in started], []), [])
    pick(comparison, keys, [])
    kept = {started[run.path].point for run in comparison.runs}
    promising = {_experiment(started[run.path]) for group in comparison.groups for run in group.done}
    return [entry for entry in entries if entry.point in kept or _experiment(entry) in promising]


def _experiment(entry: Entry) -> Hashable:
    """The same for all seeds of one experiment."""
    return frozenset(item for item in entry.point.identity.items() if item[0] != "seed")
