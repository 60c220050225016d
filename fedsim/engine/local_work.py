"""Giving an algorithm's hooks their clients' data, and running the hooks that a wave's training calls."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Clients
from fedsim.engine.client_data import ClientData
from fedsim.engine.engines import Outcome, Tuned
from fedsim.engine.look_along import gradient_nearby, step_size
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.passes import ForwardPass, Passes
from fedsim.engine.stacked.low_rank import LowRankLayers
from fedsim.engine.step_batch import StepBatch
from fedsim.errors import require
from fedsim.local import LocalBatch
from fedsim.state.hooks import Hooks
from fedsim.state.layout import KINDS
from fedsim.state.outline import OUTSIDE_STEPS, Outline
from fedsim.state.rehearsal import HookFacts
from fedsim.state.wave import Wave, WaveRows
from fedsim.tasks.batch import Batch
from fedsim.util.tensors import Rows, upload

_UNFORESEEN = "was not used when the hooks were tried before the run; write it out in the hook itself"


@dataclass
class _Tables:
    """What is known of the clients in one set of rows. The tensors never move, so graphs can read them."""

    ids: np.ndarray = field(default_factory=lambda: np.arange(0))
    first_step: int = 0
    """Of the round, since clients in lockstep are given one step at a time."""
    facts: Rows = field(default_factory=dict)
    """Only those that a hook has asked for."""
    first_statistics: Tensor | None = None
    second_draws: Tensor | None = None
    second_samples: np.ndarray | None = None
    """Their [step, client, width] samples on the host, for a feed that reads ahead."""


class LocalWork:
    """Owns what hooks may read beside the clients' rows. An algorithm pays only for what it asks for."""

    def __init__(
        self,
        hooks: Hooks,
        facts: HookFacts,
        passes: Passes,
        data: ClientData,
        optimizer: RowOptimizer,
        keeps_model: bool,
    ) -> None:
        self.hooks = hooks
        self.facts = facts
        self.passes = passes
        self.data = data
        self.optimizer = optimizer
        self.keeps_model = keeps_model
        hooks.hides_rows = optimizer.is_plain_descent and not facts.edits_gradient
        self.layout = passes.engine.layout
        self.tables: defaultdict[WaveRows, _Tables] = defaultdict(_Tables)

    @property
    def may_step_early(self) -> bool:
        """Whether dense layers of a second model may take their step without storing their gradient."""
        changes_gradient = self.optimizer.settings.clip_grad or "loss" in self.hooks.defined
        return isinstance(self.passes.engine, Tuned) and not self.layout.has_personal and not changes_gradient

    def seat(self, wave: Wave) -> None:
        """Note who is in the wave's rows. Its hooks then see clients that have finished their steps."""
        tables = self.tables[wave.rows]
        tables.ids = wave.ids
        for name in tables.facts:
            self._write_fact(wave.rows, name)
        self.finish(wave)

    def start(self, wave: Wave, steps: int, round_index: int, first_step: int) -> None:
        """Call `receive` for clients that are seated and have their model, and prepare their steps."""
        tables = self.tables[wave.rows]
        shape = wave.rows.shape
        if first_step != tables.first_step:
            tables.first_step = first_step
            self.seat(wave)
        if "receive" in self.hooks.defined:
            clients = wave.views.clients
            clients.local = _Starting(self, wave.rows, 0, len(wave))
            self.hooks.receive(clients)
        if self.facts.takes_passes and self.layout.size["buffers"]:
            buffers = wave.rows.views(0, shape.clients).tensors["buffers"]
            if tables.first_statistics is None:
                tables.first_statistics = torch.empty_like(buffers)
            tables.first_statistics.copy_(buffers)
        if "second_batch" in self.facts.asks:
            if tables.second_draws is None:
                sizes = shape.steps, shape.clients, 2, shape.width
                tables.second_draws = torch.zeros(sizes, dtype=torch.int64, device=self.layout.device)
            draws = self.data.second_draws(wave.ids, steps, shape.width, round_index, tables.first_step)
            tables.second_draws[:steps, : len(wave)] = upload(draws, self.layout.device)
            tables.second_samples = draws[:, :, 0]

    def finish(self, wave: Wave) -> None:
        wave.views.clients.local = _Finished(self, wave.rows, 0, len(wave))

    def step(
        self, rows: WaveRows, low: int, high: int, batch: Batch, low_rank: LowRankLayers | None
    ) -> "Step":
        """Begin a step of these rows."""
        step = Step(self, rows, low, high, batch, low_rank)
        rows.views(low, high).clients.local = step
        return step

    def fact(self, rows: WaveRows, name: str) -> Tensor:
        """The first reading comes in an eager run, since work is captured only after two of those."""
        if name not in self.tables[rows].facts:
            self._write_fact(rows, name)
        return self.tables[rows].facts[name]

    def _write_fact(self, rows: WaveRows, name: str) -> None:
        tables = self.tables[rows]
        if name == "first_step":
            values = np.full((len(tables.ids), 1), tables.first_step)
        else:
            values = self.data.fact(name, tables.ids)
        found = upload(values, self.layout.device, None if name == "ids" else self.layout.dtype)
        if name not in tables.facts:
            tables.facts[name] = found.new_zeros(rows.shape.clients, *found.shape[1:])
        tables.facts[name][: len(found)] = found


