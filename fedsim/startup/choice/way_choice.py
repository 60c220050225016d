"""Choosing how a run's waves are run, and how large they are: by shapes on a CPU, by timing on a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedsim.engine.engines import Engine, Plain, Tuned
from fedsim.engine.graphs import Eager
from fedsim.engine.patched import Patched, has_narrow_kernel
from fedsim.engine.stacked import cpu
from fedsim.engine.streams import SideBySide
from fedsim.errors import BadInput
from fedsim.exchange.collectives import Group
from fedsim.process.spec import WorkerSpec
from fedsim.startup.build import AlgorithmState, Problem
from fedsim.startup.choice import keys, ways
from fedsim.startup.choice.checks import Checks
from fedsim.startup.choice.engine_choice import Note, anyones, choose_engine
from fedsim.startup.choice.timing import Trials, has_short_batches
from fedsim.startup.choice.verdicts import CachedVerdicts
from fedsim.startup.choice.ways import PLAIN, Candidate
from fedsim.startup.choice.wide_layers import find_low_rank_slots
from fedsim.startup.memory import Footprint, gpu_room

_MOST_ON_STREAMS = 16
"""A graph holds each client's whole step, and capturing it takes the host as long as running them all."""


@dataclass(frozen=True)
class Choice:
    """How every worker of a run trains."""

    engine: Engine
    way: str
    wave: int
    low_rank_slots: Sequence[int] = ()

    @property
    def facts(self) -> dict[str, Any]:
        """For run.json."""
        uses_numba = self.way == "grouped" and cpu.serves(self.engine.layout.empty(0)["weights"])
        slots = self.engine.layout.slots["weights"]
        low_rank = [slots[number].names[0] for number in self.low_rank_slots]
        skips_padding = isinstance(self.engine, Tuned) and self.engine.skips_padding
        return {"way": self.way, "numba": uses_numba, "low_rank": low_rank, "skips_padding": skips_padding}

    def identity(self, workers: int) -> dict[str, Any]:
        """For checkpoints. `choose_way` gets it back on a resume."""
        return {"way": self.way, "engine": self.engine.name, "waves": [self.wave] * workers}


def choose_way(
    spec: WorkerSpec,
    problem: Problem,
    state: AlgorithmState,
    graphs: Eager,
    group: Group,
    earlier: dict[str, Any],
    note: Note,
) -> Choice:
    """`earlier` is the checkpoint of a run that is being resumed, and is otherwise empty."""
    verdicts = CachedVerdicts(spec.experiment, problem)
    usual = choose_engine(spec, problem, group, note, verdicts)
    checks = Checks(spec.experiment, problem, spec.preflight.model_facts, verdicts)
    choice = _Chooser(spec, problem, state, graphs, group, usual, checks).choose(earlier)
    if choice.way == "streams" and isinstance(usual, Plain):
        note(f"The clients' ordinary steps run side by side, {choice.wave} at a time")
    return choice


