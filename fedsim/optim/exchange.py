"""The weighted mean of a flat message over the ranks."""

import weakref
import zlib
from collections import deque
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

from fedsim.errors import require
from fedsim.exchange.collectives import Channel

_CHECKSUM_BYTES = 4
# Were Gloo's thread the last to let go of a collective, it would need Python, which may be exiting.
_abandoned: deque[dist.Work] = deque(maxlen=1)


class Exchange:
    """One weighted mean at a time, which may run behind the next local steps.

    Each mean also confirms that all ranks started from the same weights, at no further collective.
    """

    def __init__(self, channel: Channel, samples: int, device: torch.device) -> None:
        self._channel = channel
        weight = torch.tensor([samples], dtype=torch.float64, device=device)
        self.share = float(weight / channel.sum(weight.clone()))
        """This rank's part in each mean."""
        self._checksum = [0] * _CHECKSUM_BYTES
        self._buffer: Tensor | None = None
        self._running: list[dist.Work | None] = []
        # This also runs when Python exits. A collective that ends during the shutdown aborts the process.
        weakref.finalize(self, _let_finish, self._running)

    def start(self, flat: Tensor) -> None:
        """Begin the mean of `flat`, in a buffer of its own, which local steps do not touch."""
        self._buffer = torch.cat([flat * self.share, flat.new_tensor(self._checksum)])
        self._running.append(self._channel.start_sum(self._buffer))

    def wait(self) -> Tensor | None:
        """The mean that was started and has not been taken, if there is one."""
        if self._buffer is not None and self._running:
            self._channel.finish(self._running.pop())
            total = self._buffer[-_CHECKSUM_BYTES:].tolist()
            self._buffer = self._buffer[:-_CHECKSUM_BYTES]
            require(
                total == [self._channel.size * byte for byte in self._checksum],
                "weights were loaded or initialised after the optimizer was made, and the ranks' models then "
                "differed. Make the optimizer afterwards, which gives every rank the weights of rank 0. "
                "To constrain weights at each step, do it between step() and average()",
            )
        return self._buffer

    def take(self) -> Tensor | None:
        """As `wait`, and the exchange is then empty."""
        mean = self.wait()
        self._buffer = None
        return mean

    def restart(self, weights: Tensor) -> None:
        """Drop any mean in flight, and expect every rank to have restarted from these weights."""
        self.take()
        checksum = zlib.crc32(weights.cpu().numpy().tobytes())
        self._checksum = list(checksum.to_bytes(_CHECKSUM_BYTES))

    def restore(self, mean: Tensor | None) -> None:
        """Hold a mean that `wait` gave when a checkpoint was saved."""
        self.wait()
        self._buffer = mean
        self._checksum = [0] * _CHECKSUM_BYTES


def _let_finish(running: list[dist.Work | None]) -> None:
    for work in filter(None, running):
        # Nothing will read this mean, so a peer that has gone already is no failure.
        with suppress(RuntimeError):
            work.wait()
        _abandoned.append(work)
