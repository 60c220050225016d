"""Figures that are gathered while clients train, and kept on the device until someone needs them."""

import math

import numpy as np
import torch
from torch import Tensor

from fedsim.exchange.collectives import Group
from fedsim.exchange.exchange import Reducer
from fedsim.runs.history import SCORE_UNIT, mean_scores
from fedsim.state.wave import Wave
from fedsim.util.tensors import Rows

_DIGIT = 2**32
_DIGITS = 32
"""A total is a whole number with so many digits, since no type of torch's is wide enough for it."""
_NEVER = 2**62
_CPU_BLOCK = 2**16
"""So many differences stay in the cache between their three uses."""
_GPU_BLOCK = 2**24


class TrainMetrics:
    """One worker's training scores, and the first round with a value that is not finite.

    Its tensors never move, and only `peek` and `collect` make the host wait for them.
    """

    def __init__(self, names: tuple[str, ...], device: torch.device, rounds_finished: int) -> None:
        self._names = names
        self._totals = torch.zeros(len(names), _DIGITS + 1, dtype=torch.int64, device=device)
        scales = [SCORE_UNIT / _DIGIT**place for place in range(_DIGITS)]
        # Times 0, only what is not finite leaves a trace. So the last place counts such scores.
        self._scales = torch.tensor([*scales, 0], dtype=torch.float64, device=device)
        self._this_round = torch.zeros_like(self._totals)
        self._latest = torch.full((len(names),), torch.nan, dtype=torch.float64, device=device)
        self._round_number = torch.tensor(rounds_finished + 1, device=device)
        self._failed = torch.tensor(_NEVER, device=device)
        self.latest_samples = 1
        """The samples behind the scores that were added last."""

    def tensors(self) -> Rows:
        return {
            "training totals": self._totals,
            "round's totals": self._this_round,
            "latest scores": self._latest,
            "round's number": self._round_number,
            "first failure": self._failed,
        }

    def add(self, scores: Tensor) -> None:
        """Add [client, score] sums to the round in progress."""
        torch.sum(scores, 0, out=self._latest)
        scaled = scores[..., None] * self._scales
        self.check_finite(scaled[:, 0])
        self._this_round += scaled.nan_to_num_(1, 1, 1).fmod_(_DIGIT).long().sum(0)

    def check_finite(self, values: Tensor) -> None:
        first = torch.minimum(self._failed, self._round_number)
        self._failed.copy_(torch.where(values.sum().isfinite(), self._failed, first))

    def end_round(self) -> None:
        self._totals += self._this_round
        self._this_round.zero_()
        self._round_number += 1

    def peek(self) -> tuple[dict[str, float], bool]:
        """The latest wave's mean scores, and whether this worker has seen a failure."""
        *sums, failed = torch.cat([self._latest, self._failed[None]]).tolist()
        means = mean_scores(dict(zip(self._names, sums, strict=True)), self.latest_samples)
        return {name: math.nan if mean is None else mean for name, mean in means.items()}, failed != _NEVER

    def collect(self, group: Group) -> tuple[dict[str, float], int | None]:
        """All workers' totals since the last call, in fixed point, and the first round that failed."""
        table = torch.zeros(group.size, self._totals.numel() + 1, dtype=torch.int64)
        table[group.rank] = torch.cat([self._totals.flatten(), self._failed[None]])
        self._totals.zero_()
        table = group.sum_on_host(table)
        sums = table[:, :-1].sum(0).view(self._totals.shape).tolist()
        totals = {name: _whole_number(digits) for name, digits in zip(self._names, sums, strict=True)}
        failed = int(table[:, -1].min())
        return totals, None if failed == _NEVER else failed


def _whole_number(places: list[int]) -> float:
    *digits, not_finite = places
    return math.nan if not_finite else sum(digit * _DIGIT**place for place, digit in enumerate(digits))


class Drift:
    """The root mean square distance of the clients' models from their mean, before they are averaged."""

    def __init__(self, reducer: Reducer, origin: Tensor) -> None:
        # Measured from the server's model, so that the two sums below do not cancel to rounding.
        self._origin = origin
        self._group = reducer.group
        self._mean = reducer.sum(len(origin))
        self._squares: list[Tensor] = []

    def add(self, wave: Wave) -> None:
        x = wave.views.clients.x
        shares = wave.rows.table.shares[: len(wave)]
        squares = x.new_zeros(len(x), dtype=torch.float64)
        block = max((_CPU_BLOCK if x.is_cpu else _GPU_BLOCK) // len(x), 4096)
        for start in range(0, x.shape[1], block):
            offsets = x[:, start : start + block] - self._origin[start : start + block]
            self._mean.add(offsets, shares, start)
            squares += offsets.square_().sum(1)
        self._squares.append(squares * shares)

    def result(self) -> float:
        mean = self._mean.over_workers()
        with self._group.reading_device():
            own = [value for squares in self._squares for value in squares.tolist()]
        # Sorted, so that the sum does not depend on where the clients are.
        squares = sorted(value for theirs in self._group.all_gather(own) for value in theirs)
        if len(squares) < 2:
            return 0.0
        return float(np.sqrt(max(sum(squares) - float(mean.square_().sum()), 0.0)))
