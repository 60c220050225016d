"""A user's .npz file."""

import zipfile
from pathlib import Path

import numpy as np

from fedsim.data.arrays import Arrays, Samples, tidy
from fedsim.errors import BadInput, require
from fedsim.names import fold

REQUIRED = ("x_train", "y_train", "x_test", "y_test")
_OTHER_SPELLINGS = {
    "x_train": ("train_x", "train_images"),
    "y_train": ("train_y", "train_labels"),
    "x_test": ("test_x", "test_images"),
    "y_test": ("test_y", "test_labels"),
    "client": ("clients", "client_train", "client_id", "client_ids"),
    "client_test": ("clients_test",),
}


def read(path: Path) -> Arrays:
    how = f"save it with np.savez(path, {', '.join(f'{key}=...' for key in REQUIRED)})"
    try:
        archive = np.lib.npyio.NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]
    except zipfile.BadZipFile:
        raise BadInput(f"{path} is not a .npz file, or is cut short; {how}") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    with archive:
        stored = {fold(name): name for name in archive.files}
        found = {}
        for key, spellings in _OTHER_SPELLINGS.items():
            if names := [stored[name] for name in map(fold, (key, *spellings)) if name in stored]:
                found[key] = _array(path, archive, names[0])
        missing = [key for key in REQUIRED if key not in found]
        holds = ", ".join(archive.files[:8]) or "nothing"
        require(not missing, f"{path} lacks {', '.join(missing)} (it holds {holds}); {how}")
    try:
        return tidy(
            Samples(found["x_train"], found["y_train"], found.get("client")),
            Samples(found["x_test"], found["y_test"], found.get("client_test")),
        )
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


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
