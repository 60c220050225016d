"""Comparing a graph's first replay with an eager run of the same work, on the user's own GPU."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fedsim.util.tensors import Rows, cloned, copy_rows

# Both run the same kernels, so only those that add in any order can differ. Doing nothing is 100% off.
_LIMIT = 0.05
# A bias before BatchNorm has a gradient of pure rounding, far below the rest of its row.
_NEGLIGIBLE = 1e-3


def check_replay(
    work: Callable[[], None], replay: Callable[[], None], written: Rows, weights: Mapping[str, slice]
) -> str | None:
    """Run both from one start, and return what is wrong with the replay, if anything.

    Either way `written` ends as the eager run left it, so the work has been done once. Rows that are as long
    as the model's `weights` are compared for each of those by itself.
    """
    try:
        start = cloned(written)
        eager = cloned(written)
    except torch.OutOfMemoryError:
        work()
        return "there is no memory to compare a replay with an eager step"
    random_start = torch.cuda.get_rng_state()
    work()
    copy_rows(written, into=eager)
    random_end = torch.cuda.get_rng_state()

    copy_rows(start, into=written)
    torch.cuda.set_rng_state(random_start)
    replay()
    faults = [_compare(key, start[key], eager[key], written[key], weights) for key in written]

    copy_rows(eager, into=written)
    torch.cuda.set_rng_state(random_end)
    return next(filter(None, faults), None)


def _compare(
    key: str, start: Tensor, eager: Tensor, replayed: Tensor, weights: Mapping[str, slice]
) -> str | None:
    """Measure each tensor's error against how far the eager run moved it."""
    if torch.equal(eager, replayed) or not eager.isfinite().all():
        return None
    # Flat sums and counters are one row. Integers are compared as fractions.
    dtype = eager.dtype if eager.is_floating_point() else torch.float64
    moves = torch.atleast_2d((eager - start.nan_to_num()).to(dtype)).flatten(1)
    errors = torch.atleast_2d((replayed - eager).to(dtype)).flatten(1)
    spans = {key: slice(None)}
    if moves.shape[1] == max(span.stop for span in weights.values()):
        spans = {f"{key} of {name}": span for name, span in weights.items()}
    floor = _NEGLIGIBLE * _root_mean_square(moves)
    for name, span in spans.items():
        error = _root_mean_square(errors[:, span])
        if not error <= _LIMIT * _root_mean_square(moves[:, span]) + floor:
            return f"the first replay of a graph differs from an eager run in the {name}"
    return None


def _root_mean_square(values: Tensor) -> float:
    return float(values.norm()) / max(1, values.numel()) ** 0.5
