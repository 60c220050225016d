"""Digests of the files that settings name, by which a run is known wherever they lie."""

import hashlib
from functools import cache
from pathlib import Path

from fedsim.errors import BadInput


def of_file(file: Path) -> str:
    try:
        status = file.stat()
        return _digest(file, (status.st_ino, status.st_size, status.st_mtime_ns))
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from error


@cache
def _digest(file: Path, version: tuple[int, ...]) -> str:
    """A sweep asks for each of its runs, and the file may be large."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]
