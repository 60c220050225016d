"""Folding runs that differ only in their seed, and finding the settings that tell the groups apart."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fedsim.errors import require
from fedsim.names import choose
from fedsim.results.records import Record
from fedsim.settings.groups import INCIDENTAL

# None of these makes another experiment.
IGNORED = INCIDENTAL | {"seed", "deterministic"}
# The settings that describe the problem and not the method. They lead the table and make the best panels.
SCENARIO = ("dataset", "model", "partition", "clients", "cohort", "network", "faulty", "dp_epsilon")

T = TypeVar("T")


@dataclass(eq=False)
class Group:
    """The seeds of one experiment."""

    settings: dict[str, Any]
    """None is a flag that was left off. A key is absent if it does not apply or is not known."""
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
        """Such as `overlap tau=8`."""
        words = [
            self.algo if key == "algo" else f"{key}={show(self.settings[key])}"
            for key in keys
            if self.settings.get(key) is not None
        ]
        return " ".join(words)


@dataclass
class Comparison:
    groups: list[Group]
    keys: list[str]
    """The settings to show, `algo` first. No two groups agree in all of them."""
    unshown: list[str]
    """Settings that differ too, but only as defaults that follow from the others."""

    def describe_default(self, key: str) -> str:
        """Such as `lr: 0.1 (fedavg, sync); 0.15 (overlap)`, or `lr` if the algorithm is not the cause."""
        if any(varies(same, key) for same in split(self.groups, by(["algo"])).values()):
            return key
        values = {group.algo: show(group.settings[key]) for group in self.groups if key in group.settings}
        parts = split(values, lambda algo: values[algo] or "none")
        return f"{key}: " + "; ".join(f"{value} ({', '.join(algos)})" for value, algos in parts.items())


def show(value: Any) -> str:
    """A setting as one would type it."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else "" if value is None else str(value)


