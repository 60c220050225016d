"""Folding runs that differ only in their seed, and finding the settings that tell the groups apart."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fedsim.comparisons.identity import SAMPLES, SEEDS, VERSIONS, Settings, identify
from fedsim.comparisons.names import Names
from fedsim.comparisons.records import Record
from fedsim.util.names import choose

DATA = ("dataset", "label", SAMPLES)
"""Groups that differ in these were scored on different data, and never share an axis."""
SCENARIO = (*DATA, "model", "partition", "clients", "cohort", "network", "faulty", "dp_epsilon")
"""The settings that describe the problem and not the method. They lead the table and make the best panels."""
_CONTENTS = {SAMPLES: "samples", "init_code": "weights", "graph_code": "edges", "profiles_code": "devices"}

T = TypeVar("T")


@dataclass(eq=False)
class Group:
    """The seeds of one experiment: a row of the table, and a line in the plot."""

    settings: Settings
    runs: list[Record]

    @property
    def algo(self) -> str:
        return self.settings["algo"]

    @property
    def done(self) -> list[Record]:
        """The runs that the figures are taken over."""
        return [run for run in self.runs if run.status == "done"]

    @property
    def is_sound(self) -> bool:
        """Whether it has a result to rank. One diverged or failed seed loses, however well the others did."""
        return bool(self.done) and not any(run.status in ("diverged", "failed") for run in self.runs)

    def values(self, keys: Iterable[str]) -> tuple[Any, ...]:
        return tuple(self.settings.get(key) for key in keys)


@dataclass
class Comparison:
    """Groups in the table's order, and what tells them apart."""

    groups: list[Group]
    keys: list[str]
    """`algo`, and then every setting that differs between groups."""
    chosen: list[str]
    """Those keys that the user varied. The rest are defaults that follow from these."""
    names: Names
    order: Mapping[str, list[Any]] = field(default_factory=dict)
    """The user's own order for the values of some settings."""
    picked: list[str] = field(default_factory=list)
    """The settings of which only the best values are left."""
    is_timed: bool = False
    """Whether it is about simulated time."""

    @property
    def runs(self) -> list[Record]:
        return [run for group in self.groups for run in group.runs]

    def find_key(self, typed: str) -> str:
        """The setting that the user means by `typed`."""
        return choose("setting", typed, {key: None for group in self.groups for key in group.settings})

    def describe(self, group: Group, keys: Iterable[str]) -> str:
        """Such as `Local SGD tau=8`. Flags that are off are left out, unless all are."""
        keys = [key for key in keys if key in group.settings]
        on = [key for key in keys if group.settings[key] is not None]
        return " ".join(self.names.setting(key, group.settings[key]) for key in on or keys)

    def rank(self, group: Group, keys: Iterable[str]) -> list[tuple[Any, ...]]:
        """A sort key: the user's order where there is one, and otherwise the natural one."""
        ranks = []
        for key in keys:
            value = group.settings.get(key)
            own_order = self.order.get(key, [])
            place = own_order.index(value) if value in own_order else -1
            ranks.append((place, natural(value)))
        return ranks


def split(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    """The items under each value of `key`, in their own order."""
    parts: dict[Any, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


def by(keys: Iterable[str]) -> Callable[[Group], Hashable]:
    """A key for `split`: a group's values of these settings."""
    return lambda group: group.values(keys)


def varies(groups: Iterable[Group], key: str) -> bool:
    """Whether the groups that have this setting differ in it."""
    return len({group.settings[key] for group in groups if key in group.settings}) > 1


def natural(value: Any) -> tuple[Any, ...]:
    """A sort key: unset, then numbers, then `iid`, then text with its numbers in numerical order."""
    if value is None:
        return (0,)
    if isinstance(value, int | float):
        return (1, value)
    if value == "iid":
        return (2,)
    parts = re.split(r"(\d+(?:\.\d+)?)", value.lower())
    return (3, [float(part) if index % 2 else part for index, part in enumerate(parts)])


def compare(
    records: list[Record],
    notes: list[str],
    each: bool = False,
    order: Mapping[str, list[Any]] | None = None,
) -> Comparison:
    """Group `records`; with `each`, give every run a group of its own."""
    settings = identify(records)
    if each:
        for record in records:
            settings[record]["run"] = str(record.path)
    experiments = split(records, lambda record: frozenset(settings[record].items()))
    groups = [Group(settings[runs[0]], _one_per_seed(runs, notes)) for runs in experiments.values()]

    explicit = {key for record in records for key in record.explicit}
    differing = _differing_keys(groups, explicit)
    chosen = _chosen_keys(groups, differing, explicit)
    defaults = [key for key in differing if key not in chosen]

    comparison = Comparison(groups, chosen + defaults, chosen, Names(settings.values()), order or {})
    leading = [key for key in chosen if key in SCENARIO] + chosen
    groups.sort(key=lambda group: comparison.rank(group, leading))
    notes += _version_notes(groups)
    return comparison


def _differing_keys(groups: list[Group], explicit: set[str]) -> list[str]:
    algo_flags = {key for group in groups for run in group.runs for key in run.algo_flags}
    every_key = dict.fromkeys([*SCENARIO, *(key for group in groups for key in group.settings)])
    del every_key["algo"]
    differing = []
    for key in every_key:
        # FedProx's mu is part of the name `fedprox` until the user sets it.
        set_for_some = key in algo_flags & explicit and any(key not in group.settings for group in groups)
        if varies(groups, key) or set_for_some:
            differing.append(key)
    return differing


def _chosen_keys(groups: list[Group], differing: list[str], explicit: set[str]) -> list[str]:
    """The keys that the user set, and as many more as it takes for no two groups to agree in all."""
    chosen = ["algo", *(key for key in differing if key in explicit or key in VERSIONS or key == "run")]
    for key in differing:
        look_alikes = split(groups, by(chosen)).values()
        if any(varies(alike, key) for alike in look_alikes):
            chosen.append(key)
    return chosen


def _version_notes(groups: list[Group]) -> list[str]:
    """A digest means nothing to a reader, so name a run of each."""
    notes = []
    for key, setting in VERSIONS.items():
        what = _CONTENTS.get(key, "code")
        marked = [group for group in groups if key in group.settings]
        for (name,), named in split(marked, by([setting])).items():
            versions = split(named, by([key])).items()
            examples = [f"{digest} as in {same[0].runs[0].path}" for (digest,), same in versions]
            notes.append(f"runs differ in the {what} of {name}: {', '.join(examples)}")
    return notes


def _one_per_seed(runs: list[Record], notes: list[str]) -> list[Record]:
    """A repeated seed is no new sample, and would shrink the spread."""
    kept = []
    for repeats in split(runs, _seeds).values():
        *others, latest = sorted(repeats, key=lambda run: (run.status in ("done", "diverged"), _written(run)))
        kept.append(latest)
        for run in others:
            notes.append(f"left out: {run.path} has the settings and seed of {latest.path} (see --each)")
    return sorted(kept, key=lambda run: [natural(run.config.get(key)) for key in SEEDS])


def _seeds(run: Record) -> Hashable:
    if "seed" not in run.config:
        return run.path
    return tuple(run.config.get(key) for key in SEEDS)


def _written(run: Record) -> float:
    file = run.path / "run.json" if run.folder else run.path
    return file.stat().st_mtime
