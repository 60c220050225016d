"""Keeping a built-in data set as arrays, so that only the first run pays for reading it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from fedsim.data import store
from fedsim.data.dataset import Dataset, digest
from fedsim.data.readers.arrays import Arrays, note

FOLDER = "fedsim-cache"
# Raise this when the stored form, or what a name stands for, changes.
VERSION = 2


def cached(name: str, root: Path, scratch: Path, make: Callable[[], Arrays]) -> Dataset:
    """Read the cache, or fill it from `make`: in the data folder, else the user's cache, else `scratch`."""
    entry = f"{name}-v{VERSION}"
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    # The second place is named after the data folder, so that it never stands in for another one.
    places = [root / FOLDER / entry, home / "fedsim" / FOLDER / f"{entry}-{digest(str(root))}"]
    for place in places:
        dataset = store.read(place)
        if dataset:
            return dataset
    make = cache(make)
    for place in places:
        try:
            with _locked(place, name):
                return store.read(place) or _fill(place, make())
        except OSError as error:
            note(f"Note: cannot cache {name} in {place.parent} ({error.strerror}); trying another folder.")
    return store.write(scratch / entry, make())


def _fill(place: Path, arrays: Arrays) -> Dataset:
    is_new = not (place / store.MANIFEST).exists()
    try:
        return store.write(place, arrays)
    except OSError:
        if is_new:  # give the space back; no run can be using these files
            for file in place.glob("*.npy"):
                with suppress(OSError):
                    file.unlink()
        raise


@contextmanager
def _locked(place: Path, name: str) -> Iterator[None]:
    place.mkdir(parents=True, exist_ok=True)
    lock = FileLock(place / "lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        note(f"Waiting for another run that is preparing {name} in {place} ...")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