class _Starting(Outline):
    """`Clients.local` for some consecutive rows, before their first step."""

    def __init__(self, work: LocalWork, rows: WaveRows, low: int, high: int) -> None:
        self._views = rows.views(low, high)
        super().__init__(work.layout, self._views.tensors["buffers"], OUTSIDE_STEPS)
        self._work = work
        self._rows = rows
        self._span = slice(low, high)
        self._tables = work.tables[rows]

    def fact(self, name: str) -> Tensor:
        if name == "step":
            return self._steps_finished()
        return self._work.fact(self._rows, name)[self._span]

    def size(self, name: str) -> int:
        return self._work.hooks.dry("init", 1).size(name)

    def full_loss(self, x: Tensor | None, statistics: Tensor | None) -> Tensor:
        return self._work.data.losses(self._tables.ids[self._span], self.model_at(x, statistics))

    def full_gradient(self, x: Tensor | None) -> Tensor:
        grad = self._work.data.gradients(self._tables.ids[self._span], self.model_at(x, None))
        return grad[:, : self._layout.shared["weights"]]

    def model_at(self, x: Tensor | None, statistics: Tensor | None, training: bool = False) -> Rows:
        """Other weights go with the statistics that the round began with, unless the pass makes its own."""
        own = {kind: self._views.tensors[kind] for kind in KINDS}
        is_other = x is not None and x is not self._views.clients.x
        if is_other and not training and self._layout.size["buffers"]:
            own["buffers"] = self._first_statistics()
        return self._work.passes.model_at(own, x, statistics)

    def _steps_finished(self) -> Tensor:
        return torch.zeros_like(self.fact("steps"))

    def _first_statistics(self) -> Tensor:
        return self._buffers


class _Finished(_Starting):
    """The same after the last step."""

    def _steps_finished(self) -> Tensor:
        return self.fact("steps")

    def _first_statistics(self) -> Tensor:
        # Such clients may send long after their steps, when other clients have used the rows.
        return self._buffers if self._work.keeps_model else _kept_statistics(self._tables)[self._span]


