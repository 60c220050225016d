"""The public data sets, from the files of a torchvision root or from their publishers."""

import errno
import hashlib
import http.client
import os
import shutil
import socket
import tempfile
import threading
import urllib.error
import urllib.request
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data import store
from fedsim.data.dataset import digest
from fedsim.data.readers.arrays import Arrays, Samples, note
from fedsim.data.readers.tidy import tidy
from fedsim.errors import BadInput
from fedsim.util.files import replacing
from fedsim.util.names import normalise_name

ANSWER_SECONDS = 5.0
STALL_SECONDS = 30.0
# Each set's class in torchvision, and the folder of its files under a root.
SOURCES = {
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
    "mnist": ("MNIST", "MNIST/raw"),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw"),
    "emnist": ("EMNIST", "EMNIST/raw"),
}
_EMNIST_SPLIT = "balanced"


@dataclass(frozen=True)
class Archive:
    """A file that a publisher offers."""

    name: str
    urls: list[str]
    checksum: str
    """As in md5:HEX or sha256:HEX."""

    def is_at(self, path: Path) -> bool:
        kind, _, expected = self.checksum.partition(":")
        with path.open("rb") as file:
            return (
                hashlib.file_digest(file, lambda: hashlib.new(kind, usedforsecurity=False)).hexdigest()
                == expected
            )


def find_root(name: str, given: Path) -> Path:
    """The torchvision root, also when `given` is the data set's own folder inside it."""
    own = Path(SOURCES[name][1]).parts
    for depth in range(1, len(own) + 1):
        if given.parts[-depth:] == own[:depth] and not given.joinpath(*own).exists():
            return given.parents[depth - 1]
    return given


def cache_name(name: str, given: Path) -> str:
    """The set's name in the cache. It changes with the MNIST-style files, which anything may replace."""
    if name.startswith("cifar"):  # torchvision holds each of its files against the published checksum
        return name
    pattern = f"emnist-{_EMNIST_SPLIT}-*-ubyte*" if name == "emnist" else "t*-ubyte*"
    checksums = []
    for folder in sorted({given, find_root(name, given) / SOURCES[name][1]}):
        for file in sorted(folder.glob(pattern)):
            with suppress(OSError):
                checksums.append(store.checksum(file))
    return f"{name}-{digest(checksums)}" if checksums else name


def read(name: str, given: Path, scratch: Path) -> Arrays:
    """Read the set, downloading what is not there. Files that are there are never unpacked over."""
    from torchvision import datasets

    source = getattr(datasets, SOURCES[name][0])
    root = find_root(name, given)
    inside = Path() if name.startswith("cifar") else Path(SOURCES[name][1])
    archives = _archives(source)

    def unpacked(paths: list[Path]) -> Arrays:
        with tempfile.TemporaryDirectory(dir=scratch) as stage:
            _unpack(paths, Path(stage) / inside)
            return _arrays(name, source, Path(stage))

    found = [find(archive, [root / inside, given]) for archive in archives]
    # Archives come first because they have checksums, which the unpacked MNIST files lack.
    if not all(found):
        with suppress(Exception):  # torchvision has no one error for missing, cut or damaged files
            return _arrays(name, source, root)
        # MNIST's files are named as Fashion-MNIST's are, so without a checksum only their folder tells.
        for folder in (
            (root / inside, given) if normalise_name(given.name) == normalise_name(name) else (root / inside,)
        ):
            paths = _repacked(archives, folder)
            if paths:
                with suppress(Exception):
                    return unpacked(paths)
    paths = [path or download(name, each, root / inside) for each, path in zip(archives, found, strict=True)]
    try:
        return unpacked(paths)
    except OSError as error:
        raise BadInput(
            f"cannot unpack {name} in {scratch}: {error.strerror}. Free some space, or set TMPDIR."
        ) from error


def _archives(source: Any) -> list[Archive]:
    if hasattr(source, "url"):
        md5 = getattr(source, "tgz_md5", None) or source.md5
        return [Archive(source.url.rpartition("/")[2], [source.url], f"md5:{md5}")]
    return [
        Archive(file, [url + file for url in source.mirrors], f"md5:{md5}") for file, md5 in source.resources
    ]


