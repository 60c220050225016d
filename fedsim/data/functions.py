"""A user's function that returns torch data sets. Their samples are read once, into arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, TensorDataset
from tqdm import tqdm

from fedsim import usercode
from fedsim.data.arrays import Arrays, Samples, note, tidy
from fedsim.data.folders import pixels
from fedsim.errors import BadInput, require
from fedsim.seeding import derive, seeded


def read(spec: Any) -> Arrays:
    name = usercode.describe(spec)
    # A fixed seed makes random_split and generated data the same in every run, and so on resuming.
    with seeded(derive(0, "data")):
        function = usercode.load(spec)
        require(callable(function), f"{name} is not a function; it should return (train, test) data sets")
        with usercode.blamed(f"cannot read the data of {name}"):
            returned = function()
            try:
                train, test = _pair(returned)
                return tidy(_samples("training", train), _samples("test", test))
            except BadInput as error:
                raise BadInput(f"{name}: {error}") from None


def _pair(returned: Any) -> tuple[Any, Any]:
    if isinstance(returned, Mapping) and {"train", "test"} <= returned.keys():
        return returned["train"], returned["test"]
    is_sequence = isinstance(returned, tuple | list)
    found = f"{len(returned)} things" if is_sequence else f"a {type(returned).__name__}"
    require(is_sequence and len(returned) == 2, f"it returned {found}; return (train, test), two data sets")
    return returned[0], returned[1]


def _samples(which: str, data: Any) -> Samples:
    if isinstance(data, DataLoader):
        # Two loaders that split one data set by their samplers would otherwise test on the training set.
        samplers = (data.sampler, getattr(data.batch_sampler, "sampler", None))
        require(
            all(type(each) in (SequentialSampler, RandomSampler) for each in samplers),
            f"the {which} set is a DataLoader that picks its own samples; return a data set, such as "
            "Subset(data, indices)",
        )
        data = data.dataset
    columns = data.tensors if type(data) is TensorDataset else data
    is_listed = isinstance(columns, tuple | list) and len(columns) > 0
    if is_listed and all(isinstance(each, np.ndarray | torch.Tensor) for each in columns):
        _check_fields(which, columns)
        return Samples(*map(_array, columns))
    indexed = hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    items = (data[row] for row in range(len(data))) if indexed else data
    rows: list[list[np.ndarray]] = []
    progress = tqdm(
        items, f"Reading the {which} set", len(data) if indexed else None, False, disable=None, delay=1
    )
    for item in progress:
        _check_fields(which, item)
        rows.append([_array(field) for field in item])
        shapes, first = ([field.shape for field in row] for row in (rows[-1], rows[0]))
        if shapes != first:
            raise BadInput(
                f"{which} sample {len(rows) - 1} has shapes {shapes} but sample 0 has {first}; "
                "resize or pad them to one shape"
            )
    require(rows, f"the {which} set is empty")
    if indexed and any(
        _array(data[row][0]).tobytes() != rows[row][0].tobytes() for row in range(len(rows))[:8]
    ):
        note(
            f"Note: the {which} set has random transforms, but each sample is read only once. "
            "For fresh crops and flips, return uint8 or PIL images and use --augment."
        )
    return Samples(*map(np.stack, zip(*rows, strict=True)))


def _check_fields(which: str, item: Any) -> None:
    if not (isinstance(item, tuple | list) and len(item) in (2, 3)):
        raise BadInput(
            f"a {which} sample must be (input, label) or (input, label, client), "
            f"not this {type(item).__name__}"
        )


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Image.Image):
        return pixels(value)
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    # A copy, because a data set may fill the same buffer for every sample.
    return np.array(value)
