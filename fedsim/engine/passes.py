"""Forward and backward passes at other weights than those that the clients train."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.algorithm import head
from fedsim.engine.engines import Engine, Objective, Outcome, Plain
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.stacked.tensor import Stacked
from fedsim.errors import require
from fedsim.settings.groups import OptimizerSettings
from fedsim.state.layout import Layout
from fedsim.tasks.batch import Batch
from fedsim.util.tensors import Rows

_PLAIN_DESCENT = RowOptimizer(OptimizerSettings(momentum=0.0, weight_decay=0.0))


@dataclass
class ForwardPass:
    """A `fedsim.local.Pass`. It computes only what is asked for."""

    engine: Engine
    batch: Batch
    output: Any
    head_inputs: list[Any]
    """What the head was called with in this pass."""

    @cached_property
    def loss(self) -> Tensor:
        return self.engine.losses(self.output, self.batch)

    @cached_property
    def features(self) -> Tensor:
        clients = self.batch.clients
        # The plain engine's streams call the model once for each client.
        calls = self.head_inputs[-clients:] if isinstance(self.engine, Plain) else self.head_inputs[-1:]
        require(calls, "features are the input of the model's last layer, which this model never calls")
        parts = [value.rows if isinstance(value, Stacked) else value[None] for value in calls]
        rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        require(
            rows.shape[:2] == (clients, self.batch.width),
            f"features are the input of the model's last layer, which has the shape {list(rows.shape[1:])} "
            f"and not a row for each of {self.batch.width} samples",
        )
        return rows.to(self.engine.layout.dtype)


class Passes:
    """Runs an engine on any model rows, and leaves the clients' own as they are."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._layout = engine.layout
        self._modules = list(engine.layout.module.modules())
        self._head = head(engine.layout.module)
        self._may_write = isinstance(engine, Plain)
        """On that engine a model gets real tensors, and may change its input and its weights in place."""

    def own_copy(self, batch: Batch) -> Batch:
        """For a pass after which the batch is read again."""
        return batch.clone() if self._may_write else batch

    def model_at(self, own: Rows, x: Tensor | None, statistics: Tensor | None) -> Rows:
        """The clients' `own` model, with these shared weights and statistics. It may share their memory."""
        given = {"weights": x, "buffers": statistics}
        model = own | {
            kind: _with_shared(self._layout, kind, own[kind], shared)
            for kind, shared in given.items()
            if shared is not None
        }
        return model | {"weights": model["weights"].clone()} if self._may_write else model

    @contextmanager
    def watching_head(self) -> Iterator[list[Any]]:
        """Yields a list, to which each call of the head adds its input."""
        inputs: list[Any] = []
        if isinstance(self._head, torch.jit.ScriptModule):
            yield inputs
            return
        with self._head.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments[:1])):
            yield inputs

    @torch.no_grad()
    def frozen(self, model: Rows, batch: Batch) -> ForwardPass:
        """In evaluation mode, and without a gradient."""
        with _evaluating(self._modules), self.watching_head() as head_inputs:
            output = self.engine.output(self._layout.views(model), self.own_copy(batch))
        return ForwardPass(self.engine, batch, output, head_inputs)

    @torch.no_grad()
    def gradient(
        self, model: Rows, batch: Batch, objective: Objective | None = None
    ) -> tuple[Tensor, Tensor]:
        """The gradient of all weights, and the statistics that the pass has led to."""
        grad, buffers, _ = self._backward(model, batch, objective=objective)
        return grad, buffers

    @torch.no_grad()
    def descend(self, model: Rows, batch: Batch, rates: Tensor, after_backward: Callable[[], None]) -> Tensor:
        """Move the model's weights by a step of plain descent. Returns the statistics."""
        grad, buffers, outcome = self._backward(model, batch, descend=rates, after_backward=after_backward)
        _PLAIN_DESCENT.step(model["weights"], grad, {}, rates, outcome.untouched)
        return buffers

    def _backward(self, model: Rows, batch: Batch, **options: Any) -> tuple[Tensor, Tensor, Outcome]:
        layout = self._layout
        statistics = {kind: model[kind].clone() for kind in ("buffers", "counters")}
        weights = model["weights"]
        if not weights.stride(0):
            weights = weights.contiguous()
        grad = weights.new_empty(weights.shape)
        into = [slot.view(grad) for slot in layout.slots["weights"]]
        views = layout.views({"weights": weights, **statistics})
        outcome = self.engine.gradient(views, self.own_copy(batch), into, **options)
        return grad, statistics["buffers"], outcome


def require_rows(values: object, clients: int, width: int, what: str) -> None:
    shape = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
    require(
        shape in ([width], [1, width], [clients, width]),
        f"a pass takes {what} like clients.{'x' if what == 'weights' else what}, "
        f"of the shape [{width}] or [clients, {width}], not {shape}",
    )


def _with_shared(layout: Layout, kind: str, own: Tensor, shared: Tensor) -> Tensor:
    width = layout.shared[kind]
    require_rows(shared, len(own), width, "weights" if kind == "weights" else "statistics")
    shared = shared.detach().to(own.dtype)
    if shared.stride(-1) != 1:
        shared = shared.contiguous()
    # One row that is expanded lets the tuned engine treat all the clients' samples as one batch.
    shared = shared.expand(len(own), width)
    return shared if width == own.shape[1] else torch.cat([shared, own[:, width:]], 1)


@contextmanager
def _evaluating(modules: list[nn.Module]) -> Iterator[None]:
    """A model's own `train` may touch its weights, so it cannot be called while clients' are bound."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
