"""Made-up passes and facts, on which an algorithm's hooks are tried before any client trains."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedsim.adapter.last_layer import require_head_runs_last
from fedsim.engine.client_data import require_classes
from fedsim.engine.engines import Plain
from fedsim.engine.feed import Feed
from fedsim.engine.passes import ForwardPass, Passes, require_rows
from fedsim.engine.step_batch import NO_GRADIENT, NO_OWN_PASS
from fedsim.errors import require
from fedsim.local import LocalData
from fedsim.state.layout import Layout
from fedsim.state.outline import OUTSIDE_STEPS, Outline
from fedsim.tasks.batch import Batch, map_tensors
from fedsim.util.seeding import reseeded
from fedsim.util.tensors import Rows

REAL = 3
"""The real samples of a made-up batch."""
_FILLER = 2
_IN_INIT = "differs between clients, and `init` makes the one row that they all start from; use `receive`"


class MadeUp:
    """Makes a `LocalData` for any hook. The model runs once at most, and only if a hook needs a shape."""

    def __init__(self, layout: Layout, feed: Feed, classes: int) -> None:
        self.layout = layout
        self._feed = feed
        self.classes = classes
        self.engine = Plain(layout, bf16=False, channels_last=False)

    def __call__(self, hook: str, clients: int, filler: bool = False) -> LocalData:
        if hook == "init":
            return _Sizes(self, clients, _IN_INIT)
        return MadeUpData(self, hook, clients, filler)

    @cached_property
    def first_model(self) -> Rows:
        return self.layout.read()

    @cached_property
    def samples(self) -> Batch:
        return Batch.of(self._feed.spread(REAL + _FILLER))

    @cached_property
    def example(self) -> ForwardPass:
        with reseeded(0):
            return Passes(self.engine).frozen(self.first_model, self.samples)

    @cached_property
    def features(self) -> Tensor:
        require_head_runs_last(self.layout.forward, self._feed.spread(REAL))
        return self.example.features


class _Sizes(Outline):
    def __init__(self, source: MadeUp, clients: int, reason: str) -> None:
        super().__init__(source.layout, source.layout.empty(0)["buffers"], reason)
        self._source = source
        self._clients = clients

    def statistics(self) -> Tensor:
        if not len(self._buffers):
            self._buffers = self._source.first_model["buffers"].repeat(self._clients, 1)
        return super().statistics()

    def size(self, name: str) -> int:
        return self._source.classes if name == "classes" else self._source.features.shape[2:].numel()


class MadeUpData(_Sizes):
    """Every answer for a client depends only on that client's weights, and is the same each time."""

    def __init__(self, source: MadeUp, hook: str, clients: int, filler: bool) -> None:
        super().__init__(source, clients, OUTSIDE_STEPS)
        self.hook = hook
        self._filler = filler
        self.width = REAL + _FILLER if filler else REAL

    @cached_property
    def made_up_batch(self) -> "MadeUpBatch":
        fields = {name: self.rows_of(values) for name, values in self._source.samples.fields.items()}
        real = (torch.arange(self.width, device=self._layout.device) < REAL).repeat(self._clients, 1)
        return MadeUpBatch(self._source, self, Batch(fields, real if self._filler else None), real)

    def rows_of(self, example: Tensor) -> Tensor:
        return example[:, : self.width].repeat_interleave(self._clients, 0)

    def batch(self, name: str) -> Any:
        return self.made_up_batch if self.hook in ("loss", "correct") else super().batch(name)

    def fact(self, name: str) -> Tensor:
        layout = self._layout
        if name == "ids":
            return torch.arange(self._clients, device=layout.device)
        ones = torch.ones(self._clients, 1, dtype=layout.dtype, device=layout.device)
        if name == "class_counts":
            targets = self._source.samples.fields["y"][0]
            require_classes(targets.ndim, targets.is_floating_point())
            return ones * torch.arange(1, self._source.classes + 1, device=layout.device)
        numbers = {"samples": 2 * REAL, "steps": 2, "extra_steps": 1, "steps_per_epoch": 2, "step": 1}
        return ones * numbers[name]

    def full_loss(self, x: Tensor | None, statistics: Tensor | None) -> Tensor:
        return self.weights(x, statistics).sum(1, keepdim=True).cos() + 2

    def full_gradient(self, x: Tensor | None) -> Tensor:
        return self.weights(x, None).cos()

    def log(self, name: str, values: Tensor) -> None:
        require(self.hook in ("loss", "correct"), f"clients.log {OUTSIDE_STEPS}; `update` has server.log")
        shapes = (self._clients, self.width), (self._clients, 1)
        require(
            isinstance(values, Tensor) and values.shape in shapes,
            f"clients.log({name!r}) takes a tensor of the shape [clients, batch] or [clients, 1]",
        )
        self.logged.append(name)

    def weights(self, x: Tensor | None, statistics: Tensor | None) -> Tensor:
        shared = self._layout.shared
        x = self._source.first_model["weights"][0, : shared["weights"]] if x is None else x
        require_rows(x, self._clients, shared["weights"], "weights")
        if statistics is not None:
            require_rows(statistics, self._clients, shared["buffers"], "statistics")
        return x.detach().expand(self._clients, -1)


