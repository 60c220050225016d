"""Hugging Face data sets: on the hub, in a folder, or in memory."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedsim.data.readers import columns, corpus, keys, sets
from fedsim.data.readers.arrays import Arrays, Samples, naming, note
from fedsim.data.readers.headings import names_ids
from fedsim.data.readers.texts import tidy_texts
from fedsim.data.readers.tidy import split_off_test
from fedsim.data.settings import HUB, DataSettings
from fedsim.errors import BadInput, require
from fedsim.util.extras import require_extra

_TESTS = ("test", "validation", "valid", "val", "dev")
_UNLABELLED = -1


def read(settings: DataSettings) -> Arrays:
    """hf:NAME, hf:NAME:SUBSET, or a folder of data files or from `save_to_disk`."""
    require_extra("datasets", f"--dataset {settings.dataset}")
    with naming(settings.dataset):
        return from_splits(_load(settings.dataset.removeprefix(HUB)), settings)


def is_dataset(value: Any) -> bool:
    """Whether this is a `Dataset` or a dict of them. It imports nothing."""
    dataset = getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ())
    parts = list(value.values()) if isinstance(value, Mapping) else [value]
    return bool(parts) and all(isinstance(part, dataset) for part in parts)


def from_splits(data: Any, settings: DataSettings) -> Arrays:
    """From one `Dataset`, or from several by name."""
    splits = (
        {str(name).lower(): part for name, part in data.items()}
        if isinstance(data, Mapping)
        else {"train": data}
    )
    require("train" in splits or len(splits) == 1, f"no split is named train, among {', '.join(splits)}")
    train = splits.pop("train" if "train" in splits else next(iter(splits)))
    require(len(train), "the training set is empty")
    test = None
    for name in filter(splits.__contains__, _TESTS):
        if _is_labelled(splits[name], train, settings):
            test = splits.pop(name)
            if name != "test":
                note(f"Note: the {name} split is the test set; to tune without it, use --val-fraction.")
            break
    if splits:
        note(f"Note: these splits are not used: {', '.join(splits)}.")
    return _arrays(train, test, settings)


def _load(name: str) -> Any:
    import datasets

    try:
        if any(os.path.isfile(os.path.join(name, file)) for file in ("dataset_dict.json", "state.json")):
            return datasets.load_from_disk(name, keep_in_memory=False)
        path, _, subset = (name, "", "") if os.path.exists(name) else name.partition(":")
        # Since version 4 the library runs no scripts, but one of its own builders still unpickles.
        builder = datasets.load_dataset_builder(path, subset or None)
        require(builder.name != "pandas", "pickled files are not safe to load; save them as Parquet")
        builder.download_and_prepare()
        return builder.as_dataset()
    except (BadInput, MemoryError):
        raise
    except Exception as error:  # the hub, its client and each file format have errors of their own
        reason = str(error.__cause__ or error).strip() or "a file is empty or damaged"
        raise BadInput(f"cannot load it: {reason[:400]}") from error


def _is_labelled(split: Any, train: Any, settings: DataSettings) -> bool:
    """Benchmarks such as GLUE keep their test labels secret, and put -1 in their place."""
    labels = _label_columns(train, settings)
    if not len(split) or any(label not in split.column_names for label in labels):
        return False
    classes = [label for label in labels if _class_names(split, label) and _is_plain(split, label)]
    return not any((_column(split, label) == _UNLABELLED).all() for label in classes)


def _arrays(train: Any, test: Any, settings: DataSettings) -> Arrays:
    if train.format["type"] == "custom":  # a transform decides what a sample holds
        return sets.read(train, test, settings)
    both = [train] if test is None else [train, test]
    labels = _label_columns(train, settings)
    _check_classes(both, labels)
    settings = replace(settings, label=",".join(labels) or None)
    client = keys.client_key(train.column_names, settings)
    ignored = keys.columns(settings.ignore_columns, train.column_names)
    rest = [name for name in train.column_names if name not in (*labels, client, *ignored)]
    text = _text_column(train, rest, settings)
    if text:
        samples = [_text_samples(each, text, labels, client) for each in both]
        first, second = split_off_test(samples[0], settings) if test is None else samples
        arrays = tidy_texts(first, second, settings)
    elif len(rest) > 1 and all(_is_plain(train, name) for name in rest) and not settings.has_own_task:
        from fedsim.data.readers import table

        tables = [each.with_format("arrow")[:] for each in both]
        settings = replace(settings, client_column=client)
        arrays = table.from_frames(tables[0], None if test is None else tables[1], settings)
    else:
        arrays = sets.read(train, test, settings)
    names = _class_names(train, labels[0]) if len(labels) == 1 else None
    if names and arrays.task in ("classification", "multilabel"):
        return replace(arrays, class_names=[names[int(label)] for label in arrays.class_names])
    return arrays


def _label_columns(data: Any, settings: DataSettings) -> list[str]:
    if settings.targets == "language" and not settings.label and "input_ids" not in data.column_names:
        return []
    found = keys.label_keys(data.column_names, settings)
    found = found or [name for name in data.column_names if _class_names(data, name)]
    require(len(found) < 2 or settings.label, f"each of {found} may be the target; choose with --label")
    return found


def _check_classes(both: list[Any], labels: list[str]) -> None:
    for label in labels:
        names = _class_names(both[0], label)
        for which, data in zip(("training", "test"), both, strict=False):
            require(
                _class_names(data, label) == names, f"the two sets number the classes of {label} differently"
            )
            if names and _is_plain(data, label):
                lacking = _column(data, label) == _UNLABELLED
                require(not lacking.any(), f"{which} sample {lacking.argmax()} has no {label}; drop those")


def _text_column(data: Any, rest: list[str], settings: DataSettings) -> str | None:
    if settings.text_column:
        return keys.columns(settings.text_column, data.column_names)[0]
    if any(not _is_plain(data, name) for name in keys.named(rest, keys.INPUTS)):
        return None
    rest = [name for name in rest if not names_ids(name)]
    strings = [name for name in rest if "string" in getattr(data.features[name], "dtype", "")]
    found = keys.named(strings, keys.TEXTS) or (strings if strings == rest else [])
    require(len(found) < 2, f"each of {found} holds text; choose one with --text-column")
    return found[0] if found else None


def _text_samples(data: Any, text: str, labels: list[str], client: str | None) -> Samples:
    missing = [name for name in (text, *labels) if name not in data.column_names]
    require(not missing, f"the test set has no column {', '.join(missing)}")
    require(
        len(data) * data.data[text].nbytes / data.data.num_rows <= corpus.MOST_CHARACTERS,
        f"{text} has more than {corpus.MOST_CHARACTERS:,} bytes; tokenise it yourself, as input_ids",
    )
    targets = [_targets(data, label) for label in labels]
    return Samples(
        _column(data, text).astype(object),
        np.column_stack(targets) if len(targets) > 1 else next(iter(targets), None),
        _values(data, client) if client and client in data.column_names else None,
    )


def _targets(data: Any, label: str) -> np.ndarray:
    names = _class_names(data, label)
    if not names or _is_plain(data, label):
        return _values(data, label)
    flags = np.zeros((len(data), len(names)), np.int8)
    for row, classes in enumerate(_column(data, label)):
        flags[row, classes] = 1
    return flags


def _values(data: Any, name: str) -> np.ndarray:
    require(
        type(data.features[name]).__name__ != "Json",
        f"{name} mixes values of several kinds, such as numbers and text; mend or drop those rows",
    )
    return columns.without_objects(f"the values of {name}", _column(data, name))


def _column(data: Any, name: str) -> np.ndarray:
    return data.select_columns(name).with_format("arrow")[:][name].to_numpy()


def _class_names(data: Any, name: str) -> list[str] | None:
    """The names of a column of classes, or of lists of classes."""
    feature = data.features.get(name)
    return getattr(getattr(feature, "feature", feature), "names", None)


def _is_plain(data: Any, name: str) -> bool:
    """Whether a column has one number or string in each row."""
    return type(data.features[name]).__name__ in ("Value", "ClassLabel")
