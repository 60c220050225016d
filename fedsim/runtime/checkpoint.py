"""Checkpoint files: `torch.save` followed by its SHA-256, with the one before kept as a fallback."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

import torch

from fedsim.errors import BadInput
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
    found = [path for path in (folder / LATEST, folder / PREVIOUS) if path.exists()]
    for path in found:
        if _is_whole(path):
            try:
                state = torch.load(path, map_location="cpu", weights_only=True)
            except Exception as error:
                raise BadInput(f"{path} is not a fedsim checkpoint: it holds more than plain data") from error
            if path != found[0]:
                note(f"{found[0].name} is damaged; going on from the checkpoint before it")
                # The next save would otherwise keep the damaged file in place of the good one.
                found[0].replace(folder / "checkpoint.damaged.pt")
            return state
    if found:
        raise BadInput(f"every checkpoint in {folder} is damaged; start again with --config {folder}")
    return None


def _is_whole(path: Path) -> bool:
    digest, left = hashlib.sha256(), path.stat().st_size - _DIGEST
    with path.open("rb") as file:
        while left > 0 and (block := file.read(min(left, 2**22))):
            digest.update(block)
            left -= len(block)
        return file.read() == digest.hexdigest().encode()
