"""The model that each client is scored with, where that is not the global one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fedsim.engine.local_work import LocalWork
from fedsim.errors import Stopped
from fedsim.evaluation.finetune import FineTuner
from fedsim.experiment.experiment import Experiment
from fedsim.process.heartbeat import Heartbeat
from fedsim.state.layout import KINDS
from fedsim.state.store import ClientStore
from fedsim.state.wave import Wave, WaveRows, WaveShape
from fedsim.util.seeding import derive, reseeded
from fedsim.util.tensors import Rows, cloned, copy_rows

LARGEST_FILE = 2**30
"""The bytes of all clients' whole models that are still saved."""


class OwnModels:
    """Builds a client's model from its personal layers, the algorithm's `local_model` and --finetune.

    It works on copies, and reads only training data.
    """

    def __init__(
        self,
        experiment: Experiment,
        local: LocalWork,
        store: ClientStore,
        fine_tuner: FineTuner | None,
        heartbeat: Heartbeat,
    ) -> None:
        self._local = local
        self._layout = local.layout
        self._store = store
        self._fine_tuner = fine_tuner
        self._heartbeat = heartbeat
        self._seed = experiment.settings.rounds.seed
        self._has_hook = "local_model" in local.hooks.defined
        self.are_whole = self._has_hook or fine_tuner is not None
        """Whether they differ from the global model in more than personal layers."""
        self.exist = self.are_whole or self._layout.has_personal
        model_bytes = sum(self._layout.size.values()) * self._layout.dtype.itemsize
        self.are_saved = self.are_whole and experiment.plan.clients * model_bytes <= LARGEST_FILE
        self._final: dict[int, dict[str, Any]] = {}

    def each(self, model: Rows, clients: np.ndarray, last: bool) -> Iterator[tuple[int, Rows]]:
        """These hosted clients with their models, one at a time. A stop ends it early."""
        kept = self._store.kept()

        def model_of(client: int) -> Rows:
            self._beat()
            own = {key: rows[client][None] for key, rows in kept.items() if client in rows}
            return self._before_finetuning(model, client, own)

        if last and self._fine_tuner:
            models = self._fine_tuner.tuned(clients, model_of, self._beat)
        else:
            models = ((client, model_of(client)) for client in clients.tolist())
        with suppress(Stopped):
            for client, rows in models:
                if last and self.are_saved:
                    self._final[client] = self._layout.state_dict(cloned(rows))
                yield client, rows

    def final_states(self, model: Rows, clients: np.ndarray) -> dict[int, dict[str, Any]]:
        """Each one's `state_dict` after the last round. Those that were scored then are not built again."""
        for _ in self.each(model, np.setdiff1d(clients, list(self._final)), last=True):
            pass
        return self._final

    def _before_finetuning(self, model: Rows, client: int, kept: Rows) -> Rows:
        rows = cloned(model)
        personal = {key: kept[key] for key in self._store.schema.personal if key in kept}
        copy_rows(personal, into=self._layout.parts(rows))
        return self._from_hook(rows, client, kept) if self._has_hook else rows

    def _from_hook(self, model: Rows, client: int, kept: Rows) -> Rows:
        local = self._local
        wave = Wave(np.array([client]), np.ones(1), self._rows)
        views = wave.views
        copy_rows(model, into=views.tensors)
        state = {key: kept.get(key, first) for key, first in self._store.schema.algorithm.items()}
        copy_rows(state, into=views.parts)
        local.seat(wave)
        local.tables[wave.rows].first_statistics = model["buffers"]
        with reseeded(derive(self._seed, "local model", client)):
            x, statistics = local.hooks.local_model(views.clients)
        return cloned(local.passes.model_at({kind: model[kind] for kind in KINDS}, x, statistics))

    @cached_property
    def _rows(self) -> WaveRows:
        schema = replace(
            self._store.schema, optimizer={}, compressors={}, gradient_compressors={}, received={}
        )
        return WaveRows(self._layout, schema, WaveShape(clients=1, steps=1, width=1, scores=1))

    def _beat(self) -> None:
        if self._heartbeat.stop:
            raise Stopped
        self._heartbeat.beat()
