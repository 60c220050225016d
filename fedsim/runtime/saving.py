"""When a run is saved, and how its state goes between the workers and the first worker's disk."""

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedsim.collectives import Group
from fedsim.errors import require
from fedsim.results.folder import Log, RunFolder
from fedsim.runtime import checkpoint
from fedsim.runtime.job import Job
from fedsim.runtime.pulse import Pulse
from fedsim.runtime.rounds import Rounds
from fedsim.training.layout import Layout, Rows, shapes_of
from fedsim.training.store import Kept

_LEAST_GAP, _MOST_COST = 30.0, 0.01


class Saver:
    def __init__(self, job: Job, group: Group, rounds: Rounds, pulse: Pulse) -> None:
        self._job, self._group, self._rounds, self._pulse = job, group, rounds, pulse
        self._saved, self._cost = time.monotonic(), 0.0

    def open_log(self, rows: list[dict[str, Any]], rounds: int) -> Log | None:
        """The first worker's logs, put back to these rows and to so many rounds."""
        return RunFolder(self._job.folder).open_log(rows, rounds) if self._group.rank == 0 else None

    def is_due(self) -> bool:
        chosen = self._job.experiment.settings.output.checkpoint_every
        gap = max(_LEAST_GAP, self._cost / _MOST_COST) if chosen is None else chosen
        # Only the worker that writes knows what a checkpoint costs.
        return self._group.rank == 0 and time.monotonic() - self._saved >= gap

    def save(self, progress: dict[str, Any]) -> None:
        """Write a checkpoint of the rounds' state and of `progress`."""
        start, folder = time.monotonic(), self._job.folder
        state = _on_host(self._rounds.state_dict() | progress) | {
            "clients": self._gather(self._rounds.store.kept)
        }
        if self._group.rank == 0:
            checkpoint.save(folder / checkpoint.LATEST, state, self._pulse.beat, folder / checkpoint.PREVIOUS)
        self._saved = time.monotonic()
        self._cost = self._saved - start

    def restore(self, note: Callable[[str], None]) -> dict[str, Any] | None:
        """Load the rounds' state, giving each client to its new worker. Returns all that was saved."""
        group, homes = self._group, self._rounds.homes
        state = checkpoint.load(self._job.folder, note) if group.rank == 0 else None
        shares = [state and state | {"clients": _of(state["clients"], homes == r)} for r in range(group.size)]
        state = group.scatter(shares if group.rank == 0 else None)
        if state:
            template, now = self._rounds.store.template, self._rounds.state_dict()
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
        for name, state in files.items() if self._group.rank == 0 else ():
            checkpoint.save(self._job.folder / name, state, self._pulse.beat)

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
