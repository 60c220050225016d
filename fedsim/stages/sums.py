"""A running weighted sum of clients' rows, which is then added up over the workers."""

import numpy as np
import torch
from torch import Tensor

from fedsim.collectives import Channel
from fedsim.training.inputs import upload

# Integer sums do not depend on their order. These resolve 1e-12 and hold a mean of values up to 4e6.
_UNIT, _LARGEST = 2.0**40, 2.0**22


class Sum:
    """With `exact`, the result has the same bits however the clients are spread over workers."""

    def __init__(self, size: int, like: Tensor, channel: Channel, exact: bool) -> None:
        self._dtype, self._channel, self._exact = like.dtype, channel, exact
        # An exact sum's last entry counts the rows that it could not hold.
        self._total = like.new_zeros(size + exact, dtype=torch.int64 if exact else like.dtype)
        self._work: torch.distributed.Work | None = None

    def add(self, rows: Tensor, shares: np.ndarray, start: int = 0) -> None:
        """Add [n, m] rows to the m entries from `start`."""
        total = self._total[start : start + rows.shape[1]]
        if self._exact:
            self._total[-1] += ~(rows.abs() < _LARGEST).all()
            for row, share in zip(rows, shares.tolist(), strict=True):
                total += row.to(torch.float64, copy=True).mul_(share * _UNIT).round_().long()
        elif len(rows) == 1:
            total.add_(rows[0], alpha=float(shares[0]))
        else:
            total.addmv_(rows.T, upload(shares, rows.device, rows.dtype))

    def launch(self) -> None:
        self._work = self._channel.start_sum(self._total)

    def result(self) -> Tensor:
        """Wait for the sum over the workers, launching it first if need be."""
        self._channel.finish(self._work or self._channel.start_sum(self._total))
        if not self._exact:
            return self._total
        return (
            (self._total[:-1].double() / _UNIT).to(self._dtype).masked_fill_(self._total[-1] > 0, torch.nan)
        )
