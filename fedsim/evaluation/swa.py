"""Stochastic weight averaging: the running mean of the global model, with statistics of its own."""

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.engine.engines import Engine
from fedsim.engine.feed import Feed
from fedsim.exchange.exchange import Reducer
from fedsim.experiment.experiment import Experiment
from fedsim.process.heartbeat import Heartbeat
from fedsim.state.layout import STATISTICS
from fedsim.util.seeding import seed_everything, stream
from fedsim.util.tensors import Rows, cloned

_BATCHES = 50
_BATCH_SIZE = 256


class RunningAverage:
    """Owns the mean of the global weights over all rounds from `--swa-start` on."""

    def __init__(
        self, experiment: Experiment, engine: Engine, feed: Feed, reducer: Reducer, heartbeat: Heartbeat
    ) -> None:
        self._settings = experiment.settings
        self._engine = engine
        self._feed = feed
        self._reducer = reducer
        self._heartbeat = heartbeat
        self._first_round = max(1, experiment.plan.rounds_in(self._settings.model.swa_start or 0))
        self._count = 0
        self.weights = engine.layout.empty(1)["weights"]

    def includes(self, round_index: int) -> bool:
        return round_index + 1 >= self._first_round

    def add(self, model: Rows) -> None:
        self._count += 1
        self.weights.lerp_(model["weights"], 1 / self._count)

    def restore(self, weights: Tensor, rounds_finished: int) -> None:
        self.weights.copy_(weights)
        self._count = max(0, rounds_finished - self._first_round + 1)

    def model(self, latest: Rows) -> Rows | None:
        """The `latest` global model with the mean weights, and BatchNorm's statistics for those."""
        if not self._count:
            return None
        model = cloned(latest | {"weights": self.weights})
        norms = self._norms_that_train()
        # No noise would cover this pass over a private run's data.
        if norms and model["buffers"].numel() and not self._settings.stages.dp_clip:
            momenta = [norm.momentum for norm in norms]
            self._engine.layout.set_training(False)
            for norm in norms:
                # At momentum 1 the running statistics are those of the latest batch alone.
                norm.train().momentum = 1.0
            model["buffers"] += self._mean_change_of_statistics(model)
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
        return model

    def _mean_change_of_statistics(self, model: Rows) -> Tensor:
        """How far the batches move the buffers, on average. One that stays put is then not rounded."""
        layout = self._engine.layout
        group = self._reducer.group
        order = stream(self._settings.rounds.seed, "recompute").permutation(len(self._feed))
        order = order[: _BATCHES * _BATCH_SIZE]
        batches = np.array_split(order, -(-len(order) // _BATCH_SIZE))
        mean_change = self._reducer.sum(layout.size["buffers"])
        for batch in batches[group.rank :: group.size]:
            if self._heartbeat.stop:
                break
            self._heartbeat.beat()
            seed_everything(int(batch[0]))
            rows = model | {kind: model[kind].clone() for kind in STATISTICS}
            self._engine.output(layout.views(rows), self._feed.plain(batch), keep_buffers=True)
            share = torch.full((1,), len(batch) / len(order), dtype=torch.float64, device=layout.device)
            mean_change.add(rows["buffers"] - model["buffers"], share)
        return mean_change.over_workers()

    def _norms_that_train(self) -> list[nn.modules.batchnorm._NormBase]:
        """The layers with running statistics, except those that stay in evaluation mode."""
        layout = self._engine.layout
        layout.set_training(True)
        # Torch has no public base class for the layers with running statistics.
        norms = [each for each in layout.module.modules() if isinstance(each, nn.modules.batchnorm._NormBase)]
        return [norm for norm in norms if norm.training]
