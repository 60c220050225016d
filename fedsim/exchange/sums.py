"""A running weighted sum of clients' rows, which is then added up over the workers."""

import torch
import torch.distributed as dist
from torch import Tensor

from fedsim.exchange.collectives import Channel

# Integer sums do not depend on their order. These resolve 1e-12 and hold a mean of values up to 4e6.
_UNIT = 2.0**40
_LARGEST = 2.0**22


class Sum:
    """Owns one buffer, which never moves. With `exact`, its bits do not depend on where clients are."""

    def __init__(self, size: int, like: Tensor, channel: Channel, exact: bool) -> None:
        self._dtype = like.dtype
        self._channel = channel
        self._exact = exact
        # An exact sum has one more entry, which counts the rows that it could not hold.
        self.total = like.new_zeros(size + 1, dtype=torch.int64) if exact else like.new_zeros(size)
        self._work: dist.Work | None = None

    def add(self, rows: Tensor, shares: Tensor, start: int = 0) -> None:
        """Add [n, m] rows, times their [n] float64 shares, to the m entries from `start`."""
        total = self.total[start : start + rows.shape[1]]
        if self._exact:
            self.total[-1] += ~(rows.abs() < _LARGEST).all()
            for row, share in zip(rows, shares, strict=True):
                total += row.to(torch.float64, copy=True).mul_(share * _UNIT).round_().long()
        elif len(rows) > 1:
            total.addmv_(rows.T, shares.to(rows.dtype))
        elif rows.is_cpu:
            total.add_(rows[0], alpha=float(shares[0]))
        else:
            total.addcmul_(rows[0], shares.to(rows.dtype))

    def start(self) -> None:
        """Begin to add it up over the workers. Nothing may be added until `wait` has returned."""
        self._work = self._channel.start_sum(self.total)

    def wait(self) -> Tensor:
        """The sum that was started."""
        self._channel.finish(self._work)
        self._work = None
        if not self._exact:
            return self.total
        values = (self.total[:-1].double() / _UNIT).to(self._dtype)
        return values.masked_fill_(self.total[-1] > 0, torch.nan)

    def over_workers(self) -> Tensor:
        self.start()
        return self.wait()
