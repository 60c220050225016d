"""Checkpoint files: `torch.save` followed by its SHA-256, with the one before kept as a fallback."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from shlex import quote
from typing import IO, Any, cast

from fedsim.errors import BadInput, require
from fedsim.runs.claim import Claim

LATEST = "checkpoint.pt"
PREVIOUS = "checkpoint.previous.pt"
DAMAGED = "checkpoint.damaged.pt"
_DIGEST = 64
_BLOCK = 2**22
# A private run's checkpoint holds the secret from which its noise and cohorts are drawn.
_OWNER_ONLY = 0o600


class _Hashing:
    """A file for `torch.save` that hashes what passes through, and gives signs of life meanwhile."""

    def __init__(self, file: IO[bytes], beat: Callable[[], None]) -> None:
        self.digest = hashlib.sha256()
        self.flush = file.flush
        self.error: OSError | None = None
        self._file = file
        self._beat = beat

    def write(self, data: bytes) -> int:
        self._beat()
        self.digest.update(data)
        try:
            return self._file.write(data)
        except OSError as error:
            # torch would replace the cause, such as a full disk, with a complaint about its archive.
            self.error = error
            return len(data)


def save(folder: Claim, state: dict[str, Any], beat: Callable[[], None]) -> None:
    """Write the latest checkpoint. The one that it replaces becomes the previous one."""
    with folder.replacing(LATEST, _OWNER_ONLY, keep_as=PREVIOUS) as file:
        digest = write(file, state, beat)
        # Zip readers skip what follows an archive, so `torch.load` still opens the file.
        file.write(digest.encode())


def write(file: IO[bytes], value: Any, beat: Callable[[], None]) -> str:
    """`torch.save`, with signs of life and the true cause of a failure. Returns the SHA-256."""
    import torch  # not above, since the parent checks files with this module and has no torch

    hashing = _Hashing(file, beat)
    torch.save(value, cast(IO[bytes], hashing))
    if hashing.error:
        raise hashing.error
    return hashing.digest.hexdigest()


def load(folder: Claim, note: Callable[[str], None]) -> dict[str, Any] | None:
    """The newest checkpoint that is whole; None if the run never wrote one."""
    import torch

    path = newest(folder.locate())
    if path is None:
        return None
    try:
        with folder.open(path.name, "rb") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise BadInput(f"{path} is not a fedsim checkpoint: it holds more than plain data") from error
    require(isinstance(state, dict) and "history" in state, f"{path} is not a fedsim checkpoint")
    if path.name == PREVIOUS and folder.exists(LATEST):
        note(f"{LATEST} is damaged; going on from the checkpoint before it")
        # The next save would otherwise keep the damaged file in place of the good one.
        folder.rename(LATEST, DAMAGED)
    return state


def newest(folder: Path) -> Path | None:
    """The file that `load` would read. Refuses a run that has results and nothing to go on from."""
    found = [path for path in (folder / LATEST, folder / PREVIOUS) if path.exists()]
    for path in found:
        if _is_whole(path):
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
    digest = hashlib.sha256()
    length = path.stat().st_size - _DIGEST
    with path.open("rb") as file:
        for start in range(0, length, _BLOCK):
            digest.update(file.read(min(_BLOCK, length - start)))
        return file.read() == digest.hexdigest().encode()
