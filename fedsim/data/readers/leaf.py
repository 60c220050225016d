"""The JSON files of the LEAF benchmark, which hold each client's samples under its name."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data.pieces import Lazy, Rows
from fedsim.data.readers import files
from fedsim.data.readers.arrays import Arrays, Samples, naming, note
from fedsim.data.readers.texts import tidy_texts
from fedsim.data.readers.tidy import split_off_test, tidy
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput, require

MOST_CHARACTERS = 1_000_000_000
_FORM = 'LEAF\'s JSON is {"users": [...], "user_data": {USER: {"x": [...], "y": [...]}}}'
_FEMNIST_SIDE = 28


def read(path: Path, settings: DataSettings) -> Arrays:
    """One file. Its test set is --test-file, or its namesake with "test" in place of "train"."""
    namesake = path.with_name(path.name.replace("train", "test"))
    tests = [Path(settings.test_file)] if settings.test_file else []
    if not tests and namesake != path and namesake.is_file():
        note(f"Note: {namesake} is the test set.")
        tests = [namesake]
    return read_files(path, [path], tests, settings)


def read_files(source: Path, trains: list[Path], tests: list[Path], settings: DataSettings) -> Arrays:
    both = [_samples(paths) for paths in (trains, tests) if paths]
    with naming(source):
        train, test = both if tests else split_off_test(both[0], settings)
        if train.inputs.dtype == object:
            return tidy_texts(train, test, settings)
        return tidy(train, test, settings.targets)


def _samples(paths: list[Path]) -> Samples:
    parts = [part for path in paths for part in _clients(path)]
    require(parts, f"{paths[0]} holds no samples")
    first, first_inputs, first_labels = parts[0]
    for user, inputs, labels in parts:
        require(
            _form(inputs) == _form(first_inputs) and _form(labels) == _form(first_labels),
            f"{paths[0]}: the samples of {user} are not of the same kind and shape as those of {first}",
        )
    users, inputs, labels = zip(*parts, strict=True)
    joined = np.concatenate(inputs)
    return Samples(_as_images(joined), np.concatenate(labels), np.repeat(users, list(map(len, inputs))))


def _clients(path: Path) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Each client's name, inputs and labels."""
    try:
        content = json.loads(
            files.read_text(path, MOST_CHARACTERS, "share its clients out over several files")
        )
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not one JSON object ({error}); {_FORM}") from None
    users = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(users, dict):
        raise BadInput(f"{path} has no user_data; {_FORM}")
    listed = content.get("users")
    missing = [user for user in listed if str(user) not in users] if isinstance(listed, list) else []
    require(not missing, f"{path} lists the user {missing[:1]}, who is not in user_data")
    clients = []
    for user, samples in sorted(users.items()):
        with naming(f"{path}, user {user}"):
            x, y = (samples.get(key) if isinstance(samples, dict) else None for key in "xy")
            if not isinstance(x, list) or not isinstance(y, list):
                raise BadInput(f"x or y is missing; {_FORM}")
            require(len(x) == len(y), f"x has {len(x):,} samples but y has {len(y):,}")
            if x:
                clients.append((user, _inputs(x), _array("y", y)))
    return clients


def _inputs(x: list[Any]) -> np.ndarray:
    # A sample of Sent140 is a tweet's id, date, query, author and text.
    if all(isinstance(each, list) and len(each) == 5 and isinstance(each[4], str) for each in x):
        x = [each[4] for each in x]
    if all(isinstance(each, str) for each in x):
        return np.array(x, object)
    array = _array("x", x)
    require(array.dtype.kind != "U", "a sample must be numbers or one text; load other kinds in a function")
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if array.dtype.kind == "f" else array


def _array(key: str, values: list[Any]) -> np.ndarray:
    try:
        array = np.array(values)
    except ValueError:
        raise BadInput(f"the samples of {key} differ in length; pad them to one") from None
    require(array.dtype != object, f"{key} has a value that is missing, or is neither a number nor text")
    return array


def _form(array: np.ndarray) -> tuple[bool, tuple[int, ...]]:
    return array.dtype.kind in "biuf", array.shape[1:]


def _as_images(inputs: np.ndarray) -> Rows:
    """FEMNIST's images are flat, and divided by 255."""
    if inputs.shape[1:] != (_FEMNIST_SIDE**2,) or inputs.dtype.kind != "f":
        return inputs
    if not (inputs.min() >= 0 and inputs.max() <= 1):
        return inputs
    return Lazy(
        inputs, lambda piece: np.rint(255 * piece).astype(np.uint8).reshape(-1, _FEMNIST_SIDE, _FEMNIST_SIDE)
    )
