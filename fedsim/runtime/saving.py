"""When a run is saved, and how its state goes between the workers and the first worker's disk."""

import time
from collections.abc import Callable
from contextlib import suppress
from shlex import quote
from typing import Any, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedsim.collectives import Group
from fedsim.errors import FolderLost, RunFailed, require
from fedsim.results.folder import Log, RunFolder
from fedsim.runtime import checkpoint
from fedsim.runtime.job import Job
from fedsim.runtime.pulse import Pulse
from fedsim.runtime.rounds import Rounds
from fedsim.training.layout import Layout, Rows, shapes_of
from fedsim.training.store import Kept

_LEAST_GAP = 30.0
"""Seconds between checkpoints."""
_MOST_COST = 0.01
"""The part of a run's time that checkpoints may take."""


class Saver:
    """Writes a run's logs, checkpoints and models. All workers call it, and the first has the folder."""

    def __init__(self, job: Job, group: Group, rounds: Rounds, pulse: Pulse) -> None:
        self._job = job
        self._group = group
        self._rounds = rounds
        self._pulse = pulse
        self._saved = time.monotonic()
        self._cost = 0.0
        self._folder = RunFolder.attach(job.ticket) if job.ticket and group.rank == 0 else None
        self._description = self._folder.description() if self._folder else {}
        self._log: Log | None = None

    def open_log(self, rows: list[dict[str, Any]], rounds: int) -> Log | None:
        """The first worker's logs, put back to these rows and to so many rounds."""
        self._log = self._folder.open_log(rows, rounds) if self._folder else None
        return self._log

    def is_due(self) -> bool:
        # Only the worker that writes knows what a checkpoint costs.
        if not self._folder:
            return False
        chosen = self._job.experiment.settings.output.checkpoint_every
        gap = max(_LEAST_GAP, self._cost / _MOST_COST) if chosen is None else chosen
        return time.monotonic() - self._saved >= gap or self._folder.claim.is_lost()

    def save(self, progress: dict[str, Any]) -> None:
        """Write a checkpoint of the rounds' state and of `progress`. A deleted folder ends the run."""
        start = time.monotonic()
        state = _on_host(self._rounds.state_dict() | progress)
        state["clients"] = self._gather(self._rounds.store.kept)
        if self._folder:
            try:
                checkpoint.save(self._folder.claim, state, self._pulse.beat)
            except FolderLost as lost:
                self._rescue(state, lost)
        self._saved = time.monotonic()
        self._cost = self._saved - start

    def restore(self, note: Callable[[str], None]) -> dict[str, Any] | None:
        """Load the rounds' state, giving each client to its new worker. Returns all that was saved."""
        group = self._group
        homes = self._rounds.homes
        state = checkpoint.load(self._folder.claim, note) if self._folder else None
        shares = [state and state | {"clients": _of(state["clients"], homes == r)} for r in range(group.size)]
        state = group.scatter(shares if group.rank == 0 else None)
        if state:
            template = self._rounds.store.template
            now = self._rounds.state_dict()
            require(
                all(
                    shapes_of(state[name]) == shapes_of(now[name])
                    for name in ("model", "server", "optimizer")
                )
                and state["clients"].keys() <= template.keys(),
                "the checkpoint does not fit the model and algorithm as their files are now; put them back",
            )
            self._rounds.load_state_dict(state)
            self._rounds.store.restore(state["clients"])
        return state

    def save_models(self, layout: Layout, model: Rows, averaged: Rows | None) -> None:
        files = {"model.pt": layout.state_dict(model)}
        if averaged:
            files["model_swa.pt"] = layout.state_dict(averaged)
        own = self._gather(
            {key: rows for key, rows in self._rounds.store.kept.items() if key.startswith("own/")}
        )
        if own:
            files["model_personal.pt"] = {
                str(client): layout.personal_state({key: rows[client] for key, rows in own.items()})
                for client in sorted(next(iter(own.values())))
            }
        if not self._folder:
            return
        # The checkpoint that follows rescues the run, and resuming that writes the models.
        with suppress(FolderLost):
            for name, state in files.items():
                with self._folder.claim.replacing(name) as file:
                    checkpoint.write(file, state, self._pulse.beat)

    def _rescue(self, state: dict[str, Any], lost: FolderLost) -> NoReturn:
        """The folder may have been deleted by mistake, so the run is saved elsewhere before it ends."""
        files = self._description | (self._log.contents() if self._log else {})
        try:
            folder = RunFolder.rescue(self._job.folder.name, files)
            checkpoint.save(folder.claim, state, self._pulse.beat)
        except OSError as error:
            raise RunFailed(f"{lost}. Nor could it be saved elsewhere: {error.strerror}") from error
        folder.release()
        raise RunFailed(
            f"{lost}.\nIts work is saved in {quote(str(folder.path))}: "
            "delete that, or move it somewhere lasting and --resume it"
        )

    def _gather(self, kept: Kept) -> Kept:
        merged: Kept = {}
        for theirs in self._group.gather(_on_host(kept)):
            for key, rows in theirs.items():
                merged.setdefault(key, {}).update(rows)
        return merged


def _on_host(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, tree)


def _of(kept: Kept, chosen: Any) -> Kept:
    return {
        key: {client: row for client, row in rows.items() if chosen[client]} for key, rows in kept.items()
    }
