"""The checks of a run's engines, on its own batches, and only where no earlier run has passed them."""

from functools import partial

import numpy as np

from fedsim.engine.checks import engines, padding, precision
from fedsim.engine.checks.reference import Reference, StepShape
from fedsim.engine.engines import Engine, Plain, Tuned
from fedsim.engine.facts import ModelFacts
from fedsim.engine.streams import SideBySide
from fedsim.experiment.experiment import Experiment
from fedsim.startup.build import Problem
from fedsim.startup.choice.verdicts import Verdicts
from fedsim.util import usercode

SMALL_BATCH = StepShape(size=4, steps=2)
_SEVERAL_STEPS_BYTES = {"cpu": 2**25, "cuda": 2**29}
"""A batch with more activations than this is never in a wave, and is slow: it is tried only once."""


class Checks:
    """One process's checks. Each `why_not` gives None for a pass, and else the reason in words."""

    def __init__(
        self,
        experiment: Experiment,
        problem: Problem,
        facts: ModelFacts,
        verdicts: Verdicts,
        quick: bool = False,
    ) -> None:
        """`quick` leaves out the large batches."""
        self._layout = problem.layout
        self._facts = facts
        self._verdicts = verdicts
        self._is_bf16_forced = experiment.settings.engine.precision == "bf16"
        self._reference = Reference(problem.layout, problem.feed.spread)
        batches = batches_to_try(experiment, problem, facts)
        self._batches = [batch for batch in batches if batch.steps > 1 or not quick]

    def plain(self) -> Plain:
        """In a memory order in which it equals ordinary PyTorch. Raises `BadInput` if there is none."""
        engine = Plain(self._layout, bf16=False, channels_last=self._facts.channels_last)

        def why_not_in_this_order() -> str | None:
            found = engines.faithful_plain(self._reference, self._batches, engine.channels_last)
            return None if found == engine else "it needs the default memory order"

        if self._verdicts.why_not([_name(engine), self._batches], why_not_in_this_order):
            return Plain(self._layout, bf16=False, channels_last=False)
        return engine

    def why_not_stacked(self, kind: type[Tuned]) -> str | None:
        check = partial(engines.why_not_tuned, self._reference, self._batches, kind)
        return self._verdicts.why_not([kind.__name__, self._batches], check)

    def why_not_skip_padding(self, engine: Tuned) -> str | None:
        check = partial(padding.why_not_skipped, engine, self._reference.samples(padding.SAMPLES))
        return self._verdicts.why_not(["padding"], check)

    def why_not_side_by_side(self, engine: SideBySide) -> str | None:
        check = partial(engines.why_not_side_by_side, engine, self._reference, self._batches)
        return self._verdicts.why_not([_name(engine), self._batches], check)

    def why_not_bf16(self, engine: Engine) -> str | None:
        # It takes several samples to see whether they can be told apart.
        batch = max(self._batches[-1], SMALL_BATCH, key=lambda batch: batch.size)
        check = partial(precision.why_not_bf16, engine, self._reference, batch, self._is_bf16_forced)
        return self._verdicts.why_not(["bf16", _name(engine), batch, self._is_bf16_forced], check)


def batches_to_try(experiment: Experiment, problem: Problem, facts: ModelFacts) -> list[StepShape]:
    """The run's shortest batch and its longest. Only a user's own code may depend on that."""
    if not usercode.is_reference(experiment.settings.model.model):
        return [SMALL_BATCH]
    plan = experiment.plan
    last = plan.sizes % plan.batch if plan.settings.local_epochs else plan.batch
    sizes = np.r_[plan.batch, last[last > 0]].clip(1, experiment.settings.optimizer.micro_batch)
    sizes = np.maximum(sizes, facts.smallest_batch)
    room = _SEVERAL_STEPS_BYTES[problem.layout.device.type]
    batches = [
        StepShape(size, steps=3 if size * facts.sample_bytes <= room else 1)
        for size in sorted({int(sizes.min()), int(sizes.max())})
    ]
    return batches if batches[0].steps > 1 else [SMALL_BATCH, *batches]


def _name(engine: Engine) -> list[object]:
    return [type(engine).__name__, isinstance(engine, Plain) and engine.channels_last]