class Step(_Starting):
    """The same during one step, whose gradient it also finds."""

    def __init__(
        self,
        work: LocalWork,
        rows: WaveRows,
        low: int,
        high: int,
        batch: Batch,
        low_rank: LowRankLayers | None,
    ) -> None:
        super().__init__(work, rows, low, high)
        self._low_rank = low_rank
        self._batch = batch
        self._own: ForwardPass | None = None
        """While `loss` runs: the pass that it is about."""
        self._is_further = False
        """Whether that is a pass at other weights."""

    def batch(self, name: str) -> LocalBatch:
        require(self._work.facts.takes_passes, f"clients.{name} {_UNFORESEEN}")
        batch = self._batch if name == "batch" else self._second_batch
        own = self._own if name == "batch" else None
        gradient = None if self._own else self._further_gradient
        return StepBatch(
            self._work.passes,
            batch,
            own,
            self.model_at,
            gradient,
            self._look_along,
            self._work.may_step_early,
        )

    def log(self, name: str, values: Tensor) -> None:
        names = self._work.facts.step_logs
        require(name in names, f"clients.log({name!r}) must be called from the first round on")
        if self._is_further:
            return
        values = values.detach().expand(-1, self._batch.width)
        if self._batch.real is not None:
            values = values.where(self._batch.real, 0)
        self._views.tensors["scores"][:, names.index(name) - len(names)] += values.sum(1)

    def gradient(self, model: Any, into: list[Tensor], descend: Tensor | None) -> Outcome:
        """`Engine.gradient` of the algorithm's objective."""
        work = self._work
        engine = work.passes.engine
        batch = work.passes.own_copy(self._batch) if work.facts.takes_passes else self._batch
        if "loss" not in work.hooks.defined:
            return engine.gradient(model, batch, into, descend)
        clients = self._views.clients
        with work.passes.watching_head() as head_inputs:
            objective = _Objective(self, clients, self._batch, head_inputs)
            outcome = engine.gradient(model, batch, into, descend, objective)
        if objective.direct is None:
            return outcome
        clients.grad += objective.direct
        shared = clients.x.shape[1]
        return replace(outcome, untouched=[span for span in outcome.untouched if span.start >= shared])

    def losses(self, clients: Clients, own: ForwardPass) -> Tensor:
        """Call the `loss` hook."""
        self._own = own
        batch = self._batch
        self._batch = own.batch
        try:
            return self._work.hooks.loss(clients, own.batch.width)
        finally:
            self._own = None
            self._batch = batch

    def _further_gradient(self, batch: Batch, x: Tensor, statistics: Tensor | None) -> Tensor:
        work = self._work
        shared = self._layout.shared
        model = self.model_at(x, statistics, training=True)
        clients = replace(self._views.clients, x=model["weights"][:, : shared["weights"]])
        with self._further_objective(clients, batch) as objective:
            grad, buffers = work.passes.gradient(model, batch, objective)
        if objective and objective.direct is not None:
            grad[:, : shared["weights"]] += objective.direct
        if statistics is not None:
            statistics.copy_(buffers[:, : shared["buffers"]])
        work.optimizer.clip(grad)
        return grad[:, : shared["weights"]]

    def _look_along(self, batch: Batch, size: float, normalise: bool) -> None:
        work = self._work
        require(work.facts.looks_along or not work.hooks.hides_rows, f"look_along {_UNFORESEEN}")
        clients = self._views.clients
        if self._low_rank:
            with self._further_objective(clients, batch) as objective:
                gradient_nearby(
                    work.passes.engine, self._views, self._low_rank, batch, objective, size, normalise
                )
            return
        length = clients.grad.norm(dim=1, keepdim=True) if normalise else torch.ones_like(clients.lr)
        nearby = clients.x.addcmul(clients.grad, step_size(size, length))
        clients.grad.copy_(self._further_gradient(batch, nearby, None))

    @contextmanager
    def _further_objective(self, clients: Clients, batch: Batch) -> Iterator["_Objective | None"]:
        """The `loss` hook, if there is one, for a pass at other weights."""
        if "loss" not in self._work.hooks.defined:
            yield None
            return
        self._is_further = True
        with self._work.passes.watching_head() as head_inputs:
            yield _Objective(self, clients, batch, head_inputs)
        self._is_further = False

    @cached_property
    def _second_batch(self) -> Batch:
        require(self._tables.second_draws is not None, f"clients.second_batch {_UNFORESEEN}")
        assert self._tables.second_draws is not None
        of_step = self._tables.second_draws.index_select(0, self._rows.table.cursor - 1)[0]
        sample, variant = of_step[self._span, :, : self._batch.width].unbind(1)
        return self._work.data.feed.batch(sample, variant, self._batch.real)

    def _steps_finished(self) -> Tensor:
        return self.fact("first_step") + (self._rows.table.cursor - 1)

    def _first_statistics(self) -> Tensor:
        return _kept_statistics(self._tables)[self._span]


@dataclass
class _Objective:
    """An `engines.Objective` that calls the `loss` hook."""

    step: Step
    clients: Clients
    batch: Batch
    head_inputs: list[Any]
    direct: Tensor | None = None
    """The gradient of any term in `clients.x` itself, which does not go through the model."""

    def __call__(self, output: Any, losses: Tensor, shares: Tensor) -> Tensor:
        work = self.step._work
        own = ForwardPass(work.passes.engine, self.batch, output, list(self.head_inputs))
        own.loss = losses
        if not work.facts.loss_reads_weights:
            return self.step.losses(self.clients, own)
        # Through `data`, since the model's statistics may share the version counter of the rows.
        x = self.clients.x.data.requires_grad_()
        result = self.step.losses(replace(self.clients, x=x), own)
        total = result.flatten() @ shares.flatten()
        (self.direct,) = torch.autograd.grad(total, [x], retain_graph=True, allow_unused=True)
        return result


def _kept_statistics(tables: _Tables) -> Tensor:
    require(tables.first_statistics is not None, f"a pass at other weights {_UNFORESEEN}")
    assert tables.first_statistics is not None
    return tables.first_statistics
