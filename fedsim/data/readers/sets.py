"""A training and a test set as Python objects: torch data sets, loaders, lists, or tuples of arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils import data as torch_data
from tqdm import tqdm

from fedsim.data.readers import columns, keys
from fedsim.data.readers.arrays import Arrays, Samples, note
from fedsim.data.readers.columns import Column, Role
from fedsim.data.readers.pictures import Converter
from fedsim.data.readers.texts import tidy_texts
from fedsim.data.readers.tidy import split_off_test, tidy
from fedsim.data.settings import COLUMN_FLAGS, DataSettings
from fedsim.errors import BadInput, require

FORMS = "return (train, test), each a data set or a tuple (inputs, labels)"
_REREAD_TO_REFUSE = 256
"""So many second readings miss a transform that changes one sample in twenty twice in a million runs."""
_REREAD_TO_NOTE = 8
"""Another number would change a random test set, which is read next, and so strand stored runs."""


def read(train: Any, test: Any, settings: DataSettings) -> Arrays:
    """Read each sample once. If `test` is None, a part of `train` is held out."""
    train = _unwrap("training", train)
    test = _unwrap("test", test)
    _check_numbering(train, test)
    # Whoever has said how to augment, as every stored config has, expects no other augmentation.
    gathered = [_columns("training", train, settings, must_repeat=settings.augment is None)]
    gathered.append({} if test is None else _columns("test", test, settings, must_repeat=False))
    both: list[dict[Any, Any]] = [{}, {}]
    converters = {role: Converter({}) for role in gathered[0] | gathered[1]}
    converters[Role.INPUTS] = Converter(settings.earlier)
    for role, converter in converters.items():
        arrays = columns.to_arrays(role, gathered[0].get(role), gathered[1].get(role), converter)
        both[0][role], both[1][role] = arrays
    first = _samples(both[0])
    first, second = split_off_test(first, settings) if test is None else (first, _samples(both[1]))
    if first.inputs.dtype == object:
        return tidy_texts(first, second, settings)
    return replace(tidy(first, second, settings.targets), preprocessing=converters[Role.INPUTS].facts)


def _samples(arrays: dict[Any, Any]) -> Samples:
    extras = {role: array for role, array in arrays.items() if isinstance(role, str) and array is not None}
    return Samples(arrays[Role.INPUTS], arrays.get(Role.LABELS), arrays.get(Role.CLIENTS), extras)


class _Fields:
    """Gives each field of a sample its role: input, label, client, or its own name."""

    def __init__(self, which: str, settings: DataSettings) -> None:
        self._which = which
        self._settings = settings
        self._expected = f"a {which} sample must be (input, label) or (input, label, client)"
        self._keys: keys.Keys | None = None

    def __call__(self, item: Any) -> dict[Any, Any]:
        if _is_sample(item) and not isinstance(item, Mapping):
            if not isinstance(item[0], Mapping):
                self._settings.refuse("samples whose fields have no names", *COLUMN_FLAGS)
                return dict(zip(Role, item, strict=False))
            item = {**item[0], **dict(zip(("y", "client"), item[1:], strict=False))}
        if isinstance(item, Mapping):
            return self._by_name(item)
        if isinstance(item, str) or self._settings.may_lack_targets:
            return {Role.INPUTS: item[0] if isinstance(item, tuple) and len(item) == 1 else item}
        raise BadInput(f"{self._expected}, not this {type(item).__name__}")

    def _by_name(self, item: Mapping[Any, Any]) -> dict[Any, Any]:
        chosen = self._keys = self._keys or self._choose(item)
        missing = [key for key in chosen.used if key not in item]
        require(not missing, f"the first {self._which} sample has {missing}, and another has not")
        fields: dict[Any, Any] = {
            Role.INPUTS: item[chosen.input],
            **{str(key): item[key] for key in chosen.extras},
        }
        if chosen.labels:
            labels = [item[key] for key in chosen.labels]
            fields[Role.LABELS] = labels if len(labels) > 1 else labels[0]
        if chosen.client is not None:
            fields[Role.CLIENTS] = item[chosen.client]
        return fields

    def _choose(self, item: Mapping[Any, Any]) -> keys.Keys:
        chosen = keys.choose_keys(list(item), self._settings, self._expected)
        # A file's name or a caption cannot become a tensor.
        chosen = replace(chosen, extras=[key for key in chosen.extras if not isinstance(item[key], str)])
        if len(chosen.used) < len(item):
            note(f"Note: of the {self._which} set's keys {list(item)}, only {chosen.used} are used.")
        return chosen


def _unwrap(which: str, data: Any) -> Any:
    """A DataLoader's data set, if the loader does no more than put it in batches."""
    if not isinstance(data, torch_data.DataLoader):
        return data
    require(
        data.collate_fn in (torch_data.default_collate, torch_data.default_convert),
        f"the {which} set is a DataLoader with its own collate_fn, which fedsim would not call; "
        "return a data set whose samples are ready for the model",
    )
    # Two loaders that split one data set by their samplers would otherwise test on the training set.
    require(
        isinstance(data.dataset, torch_data.IterableDataset) or _visits_all(data),
        f"the {which} set is a DataLoader that picks its own samples; return a data set, such as "
        "Subset(data, indices)",
    )
    return data.dataset


