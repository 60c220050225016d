"""Which differences between groups a reader needs, and the words for them.

Every setting that differs is in a column, a legend or a footnote, but for those that only say what an
algorithm is. CSV has those too.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from fedsim.comparisons.grouping import SCENARIO, Comparison, Group, by, split, varies
from fedsim.comparisons.identity import VERSIONS

_DEFINING = ("weighting", "keep_momentum", "topology")
"""An algorithm's defaults for these are part of its definition, as its own flags are."""
_RARE = 1 / 4
"""A setting in which at most this share of the groups stand out needs no column."""
_ABSENT = object()


def naming_keys(comparison: Comparison, across: Sequence[str] = ()) -> list[str]:
    """The settings that name a row: its algorithm, its problem, and any more that keep rows apart."""
    groups = comparison.groups
    columns = split(groups, by(across)).values()
    keys = [] if "algo" in across else ["algo"]
    for key in comparison.keys[1:]:
        # A pick leaves one row for all its values, wherever it could be made.
        if key in across or key in comparison.picked:
            continue
        is_problem = key in SCENARIO or key in VERSIONS
        alike = columns if is_problem else split(groups, by([*across, *keys])).values()
        if (is_problem or key in comparison.chosen) and any(varies(some, key) for some in alike):
            keys.append(key)
    return keys


def telling_keys(comparison: Comparison) -> list[str]:
    """The settings that a reader must know of: all that differ or were picked, but for `algo`."""
    naming = naming_keys(comparison)
    always = {*naming, *comparison.picked}
    return [key for key in comparison.keys[1:] if key in always or _matters(comparison, key)]


def legend_keys(comparison: Comparison) -> list[str]:
    """A picked value is no handicap, so only the table gives it, unless several are left."""
    keys = telling_keys(comparison)
    if len(split(comparison.groups, by(naming_keys(comparison)))) < len(comparison.groups):
        return keys
    return [key for key in keys if key not in comparison.picked]


def usual_values(comparison: Comparison) -> dict[str, Any]:
    """Of the settings in which only a few groups stand out, the value that all the rest have."""
    groups = comparison.groups
    always = {*naming_keys(comparison), *comparison.picked}
    usual = {}
    for key in telling_keys(comparison):
        value, count = Counter(group.settings.get(key) for group in groups).most_common(1)[0]
        if key not in always and len(groups) - count <= _RARE * len(groups):
            usual[key] = value
    return usual


def in_words(comparison: Comparison, key: str) -> str:
    """Such as `tau=8, but 1 for All-reduce SGD`."""
    names = comparison.names
    parts = split(comparison.groups, lambda group: group.settings.get(key, _ABSENT))
    commonest = max(parts, key=lambda value: len(parts[value]))
    parts.pop(_ABSENT, None)
    lead = f"{names.key(key)}="
    if commonest in (None, _ABSENT):
        parts.pop(None, None)
    else:
        lead += names.value(key, commonest) + (", but " if len(parts) > 1 else "")
        del parts[commonest]
    return lead + "; ".join(
        f"{names.value(key, value)} for {who(comparison, groups)}" for value, groups in parts.items()
    )


def who(comparison: Comparison, some: Collection[Group]) -> str:
    """The shortest way to name these groups: by one setting, or each algorithm by itself."""
    keys = naming_keys(comparison)
    for key in keys[1:]:
        values = {group.settings.get(key) for group in some}
        if len(values) == 1 and len(some) == sum(g.settings.get(key) in values for g in comparison.groups):
            return comparison.names.setting(key, *values)
    words = []
    for algo, groups in split(comparison.groups, lambda group: group.algo).items():
        meant = [group for group in groups if group in some]
        name = comparison.names.value("algo", algo)
        within = [key for key in keys if varies(groups, key)]
        if len(meant) == len(groups) or (meant and not within):
            words.append(name)
        elif meant:
            words.append(f"{name} with {' or '.join(comparison.describe(group, within) for group in meant)}")
    return ", ".join(words)


def _matters(comparison: Comparison, key: str) -> bool:
    groups = comparison.groups
    runs = comparison.runs
    if any(key in run.explicit for run in runs):
        values = {group.settings.get(key) for group in groups}
        return len(values) > 1
    if key == "warmup_epochs":
        # By default it is a share of the run's length.
        return False
    if key == "topology" and comparison.is_timed:
        return varies(groups, key)
    if key in _DEFINING or any(key in run.algo_flags for run in runs):
        return any(varies(same, key) for same in split(groups, by(["algo"])).values())
    return varies(groups, key)
