"""Local steps for a wave of clients, on rows that are allocated once and reused by every wave."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Clients
from fedsim.hooks import Hooks
from fedsim.training.batches import LABEL
from fedsim.training.engines import Engine, Views
from fedsim.training.graphs import Graphs
from fedsim.training.inputs import Inputs, upload
from fedsim.training.layout import Rows
from fedsim.training.optimizer import RowOptimizer, unit_steps
from fedsim.training.replay_check import Step
from fedsim.training.traits import Traits


@dataclass(frozen=True)
class Wave:
    """Views of some consecutive rows."""

    parts: Rows
    """Under the keys of the store's template."""
    weights: Tensor
    grad: Tensor
    views: Views
    grad_views: list[Tensor]
    clients: Clients
    scores: Tensor
    """[n, 2] the summed loss and the right answers since `begin`."""


class Trainer:
    def __init__(
        self,
        engine: Engine,
        traits: Traits,
        optimizer: RowOptimizer,
        hooks: Hooks,
        inputs: Inputs,
        template: Rows,
        shape: tuple[int, int],
        graphs: Graphs | None,
    ) -> None:
        """`shape` is the most clients in a wave and the most samples in a batch."""
        self._engine, self._traits, self._optimizer = engine, traits, optimizer
        self._hooks, self._inputs, self._graphs = hooks, inputs, graphs
        self._plain_descent = optimizer.is_plain_descent and not hooks.algorithm.overrides("correct")
        self.capacity, self.width = shape[0], max(shape[1], traits.smallest_batch)
        self._model = engine.layout.empty(self.capacity)
        self._parts = engine.layout.parts(self._model)
        for key in template.keys() - self._parts.keys():
            self._parts[key] = template[key].new_empty(self.capacity, *template[key].shape[1:])
        self._grad = torch.zeros_like(self._model["weights"])
        self._lr, self._reach = self._grad.new_zeros(2, self.capacity, 1)
        self._scores = self._grad.new_zeros(self.capacity, 2, dtype=torch.float64)
        self._draws = self._grad.new_zeros(self.capacity, self.width, 5, dtype=torch.int64)
        self._spans = {slot.names[0]: slot.span for slot in engine.layout.slots["weights"]}
        self._steps = 0
        self.wave = lru_cache(maxsize=256)(self._view)

    def _view(self, low: int, high: int) -> Wave:
        layout = self._engine.layout
        parts = {key: rows[low:high] for key, rows in self._parts.items()}
        model = {kind: rows[low:high] for kind, rows in self._model.items()}
        grad = self._grad[low:high]
        state = {name: parts[f"state/{name}"] for name in self._hooks.initial}
        shared = grad[:, : layout.shared["weights"]]
        clients = Clients(parts["weights"], shared, self._lr[low:high], self._reach[low:high], state)
        grad_views = [slot.view(grad) for slot in layout.slots["weights"]]
        scores = self._scores[low:high]
        return Wave(parts, model["weights"], grad, layout.views(model), grad_views, clients, scores)

    def begin(self, rates: np.ndarray) -> Wave:
        """The rows for clients that step at these [step, client] rates, set as after their last step."""
        wave, settings = self.wave(0, rates.shape[1]), self._optimizer.settings
        reach = unit_steps(np.arange(len(rates)), settings.momentum, settings.nesterov) @ rates
        last = rates[(rates > 0).sum(0) - 1, np.arange(rates.shape[1])]
        for column, values in ((wave.clients.reach, reach), (wave.clients.lr, last)):
            column.copy_(upload(values[:, None], column.device))
        wave.scores.zero_()
        return wave

    def train(
        self, draws: np.ndarray, rates: np.ndarray, tick: Callable[[], None], update: bool = True
    ) -> None:
        """Take the drawn steps; clients with more come first. Without `update`, leave the gradient."""
        count, device = draws.shape[1], self._grad.device
        self._engine.layout.set_training(True)
        # A client that has finished keeps its last rate, for `send` to read.
        latest = np.maximum.accumulate(np.where(rates > 0, np.arange(len(rates))[:, None], 0))
        lr = upload(np.take_along_axis(rates, latest, 0)[..., None], device, self._grad.dtype)
        table, draw_slot, lr_slot = upload(draws, device), self._draws[:count], self._lr[:count]
        for step, sizes in enumerate((draws[..., LABEL] >= 0).sum(2).tolist()):
            tick()
            draw_slot.copy_(table[step])
            lr_slot.copy_(lr[step])
            for segment in self._segments(sizes):
                self._steps += 1
                if self._graphs:
                    take = partial(self._step, *segment, update)
                    written = partial(self._written, *segment[:2])
                    self._graphs.run((segment, update), Step(take, written, self._spans))
                else:
                    self._step(*segment, update)

    def count_steps(self) -> dict[str, int]:
        """How many steps this worker has taken, and how many of them were replays of a CUDA graph."""
        return {"taken": self._steps, "replayed": self._graphs.replays if self._graphs else 0}

    def _segments(self, sizes: list[int]) -> list[tuple[int, int, int]]:
        """(first row, end row, batch) for each run of clients that can share one step."""
        smallest = self._traits.smallest_batch
        if self._traits.ignores_filler:
            # Every new shape needs its own graph, which costs more than the filler does.
            width = self.width if self._graphs else max(*sizes, smallest)
            return [(0, len(sizes) - sizes.count(0), width)]
        segments, low = [], 0
        for size, run in groupby(filter(None, sizes)):
            segments.append((low, low := low + len(list(run)), max(size, smallest)))
        return segments

    def _written(self, low: int, high: int) -> Rows:
        """All that a step of these rows may change."""
        wave = self.wave(low, high)
        model = {kind: rows[low:high] for kind, rows in self._model.items()}
        in_model = self._engine.layout.parts(model)
        others = {key: rows for key, rows in wave.parts.items() if key not in in_model}
        return model | others | {"gradient": wave.grad, "scores": wave.scores, "rate": wave.clients.lr}

    def _step(self, low: int, high: int, width: int, update: bool) -> None:
        wave, draws = self.wave(low, high), self._draws[low:high, :width]
        descend = wave.clients.lr if update and self._plain_descent else None
        outcome = self._engine.gradient(
            wave.views, self._inputs.drawn(draws), draws[..., LABEL], wave.grad_views, descend
        )
        wave.scores.add_(torch.stack([outcome.loss, outcome.correct], 1))
        if update:
            self._optimizer.clip(wave.grad)
        self._hooks.correct(wave.clients)
        if update:
            self._optimizer.step(wave.weights, wave.grad, wave.parts, wave.clients.lr, outcome.unused)