class _Chooser:
    """Starts from the `usual` engine, which has passed its checks. Any other must pass them once it wins."""

    def __init__(
        self,
        spec: WorkerSpec,
        problem: Problem,
        state: AlgorithmState,
        graphs: Eager,
        group: Group,
        usual: Engine,
        checks: Checks,
    ) -> None:
        self._experiment = spec.experiment
        self._settings = spec.experiment.settings.engine
        self._facts = spec.preflight.model_facts
        self._problem = problem
        self._state = state
        self._graphs = graphs
        self._group = group
        self._usual = usual
        self._checks = checks
        self._clients = math.ceil(spec.experiment.plan.at_once / group.size)
        self._room = gpu_room(spec.preflight.placement, problem.layout.device)
        self._low_rank_slots: list[int] = []
        if isinstance(usual, Tuned):
            own = find_low_rank_slots(spec.experiment, problem, usual.bf16, state.server.hook_facts)
            everyones = group.all_gather(set(own))
            self._low_rank_slots = sorted(set.intersection(*everyones))
        weights = problem.layout.slots["weights"]
        shared = sum(weights[number].shape.numel() for number in self._low_rank_slots)
        footprint = Footprint(spec.experiment, state, self._facts, shared * problem.layout.dtype.itemsize)
        # The smallest card decides.
        self._largest = min(group.all_gather(footprint.largest_wave(group.size, self._room)))
        self._default = PLAIN
        if isinstance(usual, Tuned):
            wave = min(group.all_gather(footprint.wave(group.size, self._room)))
            self._default = Candidate("grouped", wave)

    def choose(self, earlier: dict[str, Any]) -> Choice:
        candidates = self._candidates()
        if earlier:
            ranking = [self._resumed(earlier, candidates)]
            had_choice = earlier.get("engine") == "tuned" and len(candidates) > 1
        else:
            is_timed = len(candidates) > 1 and ways.may_time()
            ranking = self._timed(candidates) if is_timed and self._group.rank == 0 else [self._default]
            ranking = self._group.all_gather(ranking)[0]
            had_choice = isinstance(self._usual, Tuned)
        for candidate in ranking:
            engine = self._checked(candidate.way, is_contested=had_choice or candidate != ranking[-1])
            if engine:
                return self._choice(engine, candidate)
        return self._choice(self._usual, self._default)

    def _choice(self, engine: Engine, candidate: Candidate) -> Choice:
        is_stacked = isinstance(engine, Tuned) and candidate.wave > 1
        return Choice(engine, *candidate, self._low_rank_slots if is_stacked else ())

    def _candidates(self) -> list[Candidate]:
        """In the order of preference."""
        settings = self._settings
        if self._room is None or settings.deterministic or settings.engine == "plain":
            return [self._default]
        found = [self._default]
        if isinstance(self._usual, Tuned):
            found += self._sizes("grouped", self._largest)
            if has_narrow_kernel(self._problem.layout):
                found += self._sizes("patches", self._largest)
        # An algorithm's loss takes the outputs of all rows at once.
        has_loss = "loss" in self._state.server.hooks.defined
        if self._graphs.replays("step") and self._has_few_shapes() and not has_loss:
            found += self._sizes(
                "streams", self._largest if settings.wave else min(self._largest, _MOST_ON_STREAMS)
            )
        if settings.engine == "auto":
            found.append(PLAIN)
        if settings.wave:
            found = [candidate for candidate in found if candidate.wave == self._largest] or [self._default]
        return list(dict.fromkeys(found))

    def _sizes(self, way: str, largest: int) -> list[Candidate]:
        return [Candidate(way, wave) for wave in ways.wave_sizes(largest, self._clients) if wave > 1]

    def _has_few_shapes(self) -> bool:
        """Short batches that cannot be filled up would need a graph for each size and place in a wave."""
        return self._facts.ignores_filler or not has_short_batches(self._experiment.plan)

    def _resumed(self, earlier: dict[str, Any], candidates: list[Candidate]) -> Candidate:
        """A resume never times. It keeps the way and the wave, as far as its flags and its card allow."""
        largest = {candidate.way: candidate.wave for candidate in sorted(candidates)}
        way = earlier.get("way")
        if way not in largest:
            way = self._default.way
        waves = earlier.get("waves", [])
        if len(waves) == self._group.size and not self._settings.wave:
            return Candidate(way, min(1 if way == "plain" else self._largest, *waves))
        return self._default if way == self._default.way else Candidate(way, largest[way])

    def _timed(self, candidates: list[Candidate]) -> list[Candidate]:
        assert self._room is not None
        trials = Trials(
            self._experiment,
            self._problem,
            self._state,
            self._facts,
            self._graphs,
            self._room,
            self._clients,
            self._low_rank_slots,
        )

        def seconds(candidate: Candidate) -> float | None:
            # A copy, so that any memory that an engine keeps is freed with the trial.
            return trials.seconds(replace(self._engine(candidate.way)), candidate.wave)

        conditions = [keys.for_timing(self._experiment, self._problem), trials.conditions(), self._usual.bf16]
        return ways.ranked(candidates, seconds, conditions)

    def _engine(self, way: str) -> Engine:
        usual = self._usual
        if way == self._default.way:
            return usual
        if way == "patches":
            return Patched(usual.layout, usual.bf16)
        channels_last = usual.channels_last if isinstance(usual, Plain) else self._facts.channels_last
        return (Plain if way == "plain" else SideBySide)(usual.layout, usual.bf16, channels_last)

    def _checked(self, way: str, is_contested: bool) -> Engine | None:
        """None if any worker finds that it differs from ordinary PyTorch."""
        engine = self._engine(way)
        if way != self._default.way and anyones(self._group, self._why_not(engine)):
            return None
        if isinstance(engine, Plain) and is_contested:
            # On one row it is the plain engine. Its name says that the run had a choice.
            return SideBySide(engine.layout, engine.bf16, engine.channels_last)
        return engine

    def _why_not(self, engine: Engine) -> str | None:
        exact = replace(engine, bf16=False)
        try:
            if isinstance(exact, Tuned):
                reason = self._checks.why_not_stacked(type(exact))
            elif isinstance(exact, SideBySide):
                reason = self._checks.why_not_side_by_side(exact)
            else:
                reason = None if self._checks.plain() == exact else "it needs another memory order"
        except BadInput as refusal:
            return str(refusal)
        return reason or (self._checks.why_not_bf16(exact) if engine.bf16 else None)
