"""Dividing a comparison into panels, and naming its lines so that no difference between them is hidden."""

from dataclasses import dataclass

from fedsim.comparisons.differences import legend_keys, naming_keys, usual_values
from fedsim.comparisons.grouping import DATA, SCENARIO, Comparison, Group, by, split, varies
from fedsim.comparisons.text import printable

MAX_PANELS = 12
_MOST_CHOSEN_VALUES = 6
_MOST_LINES_IN_ONE_PANEL = 6


@dataclass
class Panel:
    """The groups that share a pair of axes."""

    groups: list[Group]
    name: str
    """Its values of the settings that divide the figure, such as `IID`."""
    title: str
    """Those settings, and any other that differs only from panel to panel."""


def choose_panel(comparison: Comparison) -> str | None:
    """A setting at each of whose few values the same methods can be compared, if there is one."""
    groups = comparison.groups
    data_sets = len(_divide(comparison, None))
    for key in naming_keys(comparison)[1:]:
        values = len(split(groups, by([key])))
        parts = _divide(comparison, key)
        common_algos = set.intersection(*({group.algo for group in part} for part in parts))
        few = values <= _MOST_CHOSEN_VALUES and data_sets < len(parts) <= MAX_PANELS
        comparable = bool(common_algos) and all(len(part) > 1 for part in parts)
        worthwhile = key in SCENARIO or len(groups) > _MOST_LINES_IN_ONE_PANEL * data_sets
        if few and comparable and worthwhile:
            return key
    return None


def panels_of(comparison: Comparison, key: str | None) -> list[Panel]:
    """A panel for each data set, and within it for each value of the setting `key`."""
    names = comparison.names
    parts = _divide(comparison, key)
    dividing = _dividing_keys(comparison.groups, key)
    following = [each for each in _title_keys(comparison, parts) if each not in dividing]
    panels = []
    for groups in parts:
        first = groups[0]
        name = [names.value(each, first.settings.get(each)) for each in dividing if each in first.settings]
        title = [comparison.describe(first, [each]) for each in dividing + following]
        panels.append(Panel(groups, " ".join(name), printable(", ".join(filter(None, title)))))
    return panels


def legend_labels(comparison: Comparison, key: str | None) -> dict[Group, str]:
    """Each group's algorithm and the settings in which it stands out, but for those in its panel's title.

    Groups in different panels that stand for one method get one label, and so one colour.
    """
    panels = panels_of(comparison, key)
    in_titles = _title_keys(comparison, [panel.groups for panel in panels])
    keys = [each for each in legend_keys(comparison) if each not in in_titles]
    usual = usual_values(comparison)
    with_algo = key != "algo" and varies(comparison.groups, "algo")
    places = {group: panel.name for panel in panels for group in panel.groups}
    labels: dict[Group, str] = {}
    for method in _methods(comparison, panels, across_algos=key == "algo"):
        algos = ", ".join(dict.fromkeys(comparison.names.value("algo", group.algo) for group in method))
        on = [each for each in keys if any(group.settings.get(each) is not None for group in method)]
        unusual = [
            each
            for each in on
            if each not in usual or any(group.settings.get(each) != usual[each] for group in method)
        ]
        # Beside an algorithm's name, a flag that is off goes without saying.
        words = [_word(comparison, each, method, places) for each in unusual or ([] if with_algo else keys)]
        words = [word for word in words if word]
        if with_algo or not words:
            words.insert(0, algos)
        labels |= dict.fromkeys(method, printable(" ".join(words)))
    return {group: labels[group] for group in comparison.groups}


def _dividing_keys(groups: list[Group], key: str | None) -> list[str]:
    keys = [each for each in DATA if varies(groups, each)]
    if key and key not in keys:
        keys.append(key)
    return keys


def _divide(comparison: Comparison, key: str | None) -> list[list[Group]]:
    """A bare CSV file names no data set. It joins the other runs only if those all have the same one."""
    keys = _dividing_keys(comparison.groups, key)
    parts = split(comparison.groups, by(keys)).values()
    return sorted(parts, key=lambda groups: comparison.rank(groups[0], keys))


def _title_keys(comparison: Comparison, parts: list[list[Group]]) -> list[str]:
    """The differing settings that have one value throughout each panel."""
    if len(parts) == 1:
        return []
    keys = [key for key in legend_keys(comparison) if len(split(comparison.groups, by([key]))) > 1]
    return [key for key in keys if all(len(split(part, by([key]))) == 1 for part in parts)]


def _methods(comparison: Comparison, panels: list[Panel], across_algos: bool) -> list[list[Group]]:
    """The groups of each line in the legend: at most one from each panel."""
    families = [comparison.groups] if across_algos else split(comparison.groups, by(["algo"])).values()
    keys = legend_keys(comparison)
    methods: list[list[Group]] = []
    for family in families:
        members = set(family)
        neighbours = [[group for group in panel.groups if group in members] for panel in panels]
        telling = [key for key in keys if any(varies(some, key) for some in neighbours)]
        methods += split(family, by(telling)).values()
    return methods


def _word(comparison: Comparison, key: str, method: list[Group], places: dict[Group, str]) -> str:
    """Such as `lr=0.1`, or `lr=0.1 (IID), 0.3 (2-label)` where the panels differ. Empty if it has none."""
    names = comparison.names
    values = split([group for group in method if key in group.settings], lambda group: group.settings[key])
    if len(values) < 2:
        return "".join(names.setting(key, value) for value in values)
    parts = [
        f"{names.value(key, value)} ({', '.join(places[group] for group in groups)})"
        for value, groups in values.items()
    ]
    return f"{names.key(key)}={', '.join(parts)}"
