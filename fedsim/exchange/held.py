"""A round's messages, held apart until all of them can be compared."""

import numpy as np
import torch
from torch import Tensor

from fedsim.exchange.collectives import Group
from fedsim.exchange.inbox import SpreadInbox
from fedsim.exchange.message import MessageLayout


class HeldMessages:
    """This worker's rows. Workers trade rows for columns, so that none holds all of the cohort's messages."""

    def __init__(self, layout: MessageLayout, group: Group, like: Tensor, whole: bool) -> None:
        """With `whole`, the first worker gets all columns."""
        self._layout = layout
        self._group = group
        self._like = like
        self._cuts = 1 if whole else group.size
        self._senders: list[tuple[int, float]] = []
        self._rows: list[Tensor] = []

    def add(self, clients: np.ndarray, shares: np.ndarray, pieces: list[Tensor]) -> None:
        """Side by side, the [n, m] `pieces` are these clients' flat messages."""
        self._senders += zip(clients.tolist(), shares.tolist(), strict=True)
        self._rows += [torch.cat([piece[row] for piece in pieces]) for row in range(len(clients))]

    def deliver(self) -> SpreadInbox | None:
        """Hand over all workers' messages. None if nobody has sent one."""
        group = self._group
        senders = group.all_gather(self._senders)
        self._senders = []
        if not any(senders):
            return None
        length = self._layout.length
        edges = [length * min(rank, self._cuts) // self._cuts for rank in range(group.size + 1)]
        rows = self._trade(np.diff(edges).tolist(), [len(theirs) for theirs in senders])
        clients, shares = np.array([sender for theirs in senders for sender in theirs]).T
        # Ties go by the order of the rows, which therefore must not follow the placement.
        order = clients.argsort(kind="stable")
        rows = [rows[place] for place in order]
        return SpreadInbox(
            clients[order].astype(int), shares[order], rows, edges[group.rank], self._layout, group
        )

    def _trade(self, widths: list[int], counts: list[int]) -> list[Tensor]:
        """This worker's columns of each worker's `counts` messages. Its own stay where they are."""
        here = self._group.rank
        others = [rank for rank in range(self._group.size) if rank != here]
        pieces = [row.split(widths) for row in self._rows]
        self._rows = []
        outgoing = [piece[rank] for rank in others for piece in pieces]
        sent = [0 if rank == here else len(pieces) * width for rank, width in enumerate(widths)]
        received = [0 if rank == here else count * widths[here] for rank, count in enumerate(counts)]
        incoming = self._group.all_to_all(torch.cat([self._like[:0], *outgoing]), sent, received)
        rows = list(incoming.view(sum(counts) - len(pieces), widths[here]))
        before = sum(counts[:here])
        return [*rows[:before], *(piece[here] for piece in pieces), *rows[before:]]
