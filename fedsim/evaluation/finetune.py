"""--finetune: after the run, each client trains a copy of its model, which never flows back."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fedsim.algorithm import Algorithm
from fedsim.engine.engines import Engine
from fedsim.engine.facts import ModelFacts
from fedsim.engine.feed import Feed
from fedsim.engine.graphs import Eager
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.trainer import Trainer
from fedsim.experiment.batches import Batches
from fedsim.experiment.experiment import Experiment
from fedsim.experiment.plan import Plan
from fedsim.state.hooks import Hooks
from fedsim.state.layout import KINDS
from fedsim.state.schema import ClientSchema
from fedsim.state.wave import Wave, WaveRows, WaveShape
from fedsim.util.seeding import derive, seed_everything
from fedsim.util.tensors import Rows, copy_rows

_USUAL_RATE = 0.1
"""Of --lr."""


class FineTuner:
    """Trains all layers on the task's own loss, with a fresh optimizer and at a constant rate."""

    def __init__(
        self, experiment: Experiment, engine: Engine, feed: Feed, facts: ModelFacts, wave: int
    ) -> None:
        settings = experiment.settings
        layout = engine.layout
        self._layout = layout
        self._epochs = settings.model.finetune or 0
        self._rate = settings.model.finetune_lr or _USUAL_RATE * settings.rate.lr
        self._seed = derive(settings.rounds.seed, "finetune") % 2**32
        one_pass = replace(settings.rounds, tau=None, local_epochs=1, seed=self._seed)
        self._plan = Plan(one_pass, settings.rate, experiment.plan.sizes)
        self._batches = Batches(self._plan, experiment.members, no_lone=facts.smallest_batch > 1)
        optimizer = RowOptimizer(settings.optimizer, layout, engine.bf16)
        no_weights = layout.empty(0)["weights"]
        self._fresh = optimizer.initial_state(no_weights.new_zeros(()).expand(1, no_weights.shape[1]))
        no_hooks = Hooks(Algorithm(), no_weights.flatten(), self._plan.clients)
        self._trainer = Trainer(engine, facts, optimizer, no_hooks, feed, Eager())
        width = max(int(self._plan.batch.max()), facts.smallest_batch)
        self._shape = WaveShape(wave, int(self._plan.steps.max()), width, len(layout.forward.score_names))

    def tuned(
        self, clients: np.ndarray, start_of: Callable[[int], Rows], heartbeat: Callable[[], None]
    ) -> Iterator[tuple[int, Rows]]:
        """Each client and its model, which the next wave overwrites."""
        schema = ClientSchema({}, {}, {}, self._fresh, {}, {}, keeps_model=False, keeps_optimizer=False)
        rows = WaveRows(self._layout, schema, self._shape)
        longest_first = clients[np.argsort(-self._plan.sizes[clients], kind="stable")]
        for first in range(0, len(clients), self._shape.clients):
            ids = longest_first[first : first + self._shape.clients]
            wave = Wave(ids, np.zeros(len(ids)), rows)
            models = [_model_in(rows, row) for row in range(len(ids))]
            for client, model in zip(ids.tolist(), models, strict=True):
                copy_rows(start_of(client), into=model)
            self._train(wave, heartbeat)
            yield from zip(ids.tolist(), models, strict=True)

    def _train(self, wave: Wave, heartbeat: Callable[[], None]) -> None:
        copy_rows(self._fresh, into=wave.views.parts)
        for epoch in range(self._epochs):
            seed_everything(derive(self._seed, "dropout", epoch, int(wave.ids[0])))
            draws = self._batches.draws(epoch, wave.ids, self._shape.width)
            self._trainer.begin(wave, np.where(draws.sizes > 0, self._rate, 0), draws)
            self._trainer.train(wave, draws, heartbeat)


def _model_in(rows: WaveRows, row: int) -> Rows:
    tensors = rows.views(row, row + 1).tensors
    return {kind: tensors[kind] for kind in KINDS}
