"""Finding the runs under some paths, and reading each into memory."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.errors import BadInput, require
from fedsim.runs.folder import RunFolder
from fedsim.runs.metrics import Metrics, NotMetrics, read_metrics
from fedsim.runs.run import Run
from fedsim.runs.scores import Scoring, personal_column

# The Overlap-Local-SGD authors' script puts its settings in the log's name, and writes a log for each rank.
_AUTHORS_NAME = re.compile(
    r"lr(?P<lr>\d+\.\d+)_bs(?P<batch_size>\d+)_cp(?P<tau>\d+)_a(?P<alpha>\d+\.\d+)_b(?P<gmf>\d+\.\d+)"
    r"_e(?P<seed>\d+)_r(?P<rank>\d+)_n(?P<clients>\d+)"
)
_SEED = re.compile(r"[-_/ ,]seed[-_= ]?(\d+)", re.IGNORECASE)


@dataclass(eq=False)
class Record:
    """One run, read into memory."""

    path: Path
    config: dict[str, Any]
    status: str
    metrics: Metrics
    info: dict[str, Any] = field(default_factory=dict)
    folder: RunFolder | None = None
    """None for a bare CSV file."""
    shows_personal: bool = True
    """False where no run has clients' own models, so that personal scores would only repeat the others."""

    @property
    def explicit(self) -> Collection[str]:
        """The settings that the user gave. All that is known of a bare file counts as given."""
        return self.info.get("explicit", self.config)

    @property
    def algo_flags(self) -> Collection[str]:
        """The settings that only its algorithm has."""
        return self.info.get("algo_flags", ())

    @property
    def scoring(self) -> Scoring:
        return Scoring.from_info(self.info)

    @property
    def headline(self) -> str:
        """The column that it is judged by: its goal on test data, or what a bare file has in its place."""
        goal = self.scoring.goal
        if self.folder or f"personal_{goal}" in self.metrics:
            return f"test_{goal}"
        return next(
            (name for name in (f"test_{goal}", f"val_{goal}", f"train_{goal}") if name in self.metrics), goal
        )

    @property
    def is_scored(self) -> bool:
        """Whether its last row has a score, of the global model or of the clients' own, after training."""
        if self.final("round") == 0:
            return False
        return self.has(self.headline) or self.has(f"personal_{self.scoring.goal}")

    def column(self, name: str) -> np.ndarray:
        """A metric at each evaluation; NaN where it was not recorded. `bytes` is up and down together."""
        if name == "bytes":
            return self.column("bytes_up") + self.column("bytes_down")
        if name in self.metrics:
            return self.metrics[name]
        return np.full(len(next(iter(self.metrics.values()))), np.nan)

    def final(self, name: str) -> float:
        """A metric at the last evaluation, or NaN."""
        values = self.column(name)
        return float(values[-1]) if len(values) else np.nan

    def has(self, name: str) -> bool:
        """Whether the last evaluation recorded this metric."""
        return not np.isnan(self.final(name))


def collect(paths: Sequence[str], notes: list[str]) -> list[Record]:
    """Every run at or under `paths`. A bad one is refused if it was named, and otherwise noted."""
    found: dict[Path, Record] = {}
    problems = []
    for given in (Path(path).expanduser() for path in paths):
        require(given.exists(), f"no such file or folder: {given}")
        if given.name in ("metrics.csv", "run.json", "config.toml") and RunFolder(given.parent).is_run():
            given = given.parent
        for path in _walk(given) if given.is_dir() else [given]:
            try:
                found.setdefault(path.resolve(), _read_folder(path) if path.is_dir() else _read_file(path))
            except BadInput as error:
                # A shell's runs/* also names the plots and tables that lie beside the runs.
                if len(paths) > 1 and path.is_file() and path.suffix.lower() not in (".csv", ".tsv"):
                    continue
                if path == given:
                    raise
                some_other_table = isinstance(error, NotMetrics) and path.name != "metrics.csv"
                if not some_other_table:
                    problems.append(str(error))
    require(found, problems[0] if problems else f"no run folder or metrics CSV in {', '.join(paths)}")
    notes += [f"left out: {problem}" for problem in problems]
    records = _one_rank_each(list(found.values()), notes)
    _name_files([record for record in records if not record.folder])
    _set_global_beside_personal(records)
    return records


