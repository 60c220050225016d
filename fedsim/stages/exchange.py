"""One exchange: waves of clients add their messages, and every worker gets the same aggregate."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.collectives import Group
from fedsim.seeding import derive
from fedsim.stages import robust
from fedsim.stages.sums import Sum
from fedsim.stages.uplink import Uplink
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
        self._held: list[tuple[int, float, list[Tensor]]] = []

    def add(self, clients: np.ndarray, shares: np.ndarray, message: Message, rows: Rows) -> None:
        flat = self._uplink.transmit(message, clients, rows, self._when)
        if self._uplink.settings.robust:
            for row, (client, share) in enumerate(zip(clients.tolist(), shares.tolist(), strict=True)):
                self._held.append((client, share, [value[row].clone() for value in flat.values()]))
            return
        factors = self._uplink.clip_factors(flat)
        for entry, value in flat.items():
            self._sum.add(
                value if factors is None else value * factors, shares, self._uplink.spans[entry].start
            )

    def add_statistics(self, changes: Tensor, shares: np.ndarray) -> None:
        self._sum.add(changes, shares, self._uplink.length)

    def launch(self) -> None:
        if self._uplink.settings.robust:
            self._add_robust_share()
        self._sum.launch()

    def result(self) -> Tensor:
        """Call it once, after `launch`."""
        flat = self._sum.result()
        if self._reducer.noise:
            seed = derive(self._uplink.seed, "privacy", *self._when)
            noise = torch.empty_like(flat).normal_(generator=torch.Generator(flat.device).manual_seed(seed))
            flat.add_(noise, alpha=self._reducer.noise)
        return flat

    def _add_robust_share(self) -> None:
        """Trade rows for columns, so that no worker holds all of the cohort's messages."""
        group, length, like = self._reducer.group, self._uplink.length, self._reducer.like
        senders = group.everyones([(client, share) for client, share, _ in self._held])
        if not any(senders):
            return
        # Where the columns are cut changes the rounding of distances, so an exact run does not cut them.
        workers = 1 if self._reducer.exact else group.size
        edges = [length * min(rank, workers) // workers for rank in range(group.size + 1)]
        widths = np.diff(edges).tolist()
        pieces = [
            (parts[0] if len(parts) == 1 else torch.cat(parts)).split(widths) for *_, parts in self._held
        ]
        outgoing = torch.cat([like[:0], *(piece[rank] for rank in range(group.size) for piece in pieces)])
        sent, width = [len(pieces) * width for width in widths], widths[group.rank]
        self._held, pieces = [], []
        incoming = group.swap(outgoing, sent, [len(theirs) * width for theirs in senders])
        del outgoing
        clients, shares = np.array([sender for theirs in senders for sender in theirs]).T
        rows = incoming.view(len(clients), width)
        if self._reducer.exact:
            rows, shares = rows[clients.argsort().tolist()], shares[clients.argsort()]
        share = robust.combine(self._uplink.settings.aggregate, rows, shares, group.sum)
        self._sum.add(share[None], np.ones(1), edges[group.rank])
