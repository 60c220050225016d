"""A user's function that returns a training and a test set."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader, Dataset

from fedsim.data.in_memory import InMemory
from fedsim.data.readers import hub, npz, sets
from fedsim.data.readers.arrays import Arrays, naming, note
from fedsim.data.readers.sets import FORMS
from fedsim.data.settings import DataSettings
from fedsim.errors import require
from fedsim.util import usercode
from fedsim.util.names import normalise_name
from fedsim.util.seeding import derive, seeded

_TRAIN_KEYS = ("train", "training")
_TEST_KEYS = ("test", "testing", "val", "valid", "validation")


def read(settings: DataSettings) -> Arrays:
    in_memory = isinstance(settings.dataset, InMemory)
    name = "the given dataset" if in_memory else usercode.describe(settings.dataset)
    # A fixed seed makes random_split and generated data the same in every run, and so on resuming.
    with seeded(derive(0, "data")):
        function = usercode.load(settings.dataset)
        require(function is not InMemory, "this run's data was in memory; pass it to fedsim.run again")
        require(callable(function), f"{name} is not a function; it should return (train, test) data sets")
        with usercode.user_errors(f"cannot read the data of {name}"):
            returned = function()
            with naming(name):
                return _arrays(returned, settings)


def _arrays(returned: Any, settings: DataSettings) -> Arrays:
    if hub.is_dataset(returned):
        return hub.from_splits(returned, settings)
    if isinstance(returned, pd.DataFrame):
        return _from_frames(returned, None, settings)
    if settings.scores_all and not _is_pair(returned):
        return sets.read(returned, None, settings)
    train, test = _pair(returned, settings)
    if (
        isinstance(train, pd.DataFrame)
        and isinstance(test, pd.DataFrame)
        and (settings.label or settings.text_column)
    ):
        return _from_frames(train, test, settings)
    require(test is not None, f"the test set is None; {FORMS}")
    if hub.is_dataset(train) and hub.is_dataset(test):
        return hub.from_splits({"train": train, "test": test}, settings)
    return sets.read(train, test, settings)


def _from_frames(train: pd.DataFrame, test: pd.DataFrame | None, settings: DataSettings) -> Arrays:
    from fedsim.data.readers import table

    return table.from_frames(train, test, settings)


def _is_pair(returned: Any) -> bool:
    """Whether this is a training and a test set, as opposed to one set or its inputs and labels."""
    if isinstance(returned, Mapping):
        return True
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        return False
    kinds = (tuple, Mapping, pd.DataFrame, Dataset, DataLoader)
    return all(isinstance(part, kinds) or hub.is_dataset(part) for part in returned)


def _pair(returned: Any, settings: DataSettings) -> tuple[Any, Any]:
    if isinstance(returned, Mapping):
        return _pair_by_name(returned, settings)
    require(isinstance(returned, tuple | list), f"it returned a {type(returned).__name__}; {FORMS}")
    require(len(returned) == 2, f"it returned {len(returned)} things; {FORMS}")
    return returned[0], returned[1]


def _pair_by_name(returned: Mapping[Any, Any], settings: DataSettings) -> tuple[Any, Any]:
    """A dict of the two sets, or of the arrays that a .npz would hold."""
    keys = {normalise_name(str(key)): key for key in returned}
    train = next((keys[key] for key in _TRAIN_KEYS if key in keys), None)
    test = next((keys[key] for key in _TEST_KEYS if key in keys), None)
    if train and test:
        unused = [str(key) for key in returned if key not in (train, test)]
        if unused:
            note(f"Note: {train} and {test} are used, and not {', '.join(unused)}.")
        return returned[train], returned[test]
    names = npz.match([str(key) for key in returned], "the dict", FORMS, settings)
    train, test = ({field: returned[name] for field, name in each.items()} for each in names)
    return train, test
