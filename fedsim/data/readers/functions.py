"""A user's function that returns a training and a test set. Their samples are read once, into arrays."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils import data as torch_data
from tqdm import tqdm

from fedsim.data.readers import columns, npz
from fedsim.data.readers.arrays import Arrays, Samples, note
from fedsim.data.readers.tidy import tidy
from fedsim.errors import BadInput, require
from fedsim.util import usercode
from fedsim.util.names import normalise_name
from fedsim.util.seeding import derive, seeded

_TRAIN_KEYS = ("train", "training")
_TEST_KEYS = ("test", "testing", "val", "valid", "validation")
_INPUT_KEYS = (
    "x",
    "input",
    "inputs",
    "image",
    "images",
    "img",
    "features",
    "data",
    "pixel_values",
    "input_ids",
)
_LABEL_KEYS = ("y", "label", "labels", "target", "targets", "class")
_CLIENT_KEYS = ("client", "clients", "client_id")
_ROLES = ("inputs", "labels", "clients")
_FORMS = "return (train, test), each a data set or a tuple (inputs, labels)"
_REREAD_TO_REFUSE = 256
"""So many second readings miss a transform that changes one sample in twenty twice in a million runs."""
_REREAD_TO_NOTE = 8
"""Another number would change a random test set, which is read next, and so strand stored runs."""


def read(spec: Any, task: str | None, must_repeat: bool) -> Arrays:
    """With `must_repeat`, a training set that gives other samples at each reading is refused."""
    name = usercode.describe(spec)
    # A fixed seed makes random_split and generated data the same in every run, and so on resuming.
    with seeded(derive(0, "data")):
        function = usercode.load(spec)
        require(callable(function), f"{name} is not a function; it should return (train, test) data sets")
        with usercode.user_errors(f"cannot read the data of {name}"):
            returned = function()
            try:
                return _arrays(*_pair(returned), task, must_repeat)
            except BadInput as error:
                raise BadInput(f"{name}: {error}") from None


def _pair(returned: Any) -> tuple[Any, Any]:
    if isinstance(returned, Mapping):
        return _pair_by_name(returned)
    require(isinstance(returned, tuple | list), f"it returned a {type(returned).__name__}; {_FORMS}")
    require(len(returned) == 2, f"it returned {len(returned)} things; {_FORMS}")
    return returned[0], returned[1]


def _pair_by_name(returned: Mapping[Any, Any]) -> tuple[Any, Any]:
    """A dict of the two sets, or of the arrays that a .npz would hold."""
    keys = {normalise_name(str(key)): key for key in returned}
    train = next((keys[key] for key in _TRAIN_KEYS if key in keys), None)
    test = next((keys[key] for key in _TEST_KEYS if key in keys), None)
    if train and test:
        unused = [str(key) for key in returned if key not in (train, test)]
        if unused:
            note(f"Note: {train} and {test} are used, and not {', '.join(unused)}.")
        return returned[train], returned[test]
    names = npz.match([str(key) for key in returned], "the dict", _FORMS)
    sets = (("x_train", "y_train", "client"), ("x_test", "y_test", "client_test"))
    train, test = (tuple(returned[names[key]] for key in fields if key in names) for fields in sets)
    return train, test


def _arrays(train: Any, test: Any, task: str | None, must_repeat: bool) -> Arrays:
    train = _unwrap("training", train)
    test = _unwrap("test", test)
    _check_numbering(train, test)
    train_columns = _columns("training", train, must_repeat)
    test_columns = _columns("test", test, must_repeat=False)
    inputs, labels, clients = (
        columns.to_arrays(role, train_column, test_column)
        for role, train_column, test_column in zip_longest(_ROLES, train_columns, test_columns)
    )
    return tidy(*map(Samples, inputs, labels, clients), task=task)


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


def _columns(which: str, data: Any, must_repeat: bool) -> list[Any]:
    """The inputs, the labels and perhaps the clients, each as `columns.gather` gives it."""
    require(
        not isinstance(data, np.ndarray | torch.Tensor | pd.DataFrame | pd.Series),
        f"the {which} set is a single {type(data).__name__}, not inputs and labels; {_FORMS}",
    )
    if type(data) is torch_data.TensorDataset:
        data = data.tensors
    if isinstance(data, Mapping) and all(isinstance(key, str) for key in data):
        data = _fields(which, data, is_first=True)
    if not _is_columns(data):
        return _read_samples(which, data, must_repeat)
    require(
        not any(isinstance(each, torch_data.Dataset | torch_data.DataLoader) for each in data),
        f"the {which} set is several data sets; join them with ConcatDataset. If each is a client's, give "
        "(input, label, client) samples and use --partition natural",
    )
    require(
        len(data) in (2, 3),
        f"the {which} set is {len(data)} things; it must be (inputs, labels) or (inputs, labels, clients)",
    )
    columns.check_order(which, data)
    gathered = [columns.gather(each) for each in data]
    listed = [each for each in gathered if isinstance(each, list)]
    require(all(listed), f"the {which} set is empty")
    for column in listed:
        for row, value in enumerate(column):
            _check_shapes(which, row, [value], [column[0]])
    return gathered


def _is_columns(data: Any) -> bool:
    """Tell (inputs, labels) from a list of samples."""
    if not isinstance(data, tuple | list) or not data:
        return False
    if not any(isinstance(each, tuple | list | Mapping) for each in data):
        return True
    if isinstance(data, tuple) and all(isinstance(each, list) for each in data):
        return len(data) <= 3
    return len(data) <= 3 and not all(map(_is_sample, data))


def _is_sample(item: Any) -> bool:
    return isinstance(item, Mapping) or (isinstance(item, tuple | list) and len(item) in (2, 3))


def _read_samples(which: str, data: Any, must_repeat: bool) -> list[Any]:
    indexed = hasattr(data, "__getitem__") and not isinstance(data, torch_data.IterableDataset)
    items = (data[row] for row in range(len(data))) if indexed else data
    count = len(data) if indexed else None
    rows: list[list[Any]] = []
    for item in tqdm(items, f"Reading the {which} set", count, leave=False, disable=None, delay=1):
        rows.append([columns.snapshot(field) for field in _fields(which, item, is_first=not rows)])
        _check_shapes(which, len(rows) - 1, rows[-1], rows[0])
    require(rows, f"the {which} set is empty")
    if indexed and must_repeat:
        spread = np.linspace(0, len(rows) - 1, _REREAD_TO_REFUSE, dtype=int).tolist()
        require(
            not _changes(which, data, rows, spread),
            f"the {which} set has random transforms, but fedsim reads each sample once, so every epoch "
            "would repeat one draw. For fresh crops and flips, return the images without any transform and "
            "use --augment. To train on a single draw, give --no-augment",
        )
    elif indexed and _changes(which, data, rows, range(len(rows))[:_REREAD_TO_NOTE]):
        note(f"Note: the {which} set has random transforms, which are drawn only once for each sample.")
    return [list(column) for column in zip(*rows, strict=True)]


def _changes(which: str, data: Any, rows: list[list[Any]], reread: Iterable[int]) -> bool:
    """Whether any of these samples differs when it is read again."""
    for row in reread:
        for field, first in zip(_fields(which, data[row]), rows[row], strict=True):
            if not columns.are_equal(columns.snapshot(field), first):
                return True
    return False


def _fields(which: str, item: Any, is_first: bool = False) -> tuple[Any, ...]:
    """The input, the label and perhaps the client, from a tuple or a dict."""
    expected = f"a {which} sample must be (input, label) or (input, label, client)"
    if not isinstance(item, Mapping):
        if not _is_sample(item):
            raise BadInput(f"{expected}, not this {type(item).__name__}")
        return tuple(item)
    inputs, labels, clients = (
        [key for key in item if str(key).lower() in known]
        for known in (_INPUT_KEYS, _LABEL_KEYS, _CLIENT_KEYS)
    )
    if len(inputs) != 1 or len(labels) != 1 or len(clients) > 1:
        raise BadInput(f"{expected}; cannot tell which they are among the keys {list(item)[:8]}")
    used = inputs + labels + clients
    if is_first and len(used) < len(item):
        note(f"Note: of the {which} set's keys {list(item)}, only {used} are used.")
    return tuple(item[key] for key in used)


def _check_shapes(which: str, row: int, fields: list[Any], first: list[Any]) -> None:
    shapes = [columns.shape_of(field) for field in fields]
    expected = [columns.shape_of(field) for field in first]
    if shapes != expected:
        raise BadInput(
            f"{which} sample {row} has shapes {shapes} but sample 0 has {expected}; "
            "resize or pad them to one shape"
        )