@dataclass
class MadeUpPass:
    """In the clients' own pass each part is a leaf, so it shows which of them a loss has a gradient for."""

    _batch: "MadeUpBatch"
    _phase: Tensor | None
    """[client] stands for the weights of a frozen pass."""

    @cached_property
    def output(self) -> Any:
        return map_tensors(self._varied, self._batch.source.example.output)

    @cached_property
    def features(self) -> Tensor:
        return self._varied(self._batch.source.features)

    @cached_property
    def loss(self) -> Tensor:
        losses = self._batch.loss(self.output).detach().requires_grad_(self._phase is None)
        self._batch.task_losses.append(losses)
        return losses

    def _varied(self, example: Tensor) -> Tensor:
        rows = self._batch.local.rows_of(example)
        if not rows.is_floating_point():
            return rows
        if self._phase is None:
            return rows.requires_grad_()
        return rows * (1 + (rows + self._phase.view(-1, *[1] * (rows.ndim - 1))).sin() / 2)


@dataclass
class MadeUpBatch:
    """A `fedsim.local.LocalBatch`."""

    source: MadeUp
    local: MadeUpData
    _batch: Batch
    real: Tensor
    task_losses: list[Tensor] = field(default_factory=list)
    """All that a hook has been given."""

    @property
    def data(self) -> Rows:
        return self._batch.fields

    @cached_property
    def own(self) -> MadeUpPass:
        return MadeUpPass(self, None)

    def forward(self, x: Tensor | None = None, statistics: Tensor | None = None) -> MadeUpPass:
        if x is not None:
            return MadeUpPass(self, self.local.weights(x, statistics).sum(1))
        require(self.local.hook == "loss", NO_OWN_PASS)
        return self.own

    def loss(self, output: Any) -> Tensor:
        self.task_losses.append(self.source.engine.losses(output, self._batch))
        return self.task_losses[-1]

    def gradient(self, x: Tensor, statistics: Tensor | None = None) -> Tensor:
        require(self.local.hook != "loss", NO_GRADIENT)
        return self.local.weights(x, statistics).cos()

    def look_along(self, size: float, normalise: bool = False) -> None:
        require(self.local.hook != "loss", NO_GRADIENT)
        self.local.looks_along = True

    def descend(
        self,
        x: Tensor,
        lr: Tensor | float,
        statistics: Tensor | None = None,
        towards: Tensor | None = None,
        pull: float = 0.0,
    ) -> None:
        require(
            x.ndim == 2 and len(x) == len(self.real), "descend() takes weights with a row for each client"
        )
        x -= lr * (self.gradient(x, statistics) + (0 if towards is None else pull * (x - towards)))
