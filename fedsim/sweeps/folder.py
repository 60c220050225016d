"""A sweep's folder: which runs it holds already, and how several sweeps share the rest."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedsim.data.dataset import Dataset, is_same_data
from fedsim.data.load import prepare
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput, require
from fedsim.experiment.earlier import data_settings
from fedsim.identity.syntax import digest
from fedsim.launch.launch import scratch_folder
from fedsim.runs.folder import RunFolder
from fedsim.runs.run import Run
from fedsim.settings import suited
from fedsim.settings.groups import INCIDENTAL
from fedsim.settings.sources import Values
from fedsim.sweeps.grid import Point

# Where the user leaves these out, a stored config has the values that were worked out from the data.
_FROM_THE_DATA = {"clients", "warmup_epochs", "augment", "eval_every"}
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Entry:
    """A point of the sweep, with the folder that holds its run or is meant to."""

    point: Point
    folder: Path
    status: str
    """As a `Run` has it, or `new`."""
    message: str = ""
    outdated: Path | None = None
    """For a new run: an earlier one that has its settings, but may have had other code, files or samples."""

    @property
    def due(self) -> bool:
        """A run that diverged would do so again."""
        return self.status not in ("done", "diverged")


@dataclass(frozen=True)
class _Stored:
    """What tells an earlier run from others, as it was when its folder was first seen."""

    path: Path
    config: Values
    info: dict[str, Any]

    def has_settings_of(self, point: Point) -> bool:
        differing = point.settings.differences(self.config)
        differing -= INCIDENTAL - point.swept.keys()
        if differing - _FROM_THE_DATA:
            return False
        set_by_either = point.settings.flat().keys() | set(self.info.get("explicit", ()))
        return not differing & set_by_either

    def has_code_of(self, point: Point) -> bool:
        if "code" in self.info:
            return self.info["code"] == point.settings.code.digests
        # Format 1 did not record the user's code, and it drew privacy noise from the public seed.
        return not point.settings.code.digests and not point.settings.stages.dp_clip


class SweepFolder:
    """Runs are known by their settings, samples and code, never by name, so a sweep may grow or change."""

    def __init__(self, path: Path) -> None:
        require(path.is_dir() or not path.exists(), f"--out takes a folder, and {path} is a file")
        require(not RunFolder(path).is_run(), f"{path} holds a single run; give the sweep another --out")
        self.path = path
        self._stored: dict[str, _Stored] = {}
        self._datasets: dict[DataSettings, Dataset] = {}
        self._looking = threading.Lock()

    def plan(self, points: list[Point]) -> list[Entry]:
        """The state of each point, with a name for those that are new. It writes nothing."""
        self._scan()
        taken = {name.lower() for name in self._names()}
        entries = []
        for point in points:
            entry = self._find(point)
            if entry is None:
                name = next(name for name in _names_for(point) if name.lower() not in taken)
                taken.add(name.lower())
                outdated = next((run.path for run in self._with_settings_of(point)), None)
                entry = Entry(point, self.path / name, "new", outdated=outdated)
            entries.append(entry)
        return entries

    @contextmanager
    def claim(self, planned: Entry) -> Iterator[Entry | None]:
        """Keep other sweeps off a point. Yields its state by now, or None while another sweep has it."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / f".claim-{_key(planned.point)}", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            yield None
            return
        try:
            entry = self.look_up(planned.point) or self._reserve(planned)
            try:
                yield entry
            finally:
                self._tidy_up(entry, Path(lock.lock_file))
        finally:
            lock.release()

    def look_up(self, point: Point) -> Entry | None:
        """The point's run as it is now, if there is one."""
        with self._looking:
            self._scan()
            return self._find(point)

    def _names(self) -> list[str]:
        return sorted(os.listdir(self.path)) if self.path.exists() else []

    def _scan(self) -> None:
        """Read the runs that have appeared since the last scan, and forget those that have gone."""
        found = {}
        for name in self._names():
            with suppress(BadInput):
                found[name] = self._stored.get(name) or self._read(self.path / name)
        self._stored = found

    def _read(self, path: Path) -> _Stored:
        run = Run(path)
        return _Stored(path, run.config, run.info)

    def _with_settings_of(self, point: Point) -> Iterator[_Stored]:
        seed = point.settings.rounds.seed
        # The seed alone rules out most runs, and quickly.
        runs = [run for run in self._stored.values() if run.config.get("seed") == seed]
        # Settling reads the data, so it waits for a run that could match.
        if any("dataset" not in point.settings.differences(run.config) for run in runs):
            settled = self._settled(point)
            yield from (run for run in runs if run.has_settings_of(settled))

    def _find(self, point: Point) -> Entry | None:
        found = []
        for seen in self._with_settings_of(point):
            # Since the scan it may have been deleted, or resumed with a change.
            with suppress(BadInput):
                run = self._read(seen.path)
                status = Run(run.path).status
                if run.has_settings_of(self._settled(point)) and run.has_code_of(point):
                    found.append((run, status))
        entries = [
            Entry(point, run.path, status, run.info.get("error") or "")
            for run, status in found
            if is_same_data(self._dataset(point).identity, run.info)
        ]
        return min(entries, key=lambda entry: entry.due, default=None)

    def _settled(self, point: Point) -> Point:
        """With the model and the rates that its data decides, as a run stores them."""
        return replace(point, settings=suited.for_data(point.settings, self._dataset(point)))

    def _dataset(self, point: Point) -> Dataset:
        """What is known of the point's data. Its files are gone."""
        settings = data_settings(point.settings)
        if settings not in self._datasets:
            with scratch_folder() as scratch:
                self._datasets[settings] = prepare(settings, scratch)
        return self._datasets[settings]

    def _reserve(self, planned: Entry) -> Entry:
        """Make the folder of a new run. Another sweep may have used the planned name for another run."""
        names = chain([planned.folder.name], _names_for(planned.point))
        while True:
            path = self.path / next(names)
            with suppress(FileExistsError):
                path.mkdir()
                return Entry(planned.point, path, "new")

    def _tidy_up(self, entry: Entry, claim: Path) -> None:
        with suppress(OSError, BadInput):
            if entry.status == "new" and not any(entry.folder.iterdir()):
                entry.folder.rmdir()
            elif Run(entry.folder).status in ("done", "diverged"):
                # Two sweeps can both lock a file that is being deleted, but both will find nothing to do.
                claim.unlink()


def _names_for(point: Point) -> Iterator[str]:
    """Such as `overlap_tau=8`, then `overlap_tau=8_2`, and so on."""
    stem = re.sub(r"[^\w.=+-]+", "-", point.label.replace(" ", "_"))[:_LONGEST_NAME]
    yield stem
    for number in count(2):
        yield f"{stem}_{number}"


def _key(point: Point) -> str:
    """The same for one run in any sweep, whatever that sweep calls it."""
    settings = {key: value for key, value in point.settings.flat().items() if key not in INCIDENTAL}
    return digest([sorted(settings.items()), point.settings.code.digests])
