"""Trying a model on a few samples, to learn how its batches may be cut and filled."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedsim.adapter.frozen import frozen_bytes, frozen_weights
from fedsim.adapter.repeatable import NoDropout, nudge, random_state
from fedsim.engine.engines import Engine, Plain
from fedsim.engine.facts import ModelFacts
from fedsim.engine.stacked import filler
from fedsim.engine.stacked.convolution import crashes_channels_last
from fedsim.state.layout import STATISTICS, Layout
from fedsim.tasks.batch import Batch, take
from fedsim.tasks.built_in import trial_batch
from fedsim.tasks.task import Fields
from fedsim.util.seeding import reseeded
from fedsim.util.tensors import Rows, cloned

SAMPLES = 8
"""How many inputs the probes want."""
_ROUNDING = 1e-4
_FLIPPED_RELU = 0.03
"""How far a deep model's gradient on a few samples may move when rounding flips one ReLU."""


@dataclass(frozen=True)
class _Step:
    logits: Tensor
    grad: Tensor
    rows: Rows
    unused: list[slice]
    is_random: bool


def find_facts(layout: Layout, samples: Fields) -> ModelFacts:
    """Take a few steps on these samples, and say what they show. An error in the model passes through."""
    samples = trial_batch(layout.forward.task, samples, -1)
    untrained = layout.read()
    start = cloned(untrained)
    nudge([start["weights"]])
    two = take(samples, slice(2))
    engine = Plain(layout, bf16=False, channels_last=may_run_channels_last(layout, start, two))
    try:
        pair = _step(engine, start, Batch.of(two))
        scores = _evaluate(engine, start, _first(3, samples))
    except RuntimeError:
        engine = replace(engine, channels_last=False)
        pair = _step(engine, start, Batch.of(two))
        scores = _evaluate(engine, start, _first(3, samples))
    saved: dict[int, int] = {}
    constants = {weight.data_ptr() for weight in frozen_weights(layout.module)}

    def count(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and tensor.ndim and len(tensor) % 3 == 0:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    outliers = _outliers(engine, start, samples)
    with_filler = _filled_up(2, samples, outliers)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        filled = _step(engine, start, with_filler)
    changes_buffers = any(not torch.equal(pair.rows[kind], start[kind]) for kind in STATISTICS)
    ignores_filler = not changes_buffers and not pair.is_random and _is_close(filled.grad, pair.grad)
    may_be_masked = not ignores_filler and not pair.is_random
    return ModelFacts(
        channels_last=engine.channels_last,
        ignores_filler=ignores_filler,
        mixes_only_in_batch_norm=may_be_masked
        and _masking_suffices(engine, start, untrained, samples, outliers),
        changes_buffers=changes_buffers,
        smallest_batch=1 if _takes_one_sample(engine, start, samples, scores.shape[2]) else 2,
        unused=pair.unused,
        sample_bytes=sum(size for place, size in saved.items() if place not in constants) // 3,
        frozen_bytes=frozen_bytes(layout.module),
    )


def may_run_channels_last(layout: Layout, start: Rows, samples: Fields) -> bool:
    """False for a model that would meet one of torch's faults in that memory order."""
    engine = Plain(layout, bf16=False, channels_last=False)
    layout.set_training(True)
    with torch.enable_grad(), engine.bound(layout.views(start)), _ChannelsLastFaults() as faults:
        engine.forward(Batch.of(samples))
    return not faults.met


class _ChannelsLastFaults(TorchFunctionMode):
    """Watches a forward pass for calls that torch gets wrong on channels-last images."""

    met = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Its gradient is wrong on a lone image.
        if function is F.instance_norm:
            self.met = True
        # In torch 2.11 its backward pass crashes unless the input wants a gradient.
        if function is F.group_norm and not args[0].requires_grad:
            self.met = True
        if function is F.conv2d:
            named = dict(zip(("input", "weight", "bias", "stride"), args, strict=False)) | (kwargs or {})
            if crashes_channels_last(named["weight"], named.get("stride", 1)):
                self.met = True
        return function(*args, **(kwargs or {}))


def _first(count: int, samples: Fields) -> Batch:
    return Batch.of(take(samples, slice(count)))


def _outliers(engine: Engine, start: Rows, samples: Fields) -> Tensor:
    """Inputs for filler. An outlier shows even through the largest value of a batch."""
    inputs = samples["x"]
    if not inputs.is_floating_point():
        return inputs
    outliers = 3 * inputs + 1
    if hasattr(engine.layout.forward.task.loss, "each_sample"):
        return outliers
    # A user's loss may take inputs only from the data's own range, as an autoencoder's does.
    with suppress(Exception):
        if _step(engine, start, _filled_up(2, samples, outliers)).grad.isfinite().all():
            return outliers
    return inputs.amax(0).expand_as(inputs)


def _filled_up(count: int, samples: Fields, outliers: Tensor) -> Batch:
    """So many real samples, and one of filler."""
    fields = _first(count + 1, samples).fields
    fields["x"][:, count] = outliers[count]
    return Batch(fields, torch.arange(count + 1, device=outliers.device)[None] < count)


def _masking_suffices(
    engine: Engine, start: Rows, untrained: Rows, samples: Fields, outliers: Tensor
) -> bool:
    """Whether filler changes nothing in a step once BatchNorm leaves it out."""
    size = 3
    batch = _filled_up(size, samples, outliers)
    try:
        with _MaskedBatchNorm(_as_outlier):
            filled = _step(engine, start, batch)
        with _MaskedBatchNorm(_as_zeros):
            zeroed = _step(engine, untrained, batch)
    except NotImplementedError:
        return False
    short = _step(engine, start, _first(size, samples))
    found = engine.layout.views(filled.rows)
    expected = engine.layout.views(short.rows)
    buffers = [pair for kind in STATISTICS for pair in zip(found[kind], expected[kind], strict=True)]
    return (
        bool(zeroed.grad.isfinite().all())
        and _is_close(filled.logits[:, :size], short.logits)
        and _is_close(filled.grad, short.grad, _FLIPPED_RELU)
        and all(torch.allclose(ours, theirs, rtol=_ROUNDING, atol=1e-6) for ours, theirs in buffers)
    )


class _MaskedBatchNorm(TorchFunctionMode):
    """Gives the plain engine the tuned one's BatchNorm, for a batch whose last sample is filler.

    The tuned engine itself would compile its kernels for a CPU, which a run on a GPU has no use for.
    """

    def __init__(self, change_filler: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change_filler = change_filler

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        masked = filler.current()
        if function is not F.batch_norm or masked is None:
            return function(*args, **(kwargs or {}))
        output = masked.batch_norm(*args, **(kwargs or {}))
        return self._change_filler(output)


def _as_outlier(output: Tensor) -> Tensor:
    """Filler comes out as an average sample, which would hide from later layers that take an extreme."""
    outliers = torch.zeros_like(output)
    wave = torch.arange(output[-1].numel(), device=output.device).sin().view_as(output[-1])
    outliers[-1] = 3 * output.detach().abs().max() * wave
    return output + outliers


def _as_zeros(output: Tensor) -> Tensor:
    """Filler comes out as the layer's bias, often zero, where a later norm or root has no finite gradient."""
    kept = torch.ones_like(output)
    kept[-1] = 0
    return output * kept


def _takes_one_sample(engine: Engine, start: Rows, samples: Fields, width: int) -> bool:
    for training in (True, False):
        engine.layout.set_training(training)
        try:
            if _compared(engine, start, _first(1, samples)).shape != (1, 1, width):
                return False
        except Exception:
            return False
    return True


def _step(engine: Engine, start: Rows, batch: Batch) -> _Step:
    layout = engine.layout
    rows = cloned(start)
    grad = torch.empty_like(rows["weights"])
    into = [slot.view(grad) for slot in layout.slots["weights"]]
    layout.set_training(True)
    before = random_state(layout.device)
    with NoDropout():
        outcome = engine.gradient(layout.views(rows), batch.clone(), into)
        is_random = random_state(layout.device) != before
        logits = layout.forward.compared(outcome.output, batch)
    return _Step(logits, grad, rows, outcome.untouched, is_random)


def _evaluate(engine: Engine, start: Rows, batch: Batch) -> Tensor:
    engine.layout.set_training(False)
    with reseeded(0), NoDropout():
        return _compared(engine, start, batch)


def _compared(engine: Engine, start: Rows, batch: Batch) -> Tensor:
    layout = engine.layout
    return layout.forward.compared(engine.output(layout.views(start), batch), batch)


def _is_close(found: Tensor, expected: Tensor, tolerance: float = _ROUNDING) -> bool:
    return bool(torch.dist(found, expected) <= tolerance * expected.norm())
