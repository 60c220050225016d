"""Choosing a run's engine and precision, by what each is seen to do with this model and data."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from fedsim.engine.checks.precision import has_bf16, why_blurred
from fedsim.engine.engines import Engine, Tuned
from fedsim.engine.facts import ModelFacts
from fedsim.engine.stacked.padding import MASK
from fedsim.errors import require
from fedsim.exchange.collectives import Group
from fedsim.experiment.experiment import Experiment
from fedsim.process.spec import WorkerSpec
from fedsim.runs.folder import RunFolder
from fedsim.startup.build import Problem
from fedsim.startup.choice.checks import Checks
from fedsim.startup.choice.verdicts import Verdicts

_INPUTS_TO_ROUND = 2**20

Note = Callable[[str], None]


def choose_engine(
    spec: WorkerSpec, problem: Problem, group: Group, note: Note, verdicts: Verdicts | None = None
) -> Engine:
    """All workers get the same one. Raises `BadInput` if none trains the model as PyTorch does."""
    _note_how_it_is_called(problem, note)
    checks = Checks(spec.experiment, problem, spec.preflight.model_facts, verdicts or Verdicts())
    return _Choice(spec, problem, checks, group, note).engine()


def refuse_early(
    experiment: Experiment, problem: Problem, facts: ModelFacts, verdicts: Verdicts, trains_here: bool
) -> None:
    """The quick part of the workers' checks, on the CPU, before a run has a folder."""
    checks = Checks(experiment, problem, facts, verdicts, quick=True)
    plain = checks.plain() if problem.is_users_model else None
    if not trains_here:
        return  # A GPU has other kernels, which its worker tries.
    if experiment.settings.engine.engine == "tuned":
        _require_tuned(checks.why_not_stacked(Tuned))
    if experiment.settings.engine.precision == "bf16" and plain:
        _require_bf16(checks.why_not_bf16(plain))


def anyones(group: Group, reason: str | None) -> str | None:
    """The first worker's reason that has one."""
    return next(filter(None, group.all_gather(reason)), None)


class _Choice:
    """The engine is chosen in fp32, and the precision on that engine. So bf16 never costs the engine."""

    def __init__(self, spec: WorkerSpec, problem: Problem, checks: Checks, group: Group, note: Note) -> None:
        self._experiment = spec.experiment
        self._problem = problem
        self._checks = checks
        self._group = group
        self._note = note
        reads = spec.resume and group.rank == 0
        self._earlier = group.all_gather(RunFolder(spec.folder).read_info() if reads else {})[0]
        """What a run that is being resumed has recorded."""

    def engine(self) -> Engine:
        engine = self._tuned() or self._plain()
        return replace(engine, bf16=self._uses_bf16(engine))

    def _tuned(self) -> Engine | None:
        wanted = self._experiment.settings.engine.engine
        if wanted == "plain" or (wanted == "auto" and self._earlier.get("engine") == "plain"):
            return None
        reason = anyones(self._group, self._checks.why_not_stacked(Tuned))
        if reason is None:
            engine = Tuned(self._problem.layout, bf16=False)
            return replace(engine, skips_padding=self._may_skip_padding(engine))
        if wanted == "tuned":
            _require_tuned(reason)
        self._note(f"The plain engine runs this model, not the tuned one: {reason}")
        return None

    def _may_skip_padding(self, engine: Tuned) -> bool:
        experiment = self._experiment
        # A graph needs fixed shapes, and an algorithm's loss may read any token's features.
        if engine.layout.device.type != "cpu" or experiment.settings.algorithm.overrides("loss"):
            return False
        if MASK not in experiment.dataset.train.fields():
            return False
        return anyones(self._group, self._checks.why_not_skip_padding(engine)) is None

    def _plain(self) -> Engine:
        engine = self._checks.plain()
        return replace(engine, channels_last=all(self._group.all_gather(engine.channels_last)))

    def _uses_bf16(self, engine: Engine) -> bool:
        wanted, layout = self._experiment.settings.engine.precision, self._problem.layout
        if wanted == "fp32" or layout.dtype != torch.float32:
            return False
        if wanted == "bf16":
            _require_bf16(anyones(self._group, self._checks.why_not_bf16(engine)))
            return True
        if self._earlier.get("precision") == "fp32" or not all(
            self._group.all_gather(has_bf16(layout.device))
        ):
            return False
        reason = anyones(self._group, self._why_inputs_blur() or self._checks.why_not_bf16(engine))
        if reason:
            self._note(f"This run computes in fp32, not bf16: {reason}")
        return reason is None

    def _why_inputs_blur(self) -> str | None:
        dataset = self._experiment.dataset
        if dataset.images:
            return None  # Pixels have no more bits than bf16.
        if dataset.vocabulary:
            return None  # Tokens are looked up, and never rounded.
        count = np.clip(_INPUTS_TO_ROUND // np.prod(dataset.input_shape), 16, 2048)
        return why_blurred(self._problem.feed.spread(min(int(count), len(dataset.train)))["x"])


def _require_tuned(why_not: str | None) -> None:
    require(why_not is None, f"--engine tuned cannot be used: {why_not}; leave out --engine")


def _require_bf16(why_not: str | None) -> None:
    require(why_not is None, f"--precision bf16 cannot be used: {why_not}; leave out --precision")


def _note_how_it_is_called(problem: Problem, note: Note) -> None:
    layout = problem.layout
    head = layout.forward.heads[True]
    if head.key is not None:
        note(f"The loss uses output {head.key!r} of the model, and none of its others")
    if head.activation:
        note(f"The model ends in a {head.activation}, which the loss does not apply again")
    for name, module in layout.module.named_modules():
        if module in layout.frozen_modules and any(weight.requires_grad for weight in module.parameters()):
            note(f"The model's part {name} was left in eval(), and trains in that mode")
            break
