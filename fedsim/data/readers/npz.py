"""A user's .npz file."""

import zipfile
from pathlib import Path

import numpy as np

from fedsim.data.readers.arrays import Arrays, Samples, note
from fedsim.data.readers.tidy import tidy
from fedsim.errors import BadInput, require
from fedsim.util.names import normalise_name

REQUIRED = ("x_train", "y_train", "x_test", "y_test")
_OTHER_SPELLINGS = {
    "x_train": ("train_x", "train_images", "train_data"),
    "y_train": ("train_y", "train_labels"),
    "x_test": ("test_x", "test_images", "test_data"),
    "y_test": ("test_y", "test_labels"),
    "client": ("clients", "client_train", "client_id", "client_ids"),
    "client_test": ("clients_test",),
}


def read(path: Path, task: str | None) -> Arrays:
    how = f"save it with np.savez(path, {', '.join(f'{key}=...' for key in REQUIRED)})"
    try:
        archive = np.lib.npyio.NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]
    except zipfile.BadZipFile:
        raise BadInput(f"{path} is not a .npz file, or is cut short; {how}") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    with archive:
        members = archive.zip.namelist() if archive.zip else []
        require(
            not members or any(name.endswith(".npy") for name in members),
            f"{path} is a zip file without arrays; if it holds images, unzip it and give the folder",
        )
        names = match(archive.files, str(path), how)
        found = {key: _array(path, archive, name) for key, name in names.items()}
    try:
        return tidy(
            Samples(found["x_train"], found["y_train"], found.get("client")),
            Samples(found["x_test"], found["y_test"], found.get("client_test")),
            task,
        )
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def match(stored: list[str], source: str, how: str) -> dict[str, str]:
    """The name under which each array is stored. `how` says what to do if one is missing."""
    names = {}
    for key, spellings in _OTHER_SPELLINGS.items():
        known = [normalise_name(spelling) for spelling in (key, *spellings)]
        found = [key] if key in stored else [name for name in stored if normalise_name(name) in known]
        require(len(found) < 2, f"{source} has both {' and '.join(found)}; name the one to use {key}")
        if found:
            names[key] = found[0]
    missing = [key for key in REQUIRED if key not in names]
    holds = ", ".join(stored[:8]) or "nothing"
    require(not missing, f"{source} lacks {', '.join(missing)} (it holds {holds}); {how}")
    unused = [name for name in stored if name not in names.values()]
    if unused:
        note(f"Note: not read from {source}: {', '.join(unused)}.")
    return names


def _array(path: Path, archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each report damage in their own way
        require(
            "allow_pickle" not in str(error),
            f"{path}: {name} holds Python objects, which are not safe to load; "
            "save it with .astype(str) or .astype(float), its samples all of one shape",
        )
        raise BadInput(f"{path}: {name} is damaged ({error}); save the file again") from error
