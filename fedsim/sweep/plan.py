"""Which of a sweep's runs its folder holds already, and whether the others can run."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from fedsim.data.load import prepare
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput, RunFailed, require
from fedsim.results.folder import RunFolder
from fedsim.results.grouping import split
from fedsim.results.run import Run
from fedsim.runtime import children, machine, supervise
from fedsim.runtime.job import Findings, set_up
from fedsim.runtime.launch import scratch_folder
from fedsim.runtime.placement import Share
from fedsim.settings.groups import INCIDENTAL
from fedsim.sweep.grid import Point


@dataclass(frozen=True)
class Entry:
    point: Point
    folder: Path
    status: str
    """As a `Run` has it, or `new`."""
    message: str = ""

    @property
    def due(self) -> bool:
        """A run that diverged would do so again, and one that is running is another process's."""
        return self.status not in ("done", "diverged", "running")


@dataclass(frozen=True)
class _Stored:
    run: Run
    config: dict[str, Any]
    info: dict[str, Any]

    def is_run_of(self, wanted: dict[str, Any], swept: set[str], data: str) -> bool:
        # A stored config also has the defaults that were worked out from the data.
        keys = {*wanted, *self.info.get("explicit", ())} - (INCIDENTAL - swept)
        return self.info.get("data") == data and all(self.config.get(key) == wanted.get(key) for key in keys)


def locate(points: list[Point], out: Path) -> list[Entry]:
    """Earlier runs are known by their settings and samples, never by name, so a sweep may grow or change."""
    require(out.is_dir() or not out.exists(), f"--out takes a folder, and {out} is a file")
    require(not RunFolder(out).is_run(), f"{out} holds a single run; give the sweep another --out")
    taken = sorted(out.iterdir()) if out.exists() else []
    stored = []
    for path in taken:
        with suppress(BadInput):
            run = Run(path)
            stored.append(_Stored(run, run.config, run.info))
    alike = split(stored, lambda each: (each.config.get("algo"), each.config.get("seed")))
    names, entries, fingerprint = {path.name.lower() for path in taken}, [], cache(_fingerprint)
    for point in points:
        wanted = point.settings.flat()
        found = [
            Entry(point, out / each.run.path.name, each.run.status, each.info.get("error") or "")
            for each in alike.get((wanted["algo"], wanted["seed"]), ())
            if each.is_run_of(wanted, set(point.swept), fingerprint(point.settings.data))
        ]
        if found:
            entries.append(min(found, key=lambda entry: entry.due))
            continue
        stem = re.sub(r"[^\w.=+-]+", "-", point.label.replace(" ", "_"))[:200]
        numbered = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        name = next(name for name in numbered if name.lower() not in names)
        names.add(name.lower())
        entries.append(Entry(point, out / name, "new"))
    return entries


def try_all(points: list[Point]) -> list[Findings]:
    """Put the runs through the trial that precedes each. One stands for all of its seeds and rates."""
    children.warm_up()
    kinds = split(points, lambda point: frozenset((point.settings.flat() | {"seed": 0, "lr": 0}).items()))
    stop = threading.Event()
    with ThreadPoolExecutor(machine.cores()) as pool:
        try:
            return list(pool.map(lambda same: _try(same[0], stop), kinds.values()))
        finally:
            stop.set()


def _try(point: Point, stop: threading.Event) -> Findings:
    with scratch_folder() as scratch:
        try:
            return supervise.run_trial(set_up(point.settings, scratch), Share(), scratch, stop)
        except (BadInput, RunFailed) as error:
            raise type(error)(f"{point.label}: {error}") from error


def _fingerprint(settings: DataSettings) -> str:
    with scratch_folder() as scratch:
        return prepare(settings, scratch).fingerprint
