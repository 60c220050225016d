"""A user's .npz file, or folder of .npy files."""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fedsim.data.readers import blocks
from fedsim.data.readers.arrays import Arrays, Samples, naming, note
from fedsim.data.readers.tidy import tidy
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput, require
from fedsim.util.names import normalise_name

REQUIRED = ("x_train", "y_train", "x_test", "y_test")
LARGEST_IN_MEMORY = 1 << 25
"""An array of more bytes is unzipped to a temporary file, and mapped."""
_OTHER_SPELLINGS = {
    "x_train": ("train_x", "train_images", "train_data"),
    "y_train": ("train_y", "train_labels"),
    "x_test": ("test_x", "test_images", "test_data"),
    "y_test": ("test_y", "test_labels"),
    "client": ("clients", "client_train", "client_id", "client_ids"),
    "client_test": ("clients_test",),
}
Names = dict[str, str]
"""The name under which each field of a set is stored."""


def read(path: Path, settings: DataSettings) -> Arrays:
    how = f"save it with np.savez(path, {', '.join(f'{key}=...' for key in REQUIRED)})"
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise BadInput(
            f"{path} is not a .npz file, or is cut short; {how}. "
            "A table needs --label, and text the suffix .txt"
        ) from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    with archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        require(
            not members or any(name.endswith(".npy") for name in members.values()),
            f"{path} is a zip file without arrays; if it holds images, unzip it and give the folder",
        )
        names = match(list(members), str(path), how, settings)
        return _arrays(path, names, lambda name: _unzipped(archive, members[name]), settings)


def read_folder(folder: Path, paths: list[Path], settings: DataSettings) -> Arrays:
    """The arrays of a .npz, each in a file of its own. They are mapped where they are."""
    stored = {path.stem: path for path in paths}
    how = f"name the files {', '.join(f'{key}.npy' for key in REQUIRED)}"
    names = match(list(stored), str(folder), how, settings)
    return _arrays(folder, names, lambda name: np.lib.format.open_memmap(stored[name], "r"), settings)


def match(stored: list[str], source: str, how: str, settings: DataSettings) -> tuple[Names, Names]:
    """Find the arrays of the training and of the test set. `how` says what to do if one is missing."""
    names = {}
    for key, spellings in _OTHER_SPELLINGS.items():
        known = [normalise_name(spelling) for spelling in (key, *spellings)]
        found = [key] if key in stored else [name for name in stored if normalise_name(name) in known]
        require(len(found) < 2, f"{source} has both {' and '.join(found)}; name the one to use {key}")
        if found:
            names[key] = found[0]
    if settings.scores_all and "x_train" not in names:
        return _only_set(names, stored, source, settings)
    required = ("x_train", "x_test") if settings.may_lack_targets else REQUIRED
    missing = [key for key in required if key not in names]
    holds = ", ".join(stored[:8]) or "nothing"
    require(not missing, f"{source} lacks {', '.join(missing)} (it holds {holds}); {how}")
    sets: dict[str, Names] = {"train": {}, "test": {}}
    for key, name in names.items():
        field, _, split = key.partition("_")
        sets[split or "train"][field] = name
    unused = []
    for name in (name for name in stored if name not in names.values()):
        parts = re.fullmatch("(?P<field>.+)_(?P<split>train|test)", name) or re.fullmatch(
            "(?P<split>train|test)_(?P<field>.+)", name
        )
        if parts and settings.keeps(parts["field"]) and parts["field"] not in sets[parts["split"]]:
            sets[parts["split"]][parts["field"]] = name
        else:
            unused.append(name)
    if unused:
        note(f"Note: not read from {source}: {', '.join(unused)}.")
    return sets["train"], sets["test"]


def _only_set(names: Names, stored: list[str], source: str, settings: DataSettings) -> tuple[Names, Names]:
    """A test set alone, which also stands for the training set."""
    fields = {name.removesuffix("_test"): name for name in stored}
    fields |= {key.removesuffix("_test"): name for key, name in names.items()}
    wanted = settings.earlier["fields"].keys()
    missing = [
        f"{field}_test" for field in wanted - fields.keys() if field != "y" or not settings.may_lack_targets
    ]
    require(not missing, f"{source} lacks {', '.join(missing)} (it holds {', '.join(stored[:8])})")
    found = {field: name for field, name in fields.items() if field in wanted}
    return found, found


def _arrays(
    source: Path, names: tuple[Names, Names], load: Callable[[str], np.ndarray], settings: DataSettings
) -> Arrays:
    both = []
    with naming(source):
        for fields in names:
            found = {}
            for field, name in fields.items():
                with _loading(name):
                    found[field] = load(name)
            both.append(Samples(found.pop("x"), found.pop("y", None), found.pop("client", None), dict(found)))
        train, test = both
        if (
            settings.targets == "language"
            and train.labels is None
            and train.inputs.ndim == test.inputs.ndim == 1
        ):
            require(train.owners is None, "one stream of tokens has no clients; cut it into samples first")
            return blocks.from_ids(train.inputs, test.inputs, settings.context)
        return tidy(train, test, settings.targets)


def _unzipped(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    size = archive.getinfo(member).file_size
    with archive.open(member) as content:
        if size <= LARGEST_IN_MEMORY:
            return np.lib.format.read_array(content, allow_pickle=False)
        folder = tempfile.gettempdir()
        free = shutil.disk_usage(folder).free
        require(size < free, f"{member} has {size:,} bytes, and {folder} room for {free:,}; set TMPDIR")
        # The map outlives the file's name.
        with tempfile.NamedTemporaryFile() as file:
            shutil.copyfileobj(content, file, 1 << 20)
            file.flush()
            return np.lib.format.open_memmap(file.name, "r")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (BadInput, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib and NumPy each report damage in their own way
        require(
            "allow_pickle" not in str(error) and "Python objects" not in str(error),
            f"{name} holds Python objects, which are not safe to load; "
            "save it with .astype(str) or .astype(float), its samples all of one shape",
        )
        raise BadInput(f"{name} is damaged ({error}); save the file again") from error
