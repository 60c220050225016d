"""The way from `send` to `update`: waves add their messages, and every worker gets the same aggregate."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.exchange.aggregation import AggregateHook, Aggregation
from fedsim.exchange.collectives import Group
from fedsim.exchange.held import HeldMessages
from fedsim.exchange.sums import Sum
from fedsim.exchange.uplink import Uplink, When
from fedsim.state.wave import Wave
from fedsim.util import usercode
from fedsim.util.seeding import secret_stream
from fedsim.util.tensors import upload


@dataclass(frozen=True)
class Reducer:
    """What all of a run's sums over the workers have in common."""

    group: Group
    like: Tensor
    """Gives the device and the type."""
    exact: bool

    def sum(self, size: int) -> Sum:
        return Sum(size, self.like, self.group, self.exact)


class Exchange:
    """Aggregates one kind of message, once at a time: `clear`, `add` each wave, `start`, and `take`.

    It owns the buffer that is summed. Local steps never touch that, so a sum may run behind them.
    """

    def __init__(
        self, reducer: Reducer, uplink: Uplink, noise: float, secret: str, hook: AggregateHook | None = None
    ) -> None:
        """`noise` is the standard deviation of the privacy noise on the mean, and `secret` its seed."""
        self.uplink = uplink
        self.layout = uplink.layout
        self.sum = reducer.sum(self.layout.length)
        self.reducer = reducer
        self._noise = noise
        self._secret = secret
        self.started = When(0)
        """When the latest sum was started."""
        self._aggregation = Aggregation(uplink, reducer.group, hook)
        self._held = None
        if uplink.holds_messages:
            # Where the columns are cut changes the rounding of distances, so an exact run does not cut them.
            whole = reducer.exact or usercode.is_reference(uplink.settings.aggregate)
            self._held = HeldMessages(self.layout, reducer.group, reducer.like, whole)
        self._running = False
        self._aggregate: Tensor | None = None

    def another(self, uplink: Uplink) -> "Exchange":
        """One for other messages, under the same stages."""
        return Exchange(self.reducer, uplink, self._noise, self._secret)

    def clear(self) -> None:
        assert self.wait() is None, "an order must call `update` before it sends the next messages"
        self.sum.total.zero_()

    def add(self, wave: Wave, message: Message, when: When) -> None:
        pieces = self.transmit(wave, message, when)
        self.add_pieces(wave.ids, wave.shares, wave.rows.table.shares[: len(wave)], pieces)

    def transmit(self, wave: Wave, message: Message, when: When) -> dict[int, Tensor]:
        """What reaches the server, as [n, m] pieces under their first columns in the flat message."""
        parts = wave.views.parts
        entries = self.uplink.transmit(message, wave.ids, parts, when)
        pieces = {self.layout.spans[name].start: rows for name, rows in entries.items()}
        changes = self.uplink.transmit_statistics(wave.ids, parts, when)
        if changes is not None:
            pieces[self.layout.entries_length] = changes
        return pieces

    def add_pieces(
        self, clients: np.ndarray, shares: np.ndarray, shares_on_device: Tensor, pieces: dict[int, Tensor]
    ) -> None:
        if self._held:
            self._held.add(clients, shares, list(pieces.values()))
        else:
            for start, rows in pieces.items():
                self.sum.add(rows, shares_on_device, start)

    def start(self, when: When) -> None:
        """Begin the sum over the workers."""
        self.started = when
        like = self.reducer.like
        inbox = self._held.deliver() if self._held else None
        if inbox:
            for start, values in self._aggregation.pieces(inbox, when):
                self.sum.add(values[None], like.new_ones(1, dtype=torch.float64), start)
        if self._noise and self.reducer.group.rank == 0:
            # Not torch's generator: on a CPU it keeps 32 bits of a seed, few enough to try them all.
            random = secret_stream(self._secret, "noise", *when)
            noise = random.standard_normal((1, self.layout.entries_length), "float32")
            scale = like.new_full((1,), self._noise, dtype=torch.float64)
            self.sum.add(upload(noise, like.device, like.dtype), scale)
        self.sum.start()
        self._running = True

    def wait(self) -> Tensor | None:
        """The flat aggregate that was started and has not been taken, if there is one."""
        if self._running:
            self._aggregate = self.sum.wait()
            self._running = False
        return self._aggregate

    def take(self) -> Tensor | None:
        """As `wait`, and the exchange is then free for the next one."""
        aggregate = self.wait()
        self._aggregate = None
        if aggregate is not None and self.uplink.settings.clips_around_center:
            self.uplink.center.copy_(aggregate[: self.layout.entries_length])
        return aggregate

    def restore(self, aggregate: Tensor, started: When) -> None:
        """Hold what `wait` gave when a checkpoint was written."""
        self.started = started
        if self.reducer.exact:
            self._aggregate = aggregate.to(self.reducer.like.device, copy=True)
        else:
            self._aggregate = self.sum.total.copy_(aggregate)
