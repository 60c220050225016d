"""Whether a model's steps stay the same when the tuned engine skips the padding in its texts."""

from dataclasses import replace

from fedsim.adapter.snapshot import undone
from fedsim.engine.checks.compare import Limits, first_difference
from fedsim.engine.checks.engines import first_line, side_by_side
from fedsim.engine.checks.reference import Reference, StepShape
from fedsim.engine.engines import Tuned
from fedsim.engine.stacked.padding import MASK
from fedsim.tasks.batch import take
from fedsim.tasks.task import Fields

SAMPLES = 64
"""How many to choose the trial's from."""
_TRIAL = StepShape(size=2, steps=2)
# A failure costs only speed, so these leave room for nothing but rounding.
_LIMITS = Limits(values=1e-4, gradient=1e-3, turned_gradient=1e-3, whole_gradient=1e-3, noise=1e-5)


def why_not_skipped(engine: Tuned, samples: Fields) -> str | None:
    """None if padding may be skipped. Each trial step has a short text and a longer one, both padded."""
    mask = samples.get(MASK)
    if mask is None or mask.ndim != 2 or mask.shape != samples["x"].shape:
        return "the samples are no padded texts"
    lengths, order = (mask != 0).sum(1).sort(stable=True)
    padded = int((lengths < mask.shape[1]).sum())
    if padded < 4 or lengths[1] == lengths[padded - 2]:
        return "too few texts have padding"
    chosen = take(samples, order[[0, 1, padded - 2, padded - 1]])
    steps = Reference(engine.layout, lambda _: chosen).steps(_TRIAL)
    try:
        with undone(engine.layout.module):
            pairs = side_by_side(replace(engine, skips_padding=True), steps)
            return next(filter(None, (first_difference(*pair, _LIMITS) for pair in pairs)), None)
    except Exception as error:
        return first_line(error)
