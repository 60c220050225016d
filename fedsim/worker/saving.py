"""When a run is saved, and how its state goes between the workers and the first worker's disk."""

import time
from collections.abc import Callable
from contextlib import suppress
from shlex import quote
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from fedsim.errors import FolderLost, RunFailed
from fedsim.exchange.collectives import Group
from fedsim.models.lora import adapter_files
from fedsim.process.heartbeat import Heartbeat
from fedsim.process.spec import WorkerSpec
from fedsim.runs import checkpoint
from fedsim.runs.folder import RunFolder
from fedsim.runs.log import Log
from fedsim.state.layout import KINDS, Layout
from fedsim.state.store import Kept
from fedsim.util.tensors import Rows, tree_map_only

_LEAST_GAP = 30.0
"""Seconds between checkpoints."""
_MOST_COST = 0.01
"""The part of a run's time that checkpoints may take."""


class Saver:
    """Writes a run's logs, checkpoints and models. All workers call it, and the first has the folder."""

    def __init__(self, spec: WorkerSpec, group: Group, heartbeat: Heartbeat) -> None:
        self._spec = spec
        self._group = group
        self._heartbeat = heartbeat
        self._saved = time.monotonic()
        self._cost = 0.0
        self._folder = RunFolder.attach(spec.ticket) if spec.ticket and group.rank == 0 else None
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
        chosen = self._spec.experiment.settings.output.checkpoint_every
        gap = max(_LEAST_GAP, self._cost / _MOST_COST) if chosen is None else chosen
        return time.monotonic() - self._saved >= gap or self._folder.claim.is_lost()

    def save(self, shared: dict[str, Any], kept: Kept) -> None:
        """Write a checkpoint of what all workers hold and of their clients. A deleted folder ends the run."""
        start = time.monotonic()
        state = _on_host(shared) if self._folder else {}
        state["clients"] = self._gather(kept)
        if self._folder:
            try:
                checkpoint.save(self._folder.claim, state, self._heartbeat.beat)
            except FolderLost as lost:
                self._rescue(state, lost)
        self._saved = time.monotonic()
        self._cost = self._saved - start

    def read(self, worker_of: np.ndarray, note: Callable[[str], None]) -> dict[str, Any]:
        """The latest checkpoint, with only this worker's clients. It is empty if the run never wrote one."""
        group = self._group
        shares = None
        if self._folder:
            state = checkpoint.load(self._folder.claim, note)
            shares = [_share(state, worker_of == rank) if state else {} for rank in range(group.size)]
        return group.scatter(shares)

    def save_models(
        self, layout: Layout, model: Rows, averaged: Rows | None, kept: Kept, whole: dict[int, Any] | None
    ) -> None:
        """`whole` has the `state_dict` of each hosted client, where more than personal layers are its own."""
        files = {"model.pt": layout.state_dict(model)}
        if averaged:
            files["model_swa.pt"] = layout.state_dict(averaged)
        personal = layout.parts(model).keys() - KINDS
        own = self._gather({key: rows for key, rows in kept.items() if key in personal})
        if whole is not None:
            states = self._gather({"whole": whole}).get("whole", {})
            files["model_personal.pt"] = {str(client): states[client] for client in sorted(states)}
        elif own:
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
                    checkpoint.write(file, state, self._heartbeat.beat)
            for name, content in adapter_files(layout.module, files["model.pt"]).items():
                with self._folder.claim.replacing(name) as file:
                    file.write(content)

    def _rescue(self, state: dict[str, Any], lost: FolderLost) -> NoReturn:
        """The folder may have been deleted by mistake, so the run is saved elsewhere before it ends."""
        files = self._description | (self._log.contents() if self._log else {})
        try:
            folder = RunFolder.rescue(self._spec.folder.name, files)
            checkpoint.save(folder.claim, state, self._heartbeat.beat)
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
    return tree_map_only(Tensor, _own_copy, tree)


def _own_copy(tensor: Tensor) -> Tensor:
    # Pickling a view, such as a resident client's row, would take its whole wave along.
    is_view = tensor.nbytes < tensor.untyped_storage().nbytes()
    return tensor.to("cpu", copy=is_view)


def _share(state: dict[str, Any], is_hosted: np.ndarray) -> dict[str, Any]:
    """A checkpoint with only these clients."""
    clients = {
        key: {client: row for client, row in rows.items() if is_hosted[client]}
        for key, rows in state["clients"].items()
    }
    return state | {"clients": clients}
