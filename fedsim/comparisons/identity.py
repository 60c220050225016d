"""What makes two runs the same experiment: their settings, their samples and the user's code."""

import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from fedsim.comparisons.records import Record
from fedsim.data.dataset import PLAIN_LABELS, digest
from fedsim.settings.files import FILES
from fedsim.settings.groups import INCIDENTAL
from fedsim.util.names import normalise_name

Settings = dict[str, Any]
"""None is a flag that was left off. A key is absent if it does not apply or is not known."""

SEEDS = ("seed", "dp_seed")
IGNORED = INCIDENTAL | {*SEEDS, "deterministic"}
"""None of these makes another experiment."""

SAMPLES = "dataset_samples"
_WITH_DIGESTS = ("algo", "model", "dataset", "task", "aggregate", *FILES)
VERSIONS = {f"{key}_code": key for key in _WITH_DIGESTS} | {SAMPLES: "dataset"}
"""Digests that are added where one name has meant several things, each with the setting of that name."""

_SUBSET = ("train_samples", "test_samples", "val_fraction", "label", "ignore_columns")
_UNKNOWN = "unknown"
_DIGEST_LENGTH = 8
# `file.py:name` or `module:name`, with the arguments of a `functools.partial` if it was one.
_REFERENCE = re.compile(r".*?:(?P<name>[^\W\d]\w*(\(.*\))?)")


def identify(records: list[Record]) -> dict[Record, Settings]:
    """Each run's settings, made such that runs are seeds of one experiment exactly if theirs are equal."""
    settings = _stated_settings(records)
    _add_inferred_tasks(settings)
    for key in _WITH_DIGESTS:
        _unite_spellings(settings, key)
        _add_code_versions(settings, key)
    _add_sample_versions(settings)
    _shorten_algorithm_names(settings)
    _share_default_warmups(settings)
    return settings


def _stated_settings(records: list[Record]) -> dict[Record, Settings]:
    folders = [record for record in records if record.folder]
    # config.toml leaves out a flag that is off, so only the other runs show that it exists.
    general = [key for record in folders for key in record.config if key not in record.algo_flags]
    all_off = dict.fromkeys(general)
    usual_precision = _usual_precision(folders)
    settings = {}
    for record in records:
        values = dict(record.config)
        if record.folder:
            values = dict.fromkeys(record.algo_flags) | all_off | values
        if values.get("precision") == "auto":
            values["precision"] = record.info.get("precision") or usual_precision
        values["algo"] = str(record.config.get("algo", "run"))
        settings[record] = {key: _hashable(value) for key, value in values.items() if key not in IGNORED}
    return settings


def _add_inferred_tasks(settings: dict[Record, Settings]) -> None:
    """A task is the same whether it was typed or the data decided it. A run that died early never learnt."""
    left_open = [record for record, values in settings.items() if record.folder and not values.get("task")]

    def data_of(record: Record) -> Hashable:
        return settings[record].get("dataset"), settings[record].get("label")

    inferred = {data_of(record): record.info["task"] for record in left_open if "task" in record.info}
    for record in left_open:
        settings[record]["task"] = record.info.get("task") or inferred.get(data_of(record), "classification")


def _usual_precision(records: list[Record]) -> str:
    """`auto` is bf16 on some machines and not on others. A run that died early never learnt which."""
    for record in records:
        if record.config.get("precision") == "auto" and record.info.get("precision"):
            return record.info["precision"]
    return "auto"


def _hashable(value: Any) -> Hashable:
    return value if isinstance(value, int | float | None) else str(value)


def _code_digest(record: Record, key: str) -> str | None:
    """None for what is built in, and for every run of format 1."""
    return (record.info.get("code") or {}).get(key)


def short_name(spec: str) -> str:
    """`path/file.py:Class` as `Class`."""
    reference = _REFERENCE.fullmatch(spec)
    return reference["name"] if reference else spec


def _unite_spellings(settings: dict[Record, Settings], key: str) -> None:
    """The same code under the same name is one thing, whether a run found it by file or by import."""
    same_code = defaultdict(list)
    for record, values in settings.items():
        code = _code_digest(record, key)
        if code and values.get(key):
            same_code[normalise_name(short_name(values[key])), code].append(values)
    for runs in same_code.values():
        spelling = min(values[key] for values in runs)
        for values in runs:
            values[key] = spelling


def _add_code_versions(settings: dict[Record, Settings], key: str) -> None:
    digests = defaultdict(set)
    for record, values in settings.items():
        digests[values.get(key)].add(_code_digest(record, key))
    for record, values in settings.items():
        if len(digests[values.get(key)]) > 1:
            values[f"{key}_code"] = _version(_code_digest(record, key))


def _add_sample_versions(settings: dict[Record, Settings]) -> None:
    """Mark the runs of each data set whose samples differ although the same subset was asked for."""
    digests = defaultdict(set)
    for record, values in settings.items():
        subset = tuple(values.get(key) for key in _SUBSET)
        digests[values.get("dataset"), subset].add(_samples_digest(record))
    changed = {dataset for (dataset, _), found in digests.items() if len(found) > 1}
    for record, values in settings.items():
        if values.get("dataset") in changed:
            values[SAMPLES] = _version(_samples_digest(record))


def _samples_digest(record: Record) -> str | None:
    """The labels' own values count under a user's model, whose head may be wider than the classes."""
    samples = record.info.get("data")
    labels = record.info.get("labels", PLAIN_LABELS)
    if labels == PLAIN_LABELS or not _code_digest(record, "model"):
        return samples
    return digest([samples, labels])


def _version(whole: str | None) -> str:
    return str(whole)[:_DIGEST_LENGTH] if whole else _UNKNOWN


def _shorten_algorithm_names(settings: dict[Record, Settings]) -> None:
    """`path/file.py:Class` becomes `Class`, unless that would make two algorithms one."""
    specs = defaultdict(set)
    for values in settings.values():
        specs[short_name(values["algo"])].add(values["algo"])
    for values in settings.values():
        short = short_name(values["algo"])
        if len(specs[short]) == 1:
            values["algo"] = short


def _share_default_warmups(settings: dict[Record, Settings]) -> None:
    """The default warm-up follows the clients' sizes, and so the seed. It must not keep seeds apart."""
    key = "warmup_epochs"
    otherwise_alike = defaultdict(list)
    for record, values in settings.items():
        otherwise_alike[frozenset((values | {key: None}).items())].append(record)
    for runs in otherwise_alike.values():
        # The first seed's stands for all, since a sweep that picks runs only that seed at every value.
        by_seed = sorted(runs, key=lambda run: run.config.get("seed", 0))
        defaults = [run.config.get(key, 0) for run in by_seed if key not in run.explicit]
        for run in runs:
            # A run that was started from another's config.toml states that run's default.
            if settings[run].get(key) in defaults:
                settings[run][key] = defaults[0]
