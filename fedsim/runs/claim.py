"""A hold on one folder, wherever it is moved, and never on another that later takes its name."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

import psutil

from fedsim.errors import FolderLost

LOCK = ".lock"


@dataclass(frozen=True)
class Ticket:
    """What tells a claimed folder from any other: its lock file, which process `pid` keeps open.

    While the file is open, its inode number cannot be given to another, even if it has been deleted.
    """

    path: Path
    """Where the folder was when it was claimed."""
    lock: os.stat_result
    pid: int
    descriptor: int

    def matches(self, lock: str | Path, directory: int | None = None) -> bool:
        try:
            return os.path.samestat(os.stat(lock, dir_fd=directory), self.lock)
        except OSError:
            return False

    def locate(self) -> Path:
        """Where the folder is now."""
        if self.matches(self.path / LOCK):
            return self.path
        with suppress(psutil.Error):
            for file in psutil.Process(self.pid).open_files():
                if file.fd == self.descriptor and self.matches(file.path):
                    return Path(file.path).parent
        raise FolderLost(self.path)


class Claim:
    """Opens files through the folder's descriptor, not its path. `FolderLost` says that it is gone."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.essential: list[str] = []
        """Files without which the folder counts as gone, as after `rm FOLDER/*`, which spares the lock."""
        self._directory = os.open(ticket.locate(), os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._directory)

    @classmethod
    def of_locked(cls, path: Path) -> Self:
        """For the process that has just taken the folder's lock."""
        descriptor = os.open(path / LOCK, os.O_RDONLY)
        claim = cls(Ticket(path.absolute(), os.fstat(descriptor), os.getpid(), descriptor))
        weakref.finalize(claim, os.close, descriptor)
        return claim

    def is_lost(self) -> bool:
        return not (self.ticket.matches(LOCK, self._directory) and all(map(self.exists, self.essential)))

    def locate(self) -> Path:
        with self._while_ours():
            return self.ticket.locate()

    def exists(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._directory)

    def open(self, name: str, mode: str, permissions: int = 0o666) -> IO[Any]:
        with self._while_ours():
            return open(name, mode, opener=partial(os.open, mode=permissions, dir_fd=self._directory))

    def rename(self, name: str, new_name: str) -> None:
        with self._while_ours():
            os.replace(name, new_name, src_dir_fd=self._directory, dst_dir_fd=self._directory)

    def remove(self, name: str) -> None:
        with self._while_ours(), suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._directory)

    @contextmanager
    def replacing(
        self, name: str, permissions: int = 0o666, keep_as: str | None = None
    ) -> Iterator[IO[bytes]]:
        """Yield a file that becomes `name` once it is whole and on the disk. The old one may be kept."""
        temporary = f".tmp-{os.getpid()}-{name}"
        try:
            with self.open(temporary, "wb", permissions) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_as and self.exists(name):
                self.rename(name, keep_as)
            self.rename(temporary, name)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=self._directory)

    @contextmanager
    def _while_ours(self) -> Iterator[None]:
        if self.is_lost():
            raise FolderLost(self.ticket.path)
        try:
            yield
        except OSError as error:
            if self.is_lost():
                raise FolderLost(self.ticket.path) from error
            raise
