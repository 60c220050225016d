"""Folding runs that differ only in their seed, and finding the settings that tell the groups apart."""

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from fedsim.comparisons.identity import SAMPLES, SEEDS, VERSIONS, Settings, identify
from fedsim.comparisons.records import Record
from fedsim.util.names import choose

DATA = ("dataset", "label", SAMPLES)
"""Groups that differ in these were scored on different data, and never share an axis."""
SCENARIO = (*DATA, "model", "partition", "clients", "cohort", "network", "faulty", "dp_epsilon")
"""The settings that describe the problem and not the method. They lead the table and make the best panels."""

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

    def values(self, keys: Iterable[str]) -> tuple[Any, ...]:
        return tuple(self.settings.get(key) for key in keys)

    def describe(self, keys: Iterable[str]) -> str:
        """Such as `overlap tau=8`. Flags that are off are left out."""
        words = [
            self.algo if key == "algo" else f"{key}={show(self.settings[key])}"
            for key in keys
            if self.settings.get(key) is not None
        ]
        return " ".join(words)


@dataclass
class Comparison:
    """Groups in the table's order, and what tells them apart."""

    groups: list[Group]
    keys: list[str]
    """`algo`, and then every setting that differs between groups."""
    chosen: list[str]
    """Those keys that the user varied. The rest are defaults that follow from these."""

    @property
    def runs(self) -> list[Record]:
        return [run for group in self.groups for run in group.runs]

    def find_key(self, typed: str) -> str:
        """The setting that the user means by `typed`."""
        return choose("setting", typed, {key: None for group in self.groups for key in group.settings})


def show(value: Any) -> str:
    """A setting as one would type it."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value)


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


def compare(records: list[Record], notes: list[str], each: bool = False) -> Comparison:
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
    if _warmups_agree(groups):
        defaults = [key for key in defaults if key != "warmup_epochs"]

    order = [key for key in chosen if key in SCENARIO] + chosen
    groups.sort(key=lambda group: [natural(value) for value in group.values(order)])
    notes += _version_notes(groups)
    return Comparison(groups, chosen + defaults, chosen)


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


def _warmups_agree(groups: list[Group]) -> bool:
    """The default warm-up is a share of the run's whole rounds, so another tau moves it by a hair."""
    lengths = [group.settings.get("warmup_epochs") or 0 for group in groups]
    return max(lengths) <= 1.01 * min(lengths)


def _version_notes(groups: list[Group]) -> list[str]:
    """A digest means nothing to a reader, so name a run of each."""
    notes = []
    for key, setting in VERSIONS.items():
        what = "samples" if key == SAMPLES else "code"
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