def split(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    parts: dict[Any, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


def varies(groups: Iterable[Group], key: str) -> bool:
    return len({group.settings[key] for group in groups if key in group.settings}) > 1


def natural(value: Any) -> tuple[Any, ...]:
    """A sort key: unset, then numbers, then `iid`, then text with its numbers in numerical order."""
    if value is None or isinstance(value, int | float):
        return (0, value is not None, value or 0)
    parts = re.split(r"(\d+(?:\.\d+)?)", value.lower())
    return (1, value != "iid", [float(part) if index % 2 else part for index, part in enumerate(parts)])


def compare(records: list[Record], notes: list[str], each: bool = False) -> Comparison:
    """Group `records`; with `each`, give every run a group of its own."""
    settings = _settings(records)
    if each:
        for record in records:
            settings[record]["run"] = str(record.path)
    parts = split(records, lambda record: frozenset(settings[record].items()))
    groups = [Group(settings[runs[0]], _one_per_seed(runs, notes)) for runs in parts.values()]

    own = {key for record in records for key in record.info.get("algo_flags", ())}
    explicit = {key for record in records for key in record.info.get("explicit", record.config)} | {"run"}
    by_algo = split(groups, lambda group: group.algo).values()
    differing = [
        key
        for key in dict.fromkeys([*SCENARIO, *(key for group in groups for key in group.settings)])
        # Overlap's alpha and FedDyn's share nothing but their name.
        if key != "algo" and any(varies(part, key) for part in (by_algo if key in own else [groups]))
    ]
    # An algorithm's default topology can change its simulated time severalfold, so that is never hidden.
    keys = ["algo", *(key for key in differing if key in explicit or key == "topology")]
    for key in differing:
        if key not in keys and any(varies(part, key) for part in split(groups, by(keys)).values()):
            keys.append(key)
    leading = [key for key in keys if key in SCENARIO]
    groups.sort(key=lambda group: [natural(value) for value in group.values(leading + keys)])
    return Comparison(groups, keys, [key for key in differing if key not in keys])


def find_key(comparison: Comparison, typed: str) -> str:
    return choose("setting", typed, {key: None for group in comparison.groups for key in group.settings})


def pick(comparison: Comparison, typed: Sequence[str], notes: list[str]) -> None:
    """Of groups that differ only in the `typed` settings, keep the best by final validation accuracy."""
    keys = [find_key(comparison, key) for key in typed]
    rest = [key for key in comparison.keys if key not in keys]
    kept = []
    for rivals in split(comparison.groups, by(rest)).values():
        # A value at which any seed diverged is no candidate, however well the others did.
        candidates = [group for group in rivals if len(group.done) == len(group.runs)]
        if len(rivals) == 1 or not candidates:
            kept += rivals
            continue
        for run in (run for group in candidates for run in group.runs):
            require(
                np.isfinite(run.final("val_acc")),
                f"--pick never looks at test data, and {run.path} has no val_acc; "
                "train with --val-fraction 0.1, or leave out --pick",
            )
        best = max(candidates, key=lambda group: np.mean([run.final("val_acc") for run in group.runs]))
        kept.append(best)
        remarks = [f"{best.describe(rest)}: picked {best.describe(keys)} of {len(rivals)} on validation data"]
        for key in keys:
            tried = sorted({group.settings.get(key) for group in rivals}, key=natural)
            if len(tried) > 2 and isinstance(tried[-1], float) and best.settings.get(key) not in tried[1:-1]:
                remarks.append(f"{key} is at the edge of the values tried")
        for group in (group for group in rivals if group not in candidates):
            states = sorted({run.status for run in group.runs} - {"done"})
            remarks.append(f"{group.describe(keys)} was passed over ({', '.join(states)})")
        notes.append("; ".join(remarks))
    comparison.groups = kept


def by(keys: list[str]) -> Callable[[Group], Hashable]:
    return lambda group: group.values(keys)


def _settings(records: list[Record]) -> dict[Record, dict[str, Any]]:
    folders = [record for record in records if record.folder]
    general = {
        key: None
        for record in folders
        for key in record.config
        if key not in record.info.get("algo_flags", ())
    }
    # `auto` is bf16 on some machines and not on others. A run that died early never learnt which.
    used = [record.info.get("precision") for record in folders if record.config.get("precision") == "auto"]
    auto = next(filter(None, used), "auto")
    names = _short_names({str(record.config.get("algo", "run")) for record in records})
    found = {}
    for record in records:
        values = dict(record.config)
        if record.folder:
            values = dict.fromkeys(record.info.get("algo_flags", ())) | general | values
        if values.get("precision") == "auto":
            values["precision"] = record.info.get("precision") or auto
        values["algo"] = names[str(record.config.get("algo", "run"))]
        found[record] = {
            key: value if isinstance(value, int | float | None) else str(value)
            for key, value in values.items()
            if key not in IGNORED
        }
    _share_default_warmups(found)
    return found


def _share_default_warmups(settings: dict[Record, dict[str, Any]]) -> None:
    """The default warm-up follows the clients' sizes, and so the seed. It must not keep seeds apart."""
    key = "warmup_epochs"
    for runs in split(settings, lambda run: frozenset((settings[run] | {key: None}).items())).values():
        defaults = {run.config.get(key, 0) for run in runs if key not in run.info.get("explicit", [key])}
        for run in runs:
            if settings[run].get(key) in defaults:
                settings[run][key] = min(defaults)


def _short_names(specs: set[str]) -> dict[str, str]:
    """`path/file.py:Class` becomes `Class`, unless that would make two algorithms one."""
    parts = split(specs, lambda spec: spec.rpartition(":")[2] if re.search(r":[^\W\d]\w*$", spec) else spec)
    return {spec: short if len(same) == 1 else spec for short, same in parts.items() for spec in same}


def _one_per_seed(runs: list[Record], notes: list[str]) -> list[Record]:
    """A repeated seed is no new sample, and would shrink the spread."""
    kept = []
    for repeats in split(runs, lambda run: run.config.get("seed", run.path)).values():
        *others, latest = sorted(repeats, key=lambda run: (run.status in ("done", "diverged"), _written(run)))
        kept.append(latest)
        notes += [
            f"left out: {run.path} has the settings and seed of {latest.path} (see --each)" for run in others
        ]
    return sorted(kept, key=lambda run: natural(run.config.get("seed")))


def _written(run: Record) -> float:
    return (run.path / "run.json" if run.folder else run.path).stat().st_mtime
