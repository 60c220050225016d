"""A round's messages, held apart until a robust rule has compared them."""

import numpy as np
import torch
from torch import Tensor

from fedsim.exchange import robust
from fedsim.exchange.collectives import Group
from fedsim.exchange.sums import Sum


class HeldMessages:
    """This worker's rows. Workers trade rows for columns, so that none holds all of the cohort's messages."""

    def __init__(self, rule: str, group: Group, like: Tensor, exact: bool) -> None:
        self._rule = rule
        self._group = group
        self._like = like
        # Where the columns are cut changes the rounding of distances, so an exact run does not cut them.
        self._cuts = 1 if exact else group.size
        self._senders: list[tuple[int, float]] = []
        self._rows: list[Tensor] = []

    def add(self, clients: np.ndarray, shares: np.ndarray, entries: list[Tensor]) -> None:
        self._senders += zip(clients.tolist(), shares.tolist(), strict=True)
        self._rows += [torch.cat([entry[row] for entry in entries]) for row in range(len(clients))]

    def combine_into(self, total: Sum, length: int) -> None:
        """Add the rule's answer for this worker's columns, and let go of the messages."""
        group = self._group
        senders = group.all_gather(self._senders)
        self._senders = []
        if not any(senders):
            return
        edges = [length * min(rank, self._cuts) // self._cuts for rank in range(group.size + 1)]
        rows = self._trade(np.diff(edges).tolist(), [len(theirs) for theirs in senders])
        clients, shares = np.array([sender for theirs in senders for sender in theirs]).T
        # Ties go by the order of the rows, which therefore must not follow the placement.
        order = clients.argsort()
        answer = robust.combine(self._rule, [rows[place] for place in order], shares[order], group.sum)
        total.add(answer[None], self._like.new_ones(1, dtype=torch.float64), edges[group.rank])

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
