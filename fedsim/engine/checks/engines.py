"""Whether each engine trains a model as ordinary PyTorch does."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from torch.autograd.graph import disable_saved_tensors_hooks

from fedsim.adapter.snapshot import Snapshot, undone
from fedsim.engine.checks.compare import FP32, first_difference
from fedsim.engine.checks.reference import Reference, Result, Step, StepShape, repeat
from fedsim.engine.engines import Engine, Plain, Tuned
from fedsim.engine.streams import SideBySide
from fedsim.errors import BadInput
from fedsim.state.layout import Layout


def side_by_side(engine: Engine, steps: list[Step]) -> list[tuple[Result, Result]]:
    """The engine's result and ordinary PyTorch's for each step. An engine with waves takes them in pairs."""
    wave = 1 if engine.name == "plain" or steps[-1].is_random else 2
    found = [
        result for low in range(0, len(steps), wave) for result in repeat(engine, steps[low : low + wave])
    ]
    return [(result, step.result) for result, step in zip(found, steps, strict=True)]


def why_not_tuned(
    reference: Reference, batches: Sequence[StepShape], kind: type[Tuned] = Tuned
) -> str | None:
    """None if this stacked engine serves the model. One that fails in ordinary PyTorch is `BadInput`."""
    layout = reference.layout
    for slot in layout.slots["weights"]:
        if slot.get()._backward_hooks:
            return f"{slot.names[0]} has a gradient hook"
    engine = kind(layout, bf16=False)
    for batch in batches:
        steps = reference.steps(batch)
        # Clients in a wave would share such numbers, and a CUDA graph would repeat those of the host.
        if reference.is_random:
            return "it draws random numbers outside dropout layers"
        # A `Function` takes a stand-in for a constant, and would lose that path's gradient.
        if reference.has_own_backward:
            return "it has an autograd function or a backward hook of its own"
        try:
            # Checkpointing finds no device in a stand-in, and on a GPU would redraw its dropout masks.
            with (
                undone(reference.layout.module),
                _own_weights_spoiled(layout),
                warnings.catch_warnings(action="ignore"),
                disable_saved_tensors_hooks("it uses checkpointing"),
            ):
                pairs = side_by_side(engine, steps)
                if reference.has_dropout and batch == batches[0]:
                    # It must at least run.
                    repeat(engine, steps[:2], nullcontext())
        except Exception as error:
            return f"it cannot batch this model ({first_line(error)})"
        difference = _difference(pairs, batch)
        if difference:
            return difference
    return None


def faithful_plain(reference: Reference, batches: Sequence[StepShape], channels_last: bool) -> Plain:
    """The plain engine, in a memory order in which it equals ordinary PyTorch. Else raises `BadInput`."""
    layout = reference.layout
    if channels_last:
        engine = Plain(layout, bf16=False)
        try:
            if _why_not(engine, reference, batches) is None:
                return engine
        except RuntimeError:
            pass  # The default order may serve. If not, its error is the one to show.
    engine = Plain(layout, bf16=False, channels_last=False)
    reason = _why_not(engine, reference, batches)
    if reason is None:
        return engine
    raise BadInput(
        f"fedsim cannot train this model as PyTorch would: {reason}. The model must depend only on its "
        "input, weights and buffers, and `train()` and `eval()` must not copy or change its weights"
    )


def why_not_side_by_side(
    engine: SideBySide, reference: Reference, batches: Sequence[StepShape]
) -> str | None:
    """None if clients may take their ordinary steps at the same time, on the one module."""
    module = engine.layout.module
    for batch in batches:
        steps = reference.steps(batch)
        before = Snapshot(module)
        try:
            pairs = side_by_side(engine, steps)
            # Clients in turn can share scratch, such as a cached mask. Side by side they would race for it.
            scratch = before.differences(Snapshot(module))
        except Exception as error:
            return f"it fails ({first_line(error)})"
        finally:
            before.restore()
        reason = f"it writes to {scratch[0]}, which clients share" if scratch else _difference(pairs, batch)
        if reason:
            return reason
    return None


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:120]


def _why_not(engine: Plain, reference: Reference, batches: Sequence[StepShape]) -> str | None:
    for batch in batches:
        steps = reference.steps(batch)
        with undone(reference.layout.module):
            difference = _difference(side_by_side(engine, steps), batch)
        if difference:
            return difference
    return None


def _difference(pairs: list[tuple[Result, Result]], batch: StepShape) -> str | None:
    for found, expected in pairs:
        difference = first_difference(found, expected, FP32)
        if difference:
            return f"{difference} on a batch of {batch.size}"
    return None


@contextmanager
def _own_weights_spoiled(layout: Layout) -> Iterator[None]:
    """A model that reaches a weight through a list or a closure misses the stand-in. Let that show."""
    weights = [slot.get() for slot in layout.slots["weights"]]
    held = [weight.data for weight in weights]
    for weight in weights:
        weight.data = weight.new_full((), float("nan")).expand_as(weight)
    try:
        yield
    finally:
        for weight, data in zip(weights, held, strict=True):
            weight.data = data
