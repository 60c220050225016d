"""Timing an engine and a wave size on a GPU, with the run's own trainer, shapes and graphs."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fedsim.adapter.snapshot import undone
from fedsim.algorithm import Algorithm, Clients, Server
from fedsim.engine.engines import Engine
from fedsim.engine.facts import ModelFacts
from fedsim.engine.graphs import Eager
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.streams import SideBySide
from fedsim.engine.trainer import Trainer
from fedsim.experiment.batches import Draws
from fedsim.experiment.experiment import Experiment
from fedsim.experiment.placement import count_waves
from fedsim.experiment.plan import Plan
from fedsim.startup.build import AlgorithmState, Problem
from fedsim.startup.memory import GpuRoom
from fedsim.state.hooks import Hooks
from fedsim.state.wave import Wave, WaveRows, WaveShape
from fedsim.util.seeding import reseeded
from fedsim.util.tensors import copy_rows

_MOST_STEPS = 8
_STEPS_TO_CAPTURE = 3
"""Two ordinary steps, and the replay that is checked."""
_REPEATS = 3
_LONG_ENOUGH = 0.1
"""A measurement of so many seconds is not repeated."""
# Not zero, which marks a client that has finished.
_RATE = 1e-9


class _Correcting(Algorithm):
    """Any correction makes dense layers store their gradient."""

    def correct(self, clients: Clients, server: Server) -> None:
        pass


@dataclass(frozen=True)
class Trials:
    """Trains on rows of its own and without the algorithm's hooks, so a trial leaves no trace in the run."""

    experiment: Experiment
    problem: Problem
    state: AlgorithmState
    facts: ModelFacts
    graphs: Eager
    room: GpuRoom
    clients: int
    """How many a worker trains in a round."""
    low_rank_slots: list[int]

    def conditions(self) -> list[object]:
        """What the times depend on, beside the card, the code and the model."""
        dataset = self.experiment.dataset
        optimizer = self.experiment.settings.optimizer
        terms = [bool(term) for term in (optimizer.momentum, optimizer.weight_decay, optimizer.clip_grad)]
        return [
            [dataset.input_shape, dataset.images, dataset.augment],
            [self._shape(self.clients), has_short_batches(self.experiment.plan)],
            [optimizer.optimizer, optimizer.nesterov, optimizer.micro_batch, terms, self._corrects],
            [self.graphs.replays("step"), self.facts.channels_last, self.room.wave, self.low_rank_slots],
        ]

    def seconds(self, engine: Engine, wave: int) -> float | None:
        """For a few steps of all the worker's clients. None if it fails, or takes too much memory."""
        waves = count_waves(self.clients, wave)
        allocated = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        try:
            with undone(self.problem.layout.module), reseeded(0):
                seconds = self._time_wave(engine, math.ceil(self.clients / waves))
        except Exception:
            seconds = None
        peak = torch.cuda.max_memory_allocated() - allocated
        _free_memory()
        is_forced = bool(self.experiment.settings.engine.wave)
        if seconds is None or (peak > self.room.wave_peak and wave > 1 and not is_forced):
            return None
        return waves * seconds

    @property
    def _corrects(self) -> bool:
        return self.state.server.hook_facts.edits_gradient

    def _shape(self, clients: int) -> WaveShape:
        plan = self.experiment.plan
        width = max(int(plan.batch.max()), self.facts.smallest_batch)
        return WaveShape(clients, min(int(plan.steps.max()), _MOST_STEPS), width, len(self.problem.scores))

    def _time_wave(self, engine: Engine, clients: int) -> float | None:
        problem = self.problem
        server = self.state.server
        shape = self._shape(clients)
        rows = WaveRows(problem.layout, self.state.schema, shape)
        wave = Wave(np.arange(clients), np.ones(clients), rows)
        copy_rows(server.model, into=wave.views.tensors)
        hooks = Hooks(
            _Correcting() if self._corrects else Algorithm(), server.hooks.server.x.clone(), clients
        )
        optimizer = RowOptimizer(self.experiment.settings.optimizer, problem.layout, engine.bf16)
        graphs = self.graphs.for_trial()
        trainer = Trainer(engine, self.facts, optimizer, hooks, problem.feed, graphs, self.low_rank_slots)

        samples = np.random.default_rng(0).integers(
            len(problem.feed), size=(shape.steps, clients, shape.width)
        )
        sizes = np.full(samples.shape[:2], shape.width)
        may_fill = shape.width > 1 and engine.ignores_filler(self.facts, shape.width)
        if may_fill and has_short_batches(self.experiment.plan):
            # A step with filler has other kernels.
            sizes -= 1
        draws = Draws(samples, np.zeros_like(samples), sizes)

        def train(draws: Draws) -> None:
            trainer.begin(wave, np.full(draws.sizes.shape, _RATE), draws)
            trainer.train(wave, draws, heartbeat=lambda: None)

        for _ in range(_STEPS_TO_CAPTURE):
            train(draws.at(0, clients))
        # Streams run side by side only in a graph.
        if isinstance(engine, SideBySide) and clients > 1 and not trainer.steps["replayed"]:
            return None
        times = [measure(lambda: train(draws))]
        while len(times) < _REPEATS and sum(times) < _LONG_ENOUGH:
            times.append(measure(lambda: train(draws)))
        return min(times)


def has_short_batches(plan: Plan) -> bool:
    has_remainders = bool(plan.settings.local_epochs) and (plan.sizes % plan.batch).any()
    return bool(has_remainders or plan.batch.min() < plan.batch.max())


def measure(work: Callable[[], None]) -> float:
    """Seconds on the GPU's clock, which include any time that it waits for the host."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _free_memory() -> None:
    """A trial's graph must be gone before the next is captured, and its streams' scratch with it."""
    torch.cuda.synchronize()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
