"""Comparing a graph's first replay with an eager step, on the user's own GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.training.layout import Rows, cloned

# Both run the same kernels, so only those that add in any order can differ. Doing nothing is 100% off.
_LIMIT = 0.05
# A bias before BatchNorm has a gradient of pure rounding, far below the rest of its row.
_NEGLIGIBLE = 1e-3


class Step(NamedTuple):
    """One local step of some clients."""

    take: Callable[[], None]
    written: Callable[[], Rows]
    """All the rows that it may change."""
    tensors: dict[str, slice]
    """The columns of each of the model's tensors, in rows that are laid out as the weights are."""


def check_replay(step: Step, replay: Callable[[], None]) -> str | None:
    """Take the step both ways from one start, and return what is wrong with the replay, if anything.

    Either way the rows end as the eager step left them, so the step has been taken once.
    """
    rows = step.written()
    try:
        start = cloned(rows)
        eager = cloned(rows)
    except torch.OutOfMemoryError:
        step.take()
        return "there is no memory to compare a replay with an eager step"
    random_start = torch.cuda.get_rng_state()
    step.take()
    _copy(rows, into=eager)
    random_end = torch.cuda.get_rng_state()

    _copy(start, into=rows)
    torch.cuda.set_rng_state(random_start)
    replay()
    faults = [_compare(key, start[key], eager[key], rows[key], step.tensors) for key in rows]

    _copy(eager, into=rows)
    torch.cuda.set_rng_state(random_end)
    return next(filter(None, faults), None)


def _copy(rows: Rows, into: Rows) -> None:
    for key, row in rows.items():
        into[key].copy_(row)


def _compare(
    key: str, start: Tensor, eager: Tensor, replayed: Tensor, tensors: dict[str, slice]
) -> str | None:
    """Measure each tensor's error against how far the eager step moved it."""
    if torch.equal(eager, replayed) or not eager.isfinite().all():
        return None
    moves = (eager.double() - start.double()).reshape(len(start), -1)
    errors = (replayed.double() - eager.double()).reshape(len(start), -1)
    is_like_weights = moves.shape[1] == max(span.stop for span in tensors.values())
    spans = {f"{key} of {name}": span for name, span in tensors.items()} if is_like_weights else {}
    floor = _NEGLIGIBLE * _root_mean_square(moves)
    for name, span in (spans or {key: slice(None)}).items():
        error = _root_mean_square(errors[:, span])
        if not error <= _LIMIT * _root_mean_square(moves[:, span]) + floor:
            return f"the first replay of a graph differs from an eager step in the {name}"
    return None


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().sum() / max(1, values.numel())) ** 0.5
