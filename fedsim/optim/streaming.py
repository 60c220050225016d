"""Streaming in a user's own loop: fragments leave and arrive between the steps of a round."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fedsim.algorithm import Algorithm
from fedsim.errors import require
from fedsim.exchange.message import MessageLayout
from fedsim.optim.client import RATE, Client
from fedsim.optim.exchange import Exchange
from fedsim.orders import Streaming
from fedsim.state.fragments import split
from fedsim.util.tensors import Rows


class StreamingClient(Client):
    """The `FragmentWorker` of one rank. Each fragment has its own exchange, so several can be in flight."""

    _order: Streaming

    def __init__(self, model: nn.Module, algorithm: Algorithm, samples: int | None, seed: int) -> None:
        super().__init__(model, algorithm, samples, seed)
        self._order.check_algorithm(algorithm, type(algorithm).__name__)
        count = self._order.fragments
        self._exchanges = [Exchange(self._channel, samples or 1, self.layout.device) for _ in range(count)]
        self._split()
        # These are tensors so that a checkpoint holds them.
        self._played = torch.tensor(0)
        """The steps of this round that the order has seen."""
        self._sent_in = torch.zeros(count, dtype=torch.int64)
        """The round in which each fragment was last sent."""
        self._rate_sums = torch.zeros(count, dtype=torch.float64)
        self._rate_counts = torch.zeros(count, dtype=torch.int64)
        """Of the steps since then."""
        self._until = 0

    def _split(self) -> None:
        self._fragments = split(self.layout, self.server, self._order.fragments)
        self._layouts = [MessageLayout(each.shapes | {RATE: torch.Size()}, {}) for each in self._fragments]

    def plan_rounds(self, tau: int, keep_momentum: bool) -> None:
        self._order.check_steps(tau)
        require(keep_momentum, "under streaming no step starts a rank anew; leave out keep_momentum=False")
        self.tau = tau
        self.pauses = self._order.pauses(tau)

    def restart(self) -> None:
        super().restart()
        for exchange in self._exchanges:
            exchange.restart(self.server.shared["weights"])
        self._split()

    def correct(self, rate: float) -> None:
        super().correct(rate)
        self._rate_sums += rate
        self._rate_counts += 1

    def pause(self, steps: int, latest_rate: float) -> None:
        self.layout.read(self._local)
        self._row.lr.fill_(latest_rate)
        self._play_until(steps)
        self.layout.write(self._local)

    def _play(self) -> None:
        """A round that ends early goes through the turns that it has not reached."""
        self._play_until(self.tau)
        self._played.zero_()

    def _play_until(self, steps: int) -> None:
        self._until = steps
        self._order.play(self)
        self._played.fill_(steps)

    def steps(self) -> Iterable[int]:
        """The user's loop has taken them already."""
        first = self.round_index * self.tau
        return [first + pause for pause in self.pauses if self._played < pause <= self._until]

    def start_fragment(self, fragment: int) -> None:
        # The rate travels too. It differs where a rank has skipped steps, and all servers must agree.
        steps = int(self._rate_counts[fragment])
        rate = float(self._rate_sums[fragment]) / steps if steps else self.hooks.server.lr
        message = self._fragments[fragment].send(self._row) | {RATE: self._grad.new_tensor(rate)}
        self._exchanges[fragment].start(self._layouts[fragment].pack(message, {}, self.layout.dtype))
        self._sent_in[fragment] = self.round_index
        self._rate_sums[fragment] = 0
        self._rate_counts[fragment] = 0

    def update_fragment(self, fragment: int) -> None:
        flat = self._exchanges[fragment].take()
        if flat is not None:
            mean = self._layouts[fragment].unpack(flat)
            rate = float(mean.pop(RATE))
            self._fragments[fragment].update(mean, rate, int(self._sent_in[fragment]))

    def blend(self, fragment: int, own_part: float) -> None:
        self._fragments[fragment].blend(self._row.x, own_part)

    def tensors(self, own: Rows) -> list[Rows]:
        progress = {
            "played": self._played,
            "sent in": self._sent_in,
            "rate sums": self._rate_sums,
            "rate counts": self._rate_counts,
        }
        return [*super().tensors(own), progress, *(fragment.own_state for fragment in self._fragments)]

    def in_flight(self) -> Any:
        return [exchange.wait() for exchange in self._exchanges]

    def resume(self, in_flight: Any) -> None:
        for exchange, mean in zip(self._exchanges, in_flight, strict=True):
            exchange.restore(None if mean is None else mean.to(self.layout.device, copy=True))