def _set_global_beside_personal(records: list[Record]) -> None:
    """Where all clients use the global model, its score is theirs too."""
    shared = [record for record in records if record.folder and not _has_own_models(record)]
    others = [record for record in records if record not in shared]
    any_own = any(name.startswith("personal_") for record in others for name in record.metrics)
    for record in shared:
        record.shows_personal = any_own
        if any_own:
            twins = {personal_column(name): values for name, values in record.metrics.items()}
            record.metrics |= {name: values for name, values in twins.items() if name}


def _has_own_models(record: Record) -> bool:
    """A global model's personal columns only repeat its goal."""
    if "personal_loss" in record.metrics:
        return True
    goal = record.scoring.goal
    pairs = (f"test_{goal}", f"personal_{goal}"), (f"val_{goal}", f"personal_val_{goal}")
    return any(record.has(own) and record.final(own) != record.final(shared) for shared, own in pairs)


def _walk(top: Path) -> Iterator[Path]:
    seen = set()
    for name, folders, files in os.walk(top, followlinks=True):
        path = Path(name)
        if path.resolve() in seen:
            folders.clear()
            continue
        seen.add(path.resolve())
        folders[:] = sorted(folder for folder in folders if not folder.startswith(".") and folder != "wandb")
        if RunFolder(path).is_run():
            yield path
            continue
        for file in sorted(files):
            if file.lower().endswith(".csv") and not file.startswith("."):
                yield path / file


def _read_folder(path: Path) -> Record:
    run = Run(path)
    # The status first: a run that ends in between then looks unfinished, not finished early.
    status = str(run.status)
    record = Record(path, run.config, status, run.columns(), run.info, RunFolder(path))
    cut_short = record.final("round") < (record.info.get("rounds") or 0)
    # A goal can be undefined, as the AUC is on a test set of one class, but the loss never is.
    if status == "done" and (cut_short or not (record.is_scored or record.has("test_loss"))):
        record.status = "incomplete"
    return record


def _read_file(path: Path) -> Record:
    metrics = read_metrics(path)
    record = Record(path, {}, "done", metrics, Scoring.from_columns(metrics).as_info())
    for loss in map(record.column, ("loss", "train_loss", "test_loss")):
        if np.isinf(loss).any() or (np.isfinite(loss).any() and np.isnan(loss[-1])):
            record.status = "diverged"
    if record.status == "done" and not record.is_scored:
        record.status = "incomplete"
    named = _AUTHORS_NAME.fullmatch(path.stem)
    if named:
        record.config = {
            key: float(text) if "." in text else int(text) for key, text in named.groupdict().items()
        }
    return record


def _one_rank_each(records: list[Record], notes: list[str]) -> list[Record]:
    """The ranks of one run are not independent runs, so only the lowest stands for it."""
    runs: dict[object, dict[Record, int]] = {}
    for record in records:
        if not record.folder and "rank" in record.config:
            rank = record.config.pop("rank")
            run = (record.path.resolve().parent, str(record.config))
            runs.setdefault(run, {})[record] = rank
    others: set[Record] = set()
    for ranks in runs.values():
        others.update(sorted(ranks, key=ranks.__getitem__)[1:])
    if others:
        notes.append(
            f"where a run has a log for each rank, the lowest stands for it ({len(others)} left out)"
        )
    return [record for record in records if record not in others]


def _name_files(records: list[Record]) -> None:
    """A bare file names no algorithm, so the end of its path stands in; `seed3` there is its seed."""
    places = {}
    for record in records:
        path = record.path.resolve()
        named_by_folder = bool(record.config) or path.stem.lower() == "metrics"
        place = path.parent.as_posix() if named_by_folder else path.with_suffix("").as_posix()
        seeds = list(_SEED.finditer(place))
        if seeds and not record.config:
            record.config["seed"] = int(seeds[-1][1])
            place = place[: seeds[-1].start()] + place[seeds[-1].end() :]
        places[record] = place
    shared = os.path.commonpath([os.path.dirname(place) or "/" for place in places.values()] or ["/"])
    for record, place in places.items():
        record.config["algo"] = place[len(shared) :].lstrip("/")