def find(archive: Archive, folders: list[Path]) -> Path | None:
    for folder in folders:
        with suppress(OSError):
            if archive.is_at(folder / archive.name):
                return folder / archive.name
    return None


def _repacked(archives: list[Archive], folder: Path) -> list[Path]:
    """The MNIST family's files, unzipped or zipped anew as in Debian's package. Empty if one is missing."""
    paths = []
    for archive in archives:
        choices = [folder / archive.name, folder / archive.name.removesuffix(".gz")]
        paths += [path for path in choices if "-ubyte" in path.name and os.path.isfile(path)][:1]
    return paths if len(paths) == len(archives) else []


def download(name: str, archive: Archive, folder: Path) -> Path:
    from torchvision.datasets.utils import download_url

    missing = f"{name} is missing or damaged in {folder}"
    way_out = "Point --data-dir at a folder that has it, or use --dataset synthetic, which needs no download."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(f"{missing}, where it cannot be saved ({error.strerror}).\n{way_out}") from error
    # torchvision sets no timeout, so a connection that stalls would hang the run.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(STALL_SECONDS)
    failures = []
    try:
        for url in archive.urls:
            try:
                with replacing(folder / archive.name) as partial:
                    _reach(url)
                    note(f"Downloading {url} to {folder}")
                    if partial.is_file():  # torchvision would take what a killed run left for the whole
                        partial.unlink()
                    download_url(url, folder, partial.name)
                    if not archive.is_at(partial):
                        raise RuntimeError("wrong checksum")
                return folder / archive.name
            except (OSError, RuntimeError, http.client.HTTPException) as error:
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                    raise BadInput(
                        f"the disk is full: {name} does not fit in {folder}.\n"
                        "Free some space, choose another --data-dir, or use --dataset synthetic."
                    ) from error
                reason = "it arrived incomplete or damaged" if isinstance(error, RuntimeError) else error
                failures.append(f"{url} ({getattr(reason, 'reason', None) or str(reason) or 'no answer'})")
    finally:
        socket.setdefaulttimeout(timeout)
    raise BadInput(f"{missing}, and cannot be downloaded from {failures[0]}.\n{way_out}")


def _reach(url: str) -> None:
    """Fail soon behind a firewall. A socket's timeout misses the name look-up, and applies per address."""
    answer: Future[None] = Future()

    def ask() -> None:
        try:
            # A refusal is an answer too: some servers refuse HEAD and still serve the file.
            with suppress(urllib.error.HTTPError):
                urllib.request.urlopen(urllib.request.Request(url, method="HEAD")).close()
        except Exception as error:
            answer.set_exception(error)
        else:
            answer.set_result(None)

    threading.Thread(target=ask, daemon=True).start()
    answer.result(ANSWER_SECONDS)


def _unpack(archives: list[Path], folder: Path) -> None:
    from torchvision.datasets.utils import extract_archive

    folder.mkdir(parents=True, exist_ok=True)
    for archive in archives:
        if archive.suffix:
            extract_archive(archive, folder)
        else:
            shutil.copy(archive, folder)
    for inner in folder.glob(f"gzip/emnist-{_EMNIST_SPLIT}-*.gz"):
        extract_archive(inner, folder)


def _arrays(name: str, source: Any, root: Path) -> Arrays:
    options = {"split": _EMNIST_SPLIT} if name == "emnist" else {}
    splits = []
    for train in (True, False):
        data = source(str(root), train=train, **options)
        images = np.asarray(data.data)
        # EMNIST's files hold each image transposed.
        splits.append(
            Samples(images.swapaxes(1, 2) if name == "emnist" else images, np.asarray(data.targets))
        )
    arrays = tidy(splits[0], splits[1])
    names = [data.classes[int(label)].partition(" - ")[0] for label in arrays.class_names]
    return Arrays(arrays.train, arrays.test, names)