def _visits_all(loader: Any) -> bool:
    sampler: Any = loader.sampler
    if loader.batch_sampler is not None:
        sampler = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) not in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return False
    return len(sampler) == len(loader.dataset) and not getattr(sampler, "replacement", False)


def _check_numbering(train: Any, test: Any) -> None:
    """Each ImageFolder numbers its own classes, so a class that one lacks shifts the labels after it."""
    first_seen: dict[int, tuple[str, str]] = {}
    for which, data in (("training", train), ("test", test)):
        for label, name in _class_names(data):
            first_name, first_which = first_seen.setdefault(label, (name, which))
            other = "another part of it" if which == first_which else f"the {which} set"
            require(
                name == first_name,
                f"label {label} is {first_name!r} in the {first_which} set but {name!r} in {other}; "
                "give both the same classes, or pass their folder as --dataset",
            )


def _class_names(data: Any) -> list[tuple[int, str]]:
    """Each label with its name, for every data set that this one is made of."""
    if isinstance(data, torch_data.Subset):
        return _class_names(data.dataset)
    if isinstance(data, torch_data.ConcatDataset):
        return [pair for part in data.datasets for pair in _class_names(part)]
    if getattr(data, "target_transform", None):
        return []
    return [(label, name) for name, label in (getattr(data, "class_to_idx", None) or {}).items()]


def _columns(which: str, data: Any, settings: DataSettings, must_repeat: bool) -> dict[Any, Any]:
    """Each role's column, as `columns.gather` gives it."""
    if isinstance(data, np.ndarray | torch.Tensor | pd.DataFrame | pd.Series):
        require(
            settings.may_lack_targets,
            f"the {which} set is a single {type(data).__name__}, not inputs and labels; {FORMS}",
        )
        data = {"x": data}
    if type(data) is torch_data.TensorDataset:
        data = data.tensors
    if isinstance(data, Mapping) and all(isinstance(key, str) for key in data):
        named = _Fields(which, settings)(data)
        if settings.label and "," in settings.label:
            named[Role.LABELS] = np.column_stack(named[Role.LABELS])
    elif _is_columns(data):
        require(
            not any(isinstance(each, torch_data.Dataset | torch_data.DataLoader) for each in data),
            f"the {which} set is several data sets; join them with ConcatDataset. If each is a client's, "
            "give (input, label, client) samples and use --partition natural",
        )
        require(
            len(data) in (2, 3) or (len(data) == 1 and settings.may_lack_targets),
            f"the {which} set is {len(data)} things; it must be (inputs, labels) or "
            "(inputs, labels, clients)",
        )
        named = _Fields(which, settings)(tuple(data))
    else:
        return _read_samples(which, data, settings, must_repeat)
    columns.check_order(which, list(named.values()))
    return {role: columns.gather(which, role, each, settings.picture_size) for role, each in named.items()}


def _is_columns(data: Any) -> bool:
    """Tell (inputs, labels) from a list of samples."""
    if not isinstance(data, tuple | list) or not data:
        return False
    if isinstance(data[0], str) or (isinstance(data, list) and len(data) > 3 and hasattr(data[0], "shape")):
        return False
    # What a tokenizer returns is a dict of columns.
    if isinstance(data, tuple) and isinstance(data[0], Mapping) and not isinstance(data[-1], Mapping):
        return True
    if not any(isinstance(each, tuple | list | Mapping) for each in data):
        return True
    if isinstance(data, tuple) and all(isinstance(each, list) for each in data):
        return len(data) <= 3
    return len(data) <= 3 and not all(map(_is_sample, data))


def _is_sample(item: Any) -> bool:
    return isinstance(item, Mapping) or (isinstance(item, tuple | list) and len(item) in (2, 3))


def _read_samples(which: str, data: Any, settings: DataSettings, must_repeat: bool) -> dict[Any, Column]:
    indexed = hasattr(data, "__getitem__") and not isinstance(data, torch_data.IterableDataset)
    items = (data[row] for row in range(len(data))) if indexed else data
    count = len(data) if indexed else None
    if must_repeat and count:
        reread = np.linspace(0, count - 1, _REREAD_TO_REFUSE, dtype=int).tolist()
    else:
        reread = list(range(count or 0)[:_REREAD_TO_NOTE])
    first_readings: dict[int, list[int] | None] = dict.fromkeys(reread)
    fields_of = _Fields(which, settings)
    found: dict[Any, Column] = {}
    for row, item in enumerate(
        tqdm(items, f"Reading the {which} set", count, leave=False, disable=None, delay=1)
    ):
        fields = fields_of(item)
        found = found or {role: Column(which, role, settings.picture_size) for role in fields}
        require(fields.keys() == found.keys(), f"{which} sample {row} has other fields than sample 0")
        for role, value in fields.items():
            found[role].append(value)
        if row in first_readings:
            first_readings[row] = _checksums(fields.values())
    require(found, f"the {which} set is empty")
    if any(_checksums(fields_of(data[row]).values()) != first_readings[row] for row in reread):
        require(
            not must_repeat,
            f"the {which} set has random transforms, but fedsim reads each sample once, so every epoch "
            "would repeat one draw. For fresh crops and flips, return the images without any transform and "
            "use --augment. To train on a single draw, give --no-augment",
        )
        note(f"Note: the {which} set has random transforms, which are drawn only once for each sample.")
    return found


def _checksums(values: Iterable[Any]) -> list[int]:
    return [columns.checksum(value) for value in values]
