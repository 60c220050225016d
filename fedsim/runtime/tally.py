"""Figures that are gathered while clients train, and kept on the device until someone needs them."""

import numpy as np
import torch
from torch import Tensor

from fedsim.collectives import Group
from fedsim.stages.exchange import Reducer
from fedsim.training.inputs import upload

# In fixed point the total depends neither on the order of clients nor on where a run was resumed.
LOSS_UNIT = 2**20
_NEVER = 2**62
_CPU_BLOCK = 2**16
"""So many differences stay in the cache between their three uses."""


class Tally:
    """One worker's training loss and right answers, and the first round with a value that is not finite."""

    def __init__(self, device: torch.device) -> None:
        self._totals = torch.zeros(2, dtype=torch.int64, device=device)
        self._round = torch.zeros_like(self._totals)
        self._failed = torch.tensor(_NEVER, device=device)
        self._latest = torch.full((2,), torch.nan)
        self._units = torch.tensor([LOSS_UNIT, 1], device=device)

    def add(self, scores: Tensor, samples: int, number: int) -> None:
        """Add [client, 2] losses and right answers to the round in progress."""
        self._latest = scores.sum(0) / samples
        self.watch(scores, number)
        self._round += (scores * self._units).clamp_(max=2**48).round_().long().sum(0)

    def watch(self, values: Tensor, number: int) -> None:
        self._failed = torch.where(values.sum().isfinite(), self._failed, self._failed.clamp(max=number))

    def commit(self) -> None:
        self._totals += self._round
        self._round.zero_()

    def glance(self) -> tuple[float, float, bool]:
        """The latest wave's loss and accuracy, and whether this worker has seen a failure."""
        loss, right = self._latest.tolist()
        return loss, 100 * right, int(self._failed) != _NEVER

    def collect(self, group: Group) -> tuple[list[int], int | None]:
        """All workers' totals since the last call, and the first round that failed."""
        table = torch.zeros(group.size, 3, dtype=torch.int64)
        table[group.rank] = torch.cat([self._totals, self._failed[None]])
        self._totals.zero_()
        failed = int(group.sum_on_host(table)[:, 2].min())
        return table[:, :2].sum(0).tolist(), None if failed == _NEVER else failed


class Drift:
    """The root mean square distance of the clients' models from their mean, before they are averaged."""

    def __init__(self, reducer: Reducer, origin: Tensor) -> None:
        # Measured from the server's model, so that the two sums below do not cancel to rounding.
        self._origin, self._group = origin, reducer.group
        self._mean = reducer.sum(len(origin))
        self._squares: list[Tensor] = []

    def add(self, x: Tensor, shares: np.ndarray) -> None:
        squares = x.new_zeros(len(x), dtype=torch.float64)
        block = max(_CPU_BLOCK // len(x), 4096) if x.is_cpu else x.shape[1]
        for start in range(0, x.shape[1], block):
            offsets = x[:, start : start + block] - self._origin[start : start + block]
            self._mean.add(offsets, shares, start)
            squares += offsets.square_().sum(1)
        self._squares.append(squares * upload(shares, x.device))

    def result(self) -> float:
        mean = self._mean.result()
        own = [value for squares in self._squares for value in squares.tolist()]
        squares = sorted(value for theirs in self._group.everyones(own) for value in theirs)
        return max(sum(squares) - float(mean.square().sum()), 0.0) ** 0.5 if len(squares) > 1 else 0.0
