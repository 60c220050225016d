"""A run's folder: who may write it, and how its files survive a crash."""

import csv
import io
import itertools
import json
import os
import re
import shutil
import tempfile
import time
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from shlex import quote
from typing import IO, Any, Self

import numpy as np
import tomli_w
from filelock import BaseFileLock, FileLock, Timeout

from fedsim.errors import BadInput, require
from fedsim.runs import trace
from fedsim.runs.claim import LOCK, Claim, Ticket
from fedsim.runs.log import Log, Row, csv_text, metrics_text
from fedsim.util.files import replacing

FORMAT = 3
# Long enough to outlast a reader that is only asking whether the run is alive.
_LOCK_WAIT = 0.25
_TEMPORARY = re.compile(r"\.tmp-\d+-")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write. A crash at any moment leaves `path` either as it was or complete."""
    with replacing(path, path.with_name(f".tmp-{os.getpid()}-{path.name}")) as temporary:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())


def escape_formula(text: str) -> str:
    """`text` as a CSV cell that a spreadsheet will not run as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def check_name(name: str) -> None:
    require(
        not Path(name).is_absolute() and ".." not in Path(name).parts,
        f"--name {name} points outside runs/; give a path with --out",
    )


class RunFolder:
    """A handle on a run's folder. Only `create` and `reopen` take its lock, which dies with their process.

    A handle with a claim follows its folder if that is moved, and raises `FolderLost` if it is deleted.
    One without goes by its path.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock: BaseFileLock | None = None
        self._claim: Claim | None = None

    @classmethod
    def create(cls, out: str | None, name: str | None, stem: str) -> Self:
        """Claim `out`, or else runs/`name`, or else a new folder in runs/ that is named after `stem`."""
        if name and not out:
            check_name(name)
        folder = cls(os.path.expanduser(out) if out else Path("runs", name or ""))
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            if not out and not name:
                folder.path = _new_folder(folder.path, stem)
            # Before the lock, to leave nothing in someone else's folder; after it, to settle a race.
            folder._require_empty()
            folder._take_lock()
        except OSError as error:
            raise BadInput(f"cannot write to {folder.path}: {error.strerror}; give another --out") from error
        try:
            folder._require_empty()
        except BadInput:
            folder.release()
            raise
        return folder

    @classmethod
    def reopen(cls, path: str | Path) -> Self:
        """Claim the folder of an earlier run, to go on with it."""
        folder = cls(os.path.expanduser(path))
        require(os.path.exists(folder.path), f"no such folder: {folder.path}")
        folder.require_run()
        folder.read_info()
        try:
            folder._take_lock()
        except OSError as error:
            folder.release()
            raise BadInput(f"cannot write to {folder.path}: {error.strerror}; resume a copy of it") from error
        folder.claim.essential = ["config.toml"]
        return folder

    @classmethod
    def attach(cls, ticket: Ticket) -> Self:
        """A worker's handle on the folder that its parent has claimed."""
        folder = cls(ticket.path)
        folder._claim = Claim(ticket)
        folder._claim.essential = ["config.toml"]
        return folder

    @classmethod
    def rescue(cls, name: str, files: Mapping[str, bytes]) -> Self:
        """Claim a new folder with these files, for a run whose own was deleted.

        It lies among the temporary files, since the folder above the old one may be someone else's too.
        """
        folder = cls.create(tempfile.mkdtemp(prefix=f"rescued-{name[:100]}-"), None, "")
        for file_name, content in files.items():
            with folder.claim.replacing(file_name) as file:
                file.write(content)
        folder.update_info(format=FORMAT, status="interrupted", resumable=True)
        return folder

    @property
    def claim(self) -> Claim:
        assert self._claim, f"{self.path} has not been claimed"
        return self._claim

    def release(self) -> None:
        self._claim = None
        if self._lock:
            self._lock.release()
            self._lock = None

    def is_run(self) -> bool:
        return (self.path / "run.json").is_file() and (self.path / "config.toml").is_file()

    def require_run(self) -> None:
        require(self.is_run(), f"{self.path} is not a run's folder, which has run.json and config.toml")

    def is_held(self) -> bool:
        """Whether a live process has claimed the folder."""
        if not (self.path / LOCK).exists():
            return False
        try:
            with FileLock(self.path / LOCK, timeout=0):
                return False
        except OSError:  # held, or in a folder that we may not write: either way not known to be dead
            return True

    def write_config(self, config: Row) -> None:
        self.update_info()
        self._write("config.toml", tomli_w.dumps(config))
        if self._claim:
            self._claim.essential = ["config.toml"]

    def read_config(self) -> dict[str, Any]:
        with self._reading("config.toml") as content:
            return tomllib.loads(content.decode("utf-8-sig"))

    def update_info(self, **values: Any) -> None:
        """Merge `values` into run.json. An older folder keeps its `format` until that is given."""
        info = self.read_info() if self._exists("run.json") else {}
        self._write("run.json", json.dumps({"format": FORMAT} | info | values, indent=1) + "\n")

    def read_info(self) -> dict[str, Any]:
        with self._reading("run.json") as content:
            info = json.loads(content)
        require(
            isinstance(info, dict) and isinstance(info.setdefault("format", FORMAT), int),
            f"{self.path / 'run.json'} is not fedsim's",
        )
        require(
            info["format"] <= FORMAT,
            f"{self.path} has format {info['format']}, and this fedsim reads up to {FORMAT}; upgrade fedsim",
        )
        return info

    def write_clients(self, counts: np.ndarray, class_names: Sequence[str]) -> None:
        """Write clients.csv from the [clients, classes] sample counts."""
        table = np.column_stack([np.arange(len(counts)), counts.sum(axis=1), counts])
        header = ["client", "samples", *(escape_formula(str(name)) for name in class_names)]
        self._write("clients.csv", csv_text([header, *table.tolist()]))

    def write_client_names(self, names: Sequence[str]) -> None:
        """Not in preprocessing.json, which goes wherever the model does: clients may be patients."""
        if names:
            self._write("client_names.json", json.dumps(names, indent=1) + "\n")

    def read_client_names(self) -> list[str]:
        """Empty if the clients have only numbers."""
        if not self._exists("client_names.json"):
            return []
        with self._reading("client_names.json") as content:
            return json.loads(content)

    def write_preprocessing(self, facts: Row) -> None:
        self._write("preprocessing.json", json.dumps(facts, indent=1) + "\n")

    def write_copy(self, file: Path, name: str) -> None:
        with file.open("rb") as original, self.claim.replacing(name) as copy:
            shutil.copyfileobj(original, copy)

    def read_preprocessing(self) -> dict[str, Any]:
        """Empty for a run of format 1."""
        if not self._exists("preprocessing.json"):
            return {}
        with self._reading("preprocessing.json") as content:
            return json.loads(content)

    def read_clients(self) -> tuple[np.ndarray, list[str]]:
        """What `write_clients` was given."""
        with self._reading("clients.csv") as content:
            header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
            names = [name[1:] if escape_formula(name[1:]) == name else name for name in header[2:]]
            return np.array([row[2:] for row in rows], dtype=int).reshape(len(rows), len(names)), names

    def read_trace(self) -> str:
        with self._reading("rounds.csv") as content:
            return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", errors="replace").read()

    def open_log(self, rows: Sequence[Row], upto_round: int) -> Log:
        """Put metrics.csv and the trace back to a checkpoint's `rows` and round, and open them to append."""
        self._write("metrics.csv", metrics_text(rows))
        kept = trace.lines(self.read_trace())[:upto_round] if self._exists("rounds.csv") else []
        self._write("rounds.csv", trace.HEADER + "".join(line + "\n" for line in kept))
        return Log(self._open("metrics.csv", "a+b"), self._open("rounds.csv", "a+b"), rows)

    def description(self) -> dict[str, bytes]:
        """The files that are written before the first round."""
        files = {}
        for name in ("run.json", "config.toml", "clients.csv"):
            with self._reading(name) as content:
                files[name] = content
        return files

    def _exists(self, name: str) -> bool:
        return self._claim.exists(name) if self._claim else (self.path / name).exists()

    def _open(self, name: str, mode: str) -> IO[bytes]:
        return self._claim.open(name, mode) if self._claim else (self.path / name).open(mode)

    def _write(self, name: str, text: str) -> None:
        if self._claim:
            with self._claim.replacing(name) as file:
                file.write(text.encode())
        else:
            with atomic(self.path / name) as temporary:
                temporary.write_bytes(text.encode())

    @contextmanager
    def _reading(self, name: str) -> Iterator[bytes]:
        """Yield the file's content. A failure to parse it becomes `BadInput` too."""
        try:
            with self._open(name, "rb") as file:
                content = file.read()
            yield content
        except (OSError, ValueError, csv.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise BadInput(f"cannot read {self.path / name}: {cause}") from error

    def _take_lock(self) -> None:
        lock = FileLock(self.path.absolute() / LOCK, thread_local=False)
        try:
            lock.acquire(timeout=_LOCK_WAIT)
        except Timeout:
            raise BadInput(f"another fedsim process is writing {self.path}; wait for it or stop it") from None
        self._lock = lock
        self._claim = Claim.of_locked(self.path)
        for leftover in filter(_TEMPORARY.match, os.listdir(self.path)):
            self._claim.remove(leftover)

    def _require_empty(self) -> None:
        if self.is_run():
            resume = f"go on with it by --resume {quote(str(self.path))}, or " if self._can_go_on() else ""
            raise BadInput(f"{self.path} already holds a run; {resume}give another --out or --name")
        names = {name for name in os.listdir(self.path) if not _TEMPORARY.match(name)}
        # A run that was killed before it wrote its config has left these two at most, and no work.
        require(
            names <= ({LOCK, "run.json"} if LOCK in names and self._never_began() else {LOCK}),
            f"{self.path} is not empty; give another --out or --name",
        )

    def _can_go_on(self) -> bool:
        with suppress(BadInput):
            info = self.read_info()
            unfinished = info.get("status") not in ("done", "diverged")
            return unfinished and info.get("resumable", True) and not self.is_held()
        return False

    def _never_began(self) -> bool:
        with suppress(BadInput):
            info = self.read_info()
            return "algo_flags" in info and not info.get("workers")
        return False


def _new_folder(parent: Path, stem: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", stem).strip("-.")[:100] + time.strftime("-%Y%m%d-%H%M%S")
    path = parent / name
    numbers = itertools.count(2)
    while True:
        try:
            # Of any number of processes that make one folder, exactly one succeeds.
            path.mkdir()
            return path
        except FileExistsError:
            path = parent / f"{name}-{next(numbers)}"
