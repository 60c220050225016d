"""FEMNIST and Shakespeare with their natural clients, from TensorFlow Federated's archives."""

import os
import shutil
import string
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data.dataset import digest
from fedsim.data.readers import downloads
from fedsim.data.readers.arrays import Arrays, Samples, naming
from fedsim.data.readers.downloads import Archive
from fedsim.data.readers.texts import tidy_texts
from fedsim.data.readers.tidy import tidy
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput
from fedsim.util.extras import require_extra

_HOME = "https://storage.googleapis.com/tff-datasets-public"
ARCHIVES = {
    "femnist": Archive(
        "fed_emnist.tar.bz2",
        [f"{_HOME}/fed_emnist.tar.bz2"],
        "sha256:fe1ed5a502cea3a952eb105920bff8cffb32836b5173cb18a57a32c3606f3ea0",
    ),
    "shakespeare": Archive(
        "shakespeare.tar.bz2",
        [f"{_HOME}/shakespeare.tar.bz2"],
        "sha256:0285be9906cb5f268092eee4edeeacfc2af4574f2941f7cc2f08a321d7f5c707",
    ),
}
SHAKESPEARE_CONTEXT = 80
_CHARACTERS = string.digits + string.ascii_uppercase + string.ascii_lowercase
Reader = Callable[[Any], tuple[np.ndarray, np.ndarray | None]]
"""Gives a client's inputs and labels from its group in the file."""


def femnist(root: Path, scratch: Path) -> Arrays:
    def images(client: Any) -> tuple[np.ndarray, np.ndarray]:
        return np.rint(255 * client["pixels"][:]).astype(np.uint8), client["label"][:]

    with naming("femnist"):
        arrays = tidy(*_sets("femnist", root, scratch, images))
    return replace(arrays, class_names=[_CHARACTERS[int(label)] for label in arrays.class_names])


def shakespeare(settings: DataSettings, scratch: Path) -> Arrays:
    def speeches(client: Any) -> tuple[np.ndarray, None]:
        return np.array([snippet.decode() for snippet in client["snippets"][:]], object), None

    train, test = _sets("shakespeare", settings.root, scratch, speeches)
    return tidy_texts(train, test, replace(settings, context=settings.context or SHAKESPEARE_CONTEXT))


def cache_name(name: str, root: Path) -> str:
    """The set's name in the cache. It changes with the unpacked files, which have no published checksum."""
    stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in _unpacked(name, root)]
    return f"{name}-{digest(stamps)}" if stamps else name


def _sets(name: str, root: Path, scratch: Path, read: Reader) -> tuple[Samples, Samples]:
    require_extra("h5py", f"--dataset {name}")
    with _files(name, root, scratch) as paths:
        return _samples(paths[0], read), _samples(paths[1], read)


def _samples(path: Path, read: Reader) -> Samples:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            clients = {name: read(group) for name, group in file["examples"].items()}
        clients = {name: each for name, each in clients.items() if len(each[0])}
        inputs, labels = zip(*clients.values(), strict=True)
    except (OSError, KeyError, ValueError, AttributeError) as error:
        raise BadInput(f"{path} is damaged, or is not TensorFlow Federated's file ({error})") from error
    owners = np.repeat(list(clients), [len(each) for each in inputs])
    return Samples(np.concatenate(inputs), None if labels[0] is None else np.concatenate(labels), owners)


@contextmanager
def _files(name: str, root: Path, scratch: Path) -> Iterator[list[Path]]:
    """The training and the test file: as the user unpacked them, or else from the archive."""
    paths = _unpacked(name, root)
    if paths:
        yield paths
        return
    archive = downloads.find(ARCHIVES[name], [root, root / name]) or downloads.download(
        name, ARCHIVES[name], root
    )
    with tempfile.TemporaryDirectory(dir=scratch) as stage, tarfile.open(archive, "r|bz2") as members:
        paths = [Path(stage) / file for file in _file_names(name)]
        for member in members:
            path = Path(stage) / Path(member.name).name
            content = members.extractfile(member) if member.isfile() and path in paths else None
            if content:
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
        yield paths


def _unpacked(name: str, root: Path) -> list[Path]:
    for folder in (root, root / name):
        paths = [folder / file for file in _file_names(name)]
        if all(map(os.path.isfile, paths)):
            return paths
    return []


def _file_names(name: str) -> list[str]:
    stem = ARCHIVES[name].name.removesuffix(".tar.bz2")
    return [f"{stem}_train.h5", f"{stem}_test.h5"]
