"""What a model changes as it runs, beyond its weights and ordinary buffers.

One module serves all of a worker's clients. So each such value is one of three things: carried in every
client's rows, scratch that no later pass depends on, or a reason to refuse the model.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.adapter.forward import Forward
from fedsim.adapter.frozen import is_base
from fedsim.adapter.repeatable import NoDropout, nudge
from fedsim.adapter.snapshot import Place, Snapshot, same
from fedsim.errors import BadInput, require
from fedsim.tasks.batch import take
from fedsim.tasks.task import Fields
from fedsim.util.seeding import reseeded

_ROUNDING = 1e-5
"""A GPU may add in any order, so two equal passes can differ by this much."""
_MANY_STEPS = 10**6
_WAY_OUT = "Keep it in a finite buffer of fixed shape (`register_buffer`), or do not change it"


class HiddenState:
    """Finds out by running the model, and leaves it as it was. Raises `BadInput` for what cannot be kept."""

    def __init__(self, forward: Forward, samples: Fields) -> None:
        self._forward = forward
        self._first = take(samples, slice(4))
        self._second = take(samples, slice(4, None))
        start = Snapshot(forward.module)
        self._start = start
        usual = {id(place.get()) for place in start.places.values() if _is_usual(place)}
        self._tracked = {name for name, value in start.values.items() if id(value) in usual}
        self._changed: dict[str, Any] = {}
        """The latest value of each untracked thing that has been seen to change."""
        self._refuse_hooks_on_accumulation()
        try:
            carried = self._study()
        finally:
            start.restore()
        self.carried = [start.places[name] for name in carried]
        """What clients must keep, beside the usual tensors."""
        may_change = self._tracked | self._changed.keys()
        self._constants = [
            place for name, place in start.places.items() if name not in may_change and _is_watched(place)
        ]
        del self._start, self._changed

    @cached_property
    def _after_first_step(self) -> list[tuple[Place, Any, object]]:
        """Not from the start, since the workers may first copy each other's constants."""
        return [(place, place.get(), _stamp(place.get())) for place in self._constants]

    def require_unchanged(self) -> None:
        """For what a model changes only at some step, or on some input. It reads no tensor's values."""
        for place, value, stamp in self._after_first_step:
            now = place.get()
            replaced = now is not value and not same(now, value)
            if replaced or _stamp(value) != stamp:
                raise BadInput(f"the model has changed {place.name}, which all clients share. {_WAY_OUT}")

    def _study(self) -> list[str]:
        start = self._start
        module = self._forward.module
        self._run(self._first, step=0)
        self._run(take(self._second, slice(1, None)), step=1)
        self._note_changes()
        for name, weight in module.named_parameters():
            require(
                name not in self._tracked or weight is start.values[name],
                f"the model replaces its weight {name} as it runs; change `{name}.data` instead",
            )
        early = set(self._changed)
        if self._skip_ahead(self._tracked | early):
            with suppress(Exception):  # A counter may be an index, which is now far out of range.
                self._run(self._first, step=2)
                self._note_changes()
        if not self._changed:
            return []
        possible = [name for name in self._changed if self._can_carry(name)]
        saved = module.state_dict().keys()
        carried = [name for name in possible if name in saved or name not in early]
        if self._remembered(carried):
            carried = possible
            left = self._remembered(carried)
            require(
                not left,
                f"the model keeps {', '.join(left[:3])} from one batch to the next, and all clients would "
                f"share it. {_WAY_OUT}",
            )
        self._require_saved([name for name in carried if name not in saved])
        return carried

    def _run(self, fields: Fields, step: int) -> list[Tensor]:
        """The logits of a training pass, with its backward pass, and of an evaluation."""
        forward = self._forward
        weights = [weight for weight in forward.module.parameters() if weight.requires_grad]
        nudge(weights, step)
        forward.set_training(True)
        with reseeded(step), NoDropout(), torch.enable_grad():
            logits = forward.logits(fields)
            require(logits.requires_grad, "the model's output does not depend on any trainable weight")
            torch.autograd.grad(logits[:, -1].sum(), weights, allow_unused=True)
        return [logits.detach(), self._evaluate(fields)]

    @torch.no_grad()
    def _evaluate(self, fields: Fields) -> Tensor:
        self._forward.set_training(False)
        with reseeded(0), NoDropout():
            return self._forward.logits(fields)

    def _note_changes(self) -> None:
        now = Snapshot(self._forward.module)
        for name in self._start.differences(now):
            if name not in self._tracked:
                self._changed[name] = now.values.get(name)

    @torch.no_grad()
    def _skip_ahead(self, names: Collection[str]) -> bool:
        """Set the step counters among these as they would be late in a run. Returns whether there are any."""
        found = False
        for name in self._start.places.keys() & names:
            place = self._start.places[name]
            if place.module is None or place.key == "num_batches_tracked" or not _is_number(place.get()):
                continue
            first = self._start.content(name)
            now = place.get()
            if _is_number(first) and not isinstance(now, nn.Parameter) and now != first:
                place.holder[place.key] = first + _MANY_STEPS * (now - first)
                found = True
        return found

    def _can_carry(self, name: str) -> bool:
        place = self._start.places.get(name)
        if place is None or place.module is None or isinstance(place.holder, tuple):
            return False
        first = self._start.content(name)
        last = self._changed[name]
        if isinstance(first, int | float) and isinstance(last, int | float):
            return abs(first) < float("inf") and type(last) is type(first)
        if not isinstance(first, Tensor) or not isinstance(last, Tensor) or last.requires_grad:
            return False
        return (first.shape, first.dtype) == (last.shape, last.dtype) and bool(first.isfinite().all())

    def _remembered(self, carried: list[str]) -> list[str]:
        """What one client's pass leaves behind for the next client's, if only these are carried."""
        start = self._start
        module = self._forward.module
        start.restore()
        alone = self._run(self._first, step=0)
        after_alone = Snapshot(module)
        start.restore()
        self._run(self._second, step=1)
        start.restore_only([*self._tracked, *carried])
        second = self._run(self._first, step=0)
        differing = after_alone.differences(Snapshot(module), _ROUNDING)
        left = [name for name in differing if name not in self._tracked and name not in carried]
        if all(same(one, other, _ROUNDING) for one, other in zip(alone, second, strict=True)):
            return left
        suspects = [name for name in self._changed if name not in carried]
        return left or suspects or carried

    def _require_saved(self, unsaved: list[str]) -> None:
        """Evaluation must not read what `model.pt` lacks, or that file would score otherwise than the run."""
        for name in unsaved:
            self._start.restore()
            self._run(self._first, step=0)
            trained = Snapshot(self._forward.module)
            found = [self._evaluate(self._second)]
            trained.restore()
            self._start.restore_only([name])
            found.append(self._evaluate(self._second))
            trained.restore()
            self._skip_ahead([name])
            with suppress(IndexError):
                found.append(self._evaluate(self._second))
            require(
                all(same(found[0], logits, _ROUNDING) for logits in found),
                f"the model changes {name} in training and reads it in evaluation, but model.pt would not "
                "hold it. Keep it in a persistent buffer (`register_buffer`)",
            )

    def _refuse_hooks_on_accumulation(self) -> None:
        for name, weight in self._forward.module.named_parameters():
            require(
                not weight._post_accumulate_grad_hooks,
                f"{name} has a hook on its accumulated gradient, which fedsim never stores there; "
                "use `register_hook`, which can change the gradient too",
            )


def usual_kind(module: nn.Module, holder: Any, key: Any) -> str | None:
    """The kind of row that holds this value of a module, whether or not it is seen to change."""
    value = holder[key]
    if holder is module._parameters:
        return "weights" if value is not None and value.requires_grad else None
    if holder is not module._buffers or value is None or key in module._non_persistent_buffers_set:
        return None
    if is_base(value):
        return None
    if value.dtype == torch.int64:
        return "counters"
    # Masks hold booleans or infinities, and have no mean.
    return "buffers" if value.is_floating_point() and value.isfinite().all() else None


def _is_usual(place: Place) -> bool:
    return place.module is not None and usual_kind(place.module, place.holder, place.key) is not None


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.dtype != torch.bool
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_watched(place: Place) -> bool:
    return place.module is not None and isinstance(place.get(), Tensor | int | float)


def _stamp(value: Any) -> tuple[int, bool] | None:
    return (value._version, value.requires_grad) if isinstance(value, Tensor) else None
