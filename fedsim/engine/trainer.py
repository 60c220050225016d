"""A wave's local steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.engine.accumulation import accumulate, micro_batches
from fedsim.engine.engines import Engine, Tuned
from fedsim.engine.facts import ModelFacts
from fedsim.engine.feed import Feed
from fedsim.engine.graphs import Eager
from fedsim.engine.local_work import LocalWork
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.phases import Phases
from fedsim.engine.stacked.low_rank import LowRankLayers
from fedsim.experiment.batches import Draws
from fedsim.needs import OF_A_STEP
from fedsim.state.hooks import Hooks
from fedsim.state.layout import Views
from fedsim.state.wave import RowViews, Wave, WaveRows
from fedsim.util.tensors import Rows, cloned, copy_rows


class Segment(NamedTuple):
    """Consecutive rows that take one step together."""

    low: int
    high: int
    width: int
    """The samples in each one's batch, filler included."""
    has_filler: bool


class Trainer:
    """Takes local steps on any wave's rows: draw a batch, find the gradient, correct it, and descend.

    A step reads only the wave's rows and table, so on a GPU it is replayed as a graph.
    """

    def __init__(
        self,
        engine: Engine,
        facts: ModelFacts,
        optimizer: RowOptimizer,
        hooks: Hooks,
        feed: Feed,
        graphs: Eager,
        low_rank_slots: Sequence[int] = (),
        local: LocalWork | None = None,
    ) -> None:
        """`low_rank_slots` number the dense weights that may be kept as `LowRankLayers`.

        Without `local`, the only hook that is run is a `correct` that uses no data.
        """
        assert local or hooks.defined.isdisjoint({"receive", "loss"})
        self.local = local
        self._engine = engine
        self._facts = facts
        self._optimizer = optimizer
        self._hooks = hooks
        self.feed = feed
        self._graphs = graphs
        self._steps_call_hooks = bool(hooks.defined & OF_A_STEP)
        self._phases = Phases(optimizer, engine.layout) if "trains" in hooks.defined else None
        edits_gradient = local.facts.edits_gradient if local else "correct" in hooks.defined
        looks_along = local is not None and local.facts.looks_along
        self._plain_descent = optimizer.is_plain_descent and not edits_gradient and not looks_along
        self._low_rank_slots = low_rank_slots if isinstance(engine, Tuned) else ()
        self._low_rank: LowRankLayers | None = None
        self.steps = {"taken": 0, "replayed": 0}
        """How many steps this worker has taken, and how many of them were replays of a CUDA graph."""

    def begin(self, wave: Wave, rates: np.ndarray, draws: Draws | None) -> None:
        """Tell the device of a round at these [step, client] rates."""
        wave.rows.table.write(wave.shares, rates, self._optimizer.reach(rates), draws)
        if self.local:
            self.local.seat(wave)

    def train(self, wave: Wave, draws: Draws, heartbeat: Callable[[], None], update: bool = True) -> None:
        """Take the steps that `begin` was given. Without `update`, leave the gradient and do not move."""
        self._engine.layout.set_training(True)
        low_rank = self._low_rank_layers(wave.rows) if update and len(wave) > 1 else None
        if low_rank:
            low_rank.begin(wave.views.model)
        finished: list[tuple[Rows, Rows]] = []
        active = len(wave)
        width = draws.sample.shape[2]
        any_filler = bool(draws.sizes.min() < width)
        for _, sizes in zip(self._fed_steps(wave, draws), draws.sizes.tolist(), strict=True):
            heartbeat()
            segments = self._segments(sizes, width, any_filler)
            # Rows that a graph covers after their last step take steps on filler, which are undone below.
            still_active = len(sizes) - sizes.count(0)
            covered = min(active, segments[-1].high)
            if still_active < covered:
                rows = wave.rows.views(still_active, covered).tensors
                finished.append((cloned(rows), rows))
            active = still_active
            for segment in segments:
                step = partial(self._step, wave.rows, segment, update, low_rank)
                written = partial(_written, wave.rows, segment, low_rank)
                replayed = self._graphs.run(("step", wave.rows, segment, update, low_rank), step, written)
                self.steps["taken"] += 1
                self.steps["replayed"] += 1 if replayed else 0
        for saved, rows in finished:
            copy_rows(saved, into=rows)
        if low_rank:
            low_rank.finish(wave.views.model)
        if self.local:
            self.local.finish(wave)

    def _fed_steps(self, wave: Wave, draws: Draws) -> Iterator[None]:
        """Yields once the feed has all that the next step may draw."""
        second = self.local.tables[wave.rows].second_samples if self.local else None
        samples = draws.sample if second is None else np.concatenate([draws.sample, second], axis=2)
        return self.feed.steps(samples, most=wave.rows.shape.clients * samples.shape[2])

    def _low_rank_layers(self, rows: WaveRows) -> LowRankLayers | None:
        """One set serves all waves, since they train in turn."""
        if self._low_rank is None and self._low_rank_slots:
            shape = rows.shape
            dtype = torch.bfloat16 if self._engine.bf16 else self._engine.layout.dtype
            views = rows.views(0, shape.clients).model
            self._low_rank = LowRankLayers(views, self._low_rank_slots, shape.steps, shape.width, dtype)
        return self._low_rank

    def _segments(self, sizes: list[int], width: int, any_filler: bool) -> list[Segment]:
        """Split one step into runs of clients that can share it. Finished clients come last in `sizes`."""
        smallest = self._facts.smallest_batch
        sizes_of_active = [size for size in sizes if size]
        active = len(sizes_of_active)
        if self._engine.ignores_filler(self._facts, width) and self._graphs.replays("step"):
            # Every shape needs a graph of its own, which costs more than filler and idle rows do.
            high = min(len(sizes), 1 << (active - 1).bit_length())
            return [Segment(0, high, width, any_filler)]
        if self._facts.ignores_filler:
            width = max(*sizes, smallest)
            return [Segment(0, active, width, has_filler=min(sizes_of_active) < width)]
        segments = []
        low = 0
        for size, clients in groupby(sizes_of_active):
            high = low + len(list(clients))
            segments.append(Segment(low, high, max(size, smallest), has_filler=size < smallest))
            low = high
        return segments

    def _step(self, rows: WaveRows, segment: Segment, update: bool, low_rank: LowRankLayers | None) -> None:
        table = rows.table
        if segment.low == 0:
            table.advance()
        views = rows.views(segment.low, segment.high)
        drawn = np.s_[segment.low : segment.high, : segment.width]
        real = table.real[drawn] if segment.has_filler else None
        batch = self.feed.batch(table.sample[drawn], table.variant[drawn], real)
        step = None
        if self.local and self._steps_call_hooks:
            step = self.local.step(rows, segment.low, segment.high, batch, low_rank)
        trains = self._hooks.trains(views.clients) if self._phases else None
        rates = views.clients.lr if trains is None else views.clients.lr * trains
        descend = rates if update and self._plain_descent else None
        scope: AbstractContextManager[tuple[Views, list[Tensor]]] = nullcontext(
            (views.model, views.grad_views)
        )
        if low_rank:
            scope = low_rank.step(
                views.model, views.grad_views, segment.low, table.cursor - 1, segment.width, rates[:, :1]
            )
        with scope as (model, into):
            at_once = self._optimizer.settings.micro_batch
            if at_once and segment.width > at_once:
                parts = micro_batches(batch, at_once, self._facts.smallest_batch)
                outcome = accumulate(self._engine, views, parts)
            elif step:
                outcome = step.gradient(model, into, descend)
            else:
                outcome = self._engine.gradient(model, batch, into, descend)
        # The columns of `clients.log` come after the task's.
        views.tensors["scores"][:, : outcome.scores.shape[1]].add_(outcome.scores)
        if update:
            self._descend(views, outcome.untouched, trains)
        else:
            self._hooks.correct(views.clients)

    def _descend(self, views: RowViews, untouched: list[slice], trains: Tensor | None) -> None:
        weights = views.tensors["weights"]
        if self._phases and trains is not None:
            self._phases.clip(views.grad, trains)
            self._hooks.correct(views.clients)
            self._phases.step(weights, views.grad, views.parts, views.clients.lr, trains, untouched)
            return
        self._optimizer.clip(views.grad)
        self._hooks.correct(views.clients)
        self._optimizer.step(weights, views.grad, views.parts, views.clients.lr, untouched)


def _written(rows: WaveRows, segment: Segment, low_rank: LowRankLayers | None) -> Rows:
    factors = low_rank.tensors() if low_rank else {}
    return rows.views(segment.low, segment.high).tensors | factors | {"cursor": rows.table.cursor}
