"""Checkpoint files: `torch.save` followed by its SHA-256, with the one before kept as a fallback."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from shlex import quote
from typing import IO, Any, cast

from fedsim.errors import BadInput, require
from fedsim.results.folder import atomic

LATEST, PREVIOUS = "checkpoint.pt", "checkpoint.previous.pt"
_DIGEST = 64


class _Hashing:
    def __init__(self, file: IO[bytes], beat: Callable[[], None]) -> None:
        self.digest, self.flush = hashlib.sha256(), file.flush
        self.error: OSError | None = None
        self._file, self._beat = file, beat

    def write(self, data: bytes) -> int:
        self._beat()
        self.digest.update(data)
        try:
            return self._file.write(data)
        except OSError as error:
            # torch would replace the cause, such as a full disk, with a complaint about its archive.
            self.error = error
            return len(data)


def save(path: Path, value: Any, beat: Callable[[], None], keep_as: Path | None = None) -> None:
    """Write `value`. With `keep_as` it gets a checksum, and the file that it replaces moves there."""
    import torch  # not above, since the parent checks files with this module and has no torch

    with atomic(path) as temporary:
        with temporary.open("wb") as file:
            hashing = _Hashing(file, beat)
            torch.save(value, cast(IO[bytes], hashing))
            if hashing.error:
                raise hashing.error
            if keep_as:
                # Zip readers skip what follows an archive, so `torch.load` still opens the file.
                file.write(hashing.digest.hexdigest().encode())
        if keep_as and path.exists():
            path.replace(keep_as)


def load(folder: Path, note: Callable[[str], None]) -> dict[str, Any] | None:
    """The newest checkpoint that is whole; None if the run never wrote one."""
    import torch

    if (path := newest(folder)) is None:
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise BadInput(f"{path} is not a fedsim checkpoint: it holds more than plain data") from error
    require(isinstance(state, dict) and "history" in state, f"{path} is not a fedsim checkpoint")
    if path.name == PREVIOUS and (folder / LATEST).exists():
        note(f"{LATEST} is damaged; going on from the checkpoint before it")
        # The next save would otherwise keep the damaged file in place of the good one.
        (folder / LATEST).replace(folder / "checkpoint.damaged.pt")
    return state


def newest(folder: Path) -> Path | None:
    """The file that `load` would read. Refuses a run that has results and nothing to go on from."""
    found = [path for path in (folder / LATEST, folder / PREVIOUS) if path.exists()]
    for path in filter(_is_whole, found):
        return path
    way_out = f"start a new run with --config {quote(str(folder))}"
    require(not found, f"every checkpoint in {folder} is damaged; {way_out}")
    # A run writes a checkpoint before its first round, so these rows would be lost by starting over.
    metrics = folder / "metrics.csv"
    require(
        not metrics.exists() or metrics.read_bytes().count(b"\n") < 2,
        f"{folder} has results but no {LATEST}; put it back, or {way_out}",
    )
    return None


def _is_whole(path: Path) -> bool:
    digest, left = hashlib.sha256(), path.stat().st_size - _DIGEST
    with path.open("rb") as file:
        while left > 0 and (block := file.read(min(left, 2**22))):
            digest.update(block)
            left -= len(block)
        return file.read() == digest.hexdigest().encode()
