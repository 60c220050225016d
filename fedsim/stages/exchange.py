"""One exchange: waves of clients add their messages, and every worker gets the same aggregate."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.collectives import Group
from fedsim.seeding import secret_stream
from fedsim.stages import robust
from fedsim.stages.sums import Sum
from fedsim.stages.uplink import Uplink
from fedsim.training.inputs import upload
from fedsim.training.layout import Rows


@dataclass(frozen=True)
class Reducer:
    """What all of a run's exchanges have in common."""

    group: Group
    like: Tensor
    """Gives the device and the type."""
    exact: bool
    noise: float
    """The standard deviation of the privacy noise on the mean."""

    def sum(self, size: int) -> Sum:
        return Sum(size, self.like, self.group, self.exact)


class Exchange:
    """The flat result is the aggregated message, then the plain mean of the statistics' changes."""

    def __init__(self, reducer: Reducer, uplink: Uplink, when: tuple[int, int], statistics: int) -> None:
        self._reducer, self._uplink, self._when = reducer, uplink, when
        self._sum = reducer.sum(uplink.length + statistics)
        self._held: list[tuple[int, float, Tensor]] = []

    def add(self, clients: np.ndarray, shares: np.ndarray, message: Message, rows: Rows) -> None:
        flat = self._uplink.transmit(message, clients, rows, self._when)
        if self._uplink.settings.robust:
            for row, (client, share) in enumerate(zip(clients.tolist(), shares.tolist(), strict=True)):
                self._held.append((client, share, torch.cat([value[row] for value in flat.values()])))
            return
        factors = self._uplink.clip_factors(flat)
        for entry, value in flat.items():
            self._sum.add(
                value if factors is None else value * factors, shares, self._uplink.spans[entry].start
            )

    def add_statistics(self, changes: Tensor, shares: np.ndarray) -> None:
        self._sum.add(changes, shares, self._uplink.length)

    def launch(self, secret: str) -> None:
        """Start the sum over the workers. A private run's noise comes from its `secret`."""
        if self._uplink.settings.robust:
            self._add_robust_share()
        if self._reducer.noise and self._reducer.group.rank == 0:
            # Not torch's generator: on a CPU it keeps 32 bits of a seed, few enough to try them all.
            random = secret_stream(secret, "noise", *self._when)
            noise = random.standard_normal((1, self._uplink.length), np.float32)
            like = self._reducer.like
            self._sum.add(upload(noise, like.device, like.dtype), np.array([self._reducer.noise]))
        self._sum.launch()

    def result(self) -> Tensor:
        """Call it after `launch`."""
        return self._sum.result()

    def _add_robust_share(self) -> None:
        """Trade rows for columns, so that no worker holds all of the cohort's messages."""
        group, length = self._reducer.group, self._uplink.length
        senders = group.everyones([(client, share) for client, share, _ in self._held])
        if not any(senders):
            return
        # Where the columns are cut changes the rounding of distances, so an exact run does not cut them.
        workers = 1 if self._reducer.exact else group.size
        edges = [length * min(rank, workers) // workers for rank in range(group.size + 1)]
        rows = self._trade(np.diff(edges).tolist(), [len(theirs) for theirs in senders])
        clients, shares = np.array([sender for theirs in senders for sender in theirs]).T
        # Ties go by the order of the rows, which therefore must not follow the placement.
        order = clients.argsort()
        share = robust.combine(
            self._uplink.settings.aggregate, [rows[place] for place in order], shares[order], group.sum
        )
        self._sum.add(share[None], np.ones(1), edges[group.rank])

    def _trade(self, widths: list[int], counts: list[int]) -> list[Tensor]:
        """This worker's columns of each worker's `counts` messages. Its own stay where they are."""
        group, width = self._reducer.group, widths[self._reducer.group.rank]
        pieces, self._held = [row.split(widths) for *_, row in self._held], []
        travels = [rank != group.rank for rank in range(group.size)]
        outgoing = [piece[rank] for rank in range(group.size) if travels[rank] for piece in pieces]
        sent = [len(pieces) * theirs * away for theirs, away in zip(widths, travels, strict=True)]
        received = [count * width * away for count, away in zip(counts, travels, strict=True)]
        incoming = group.swap(torch.cat([self._reducer.like[:0], *outgoing]), sent, received)
        rows = list(incoming.view(sum(counts) - len(pieces), width))
        before = sum(counts[: group.rank])
        return [*rows[:before], *(piece[group.rank] for piece in pieces), *rows[before:]]
