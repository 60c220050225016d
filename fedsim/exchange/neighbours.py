"""Gossip's exchange: each client gets the weighted sum of its neighbours' messages."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.exchange.collectives import Channel
from fedsim.exchange.message import MessageLayout
from fedsim.orders.graph import MixingMatrix
from fedsim.util.tensors import upload

Terms = list[tuple[int, float]]
"""The rows that one client adds up, each with its weight."""


@dataclass(frozen=True)
class _Routes:
    """One mixing matrix, as this worker sees it."""

    outgoing: Tensor
    """The rows that the first worker needs from here, then those that the second needs, and so on."""
    sent: list[int]
    received: list[int]
    """How many rows go to each worker, and how many come from each."""
    terms: dict[int, Terms]
    """For each client that is hosted here."""


class Neighbours:
    """Owns a row for each hosted client's message, and after those a row for each that comes from elsewhere.

    A message goes to another worker only if a client there hears it, and then only once.
    Each client adds its terms in the order of their senders, so placement changes no bit.
    """

    def __init__(
        self, mixings: list[MixingMatrix], worker_of: np.ndarray, channel: Channel, length: int, like: Tensor
    ) -> None:
        self._channel = channel
        self._worker_of = worker_of
        hosted = np.flatnonzero(worker_of == channel.rank)
        self._row_of = {client: row for row, client in enumerate(hosted.tolist())}
        self._routes = [self._plan_routes(mixing, like.device) for mixing in mixings]
        most_received = max(sum(routes.received) for routes in self._routes)
        self.messages = like.new_zeros(len(hosted) + most_received, length)
        self._rows = self.messages.unbind()

    def _plan_routes(self, mixing: MixingMatrix, device: torch.device) -> _Routes:
        here = self._channel.rank
        origins = self._worker_of[mixing.senders]
        destinations = self._worker_of[mixing.receivers]

        def travelling(origin: int, destination: int) -> list[int]:
            crosses = (origins == origin) & (destinations == destination) & (origin != destination)
            return np.unique(mixing.senders[crosses]).tolist()

        leaving = [travelling(here, rank) for rank in range(self._channel.size)]
        arriving = [travelling(rank, here) for rank in range(self._channel.size)]
        outgoing = [self._row_of[client] for clients in leaving for client in clients]
        held = [*self._row_of, *(client for clients in arriving for client in clients)]
        row_of = {client: row for row, client in enumerate(held)}

        terms: dict[int, Terms] = {client: [] for client in self._row_of}
        heard_here = [column[destinations == here].tolist() for column in mixing]
        for sender, receiver, weight in zip(*heard_here, strict=True):
            terms[receiver].append((row_of[sender], weight))
        indices = upload(np.array(outgoing, np.int64), device)
        return _Routes(indices, list(map(len, leaving)), list(map(len, arriving)), terms)

    def turn(self, round_index: int) -> int:
        """Which of the matrices this round takes."""
        return round_index % len(self._routes)

    def post(self, clients: np.ndarray, message: Message, layout: MessageLayout) -> None:
        """Hold these hosted clients' messages until the next ones."""
        rows = upload(np.array([self._row_of[client] for client in clients.tolist()]), self.messages.device)
        for name, span in layout.spans.items():
            self.messages[:, span].index_copy_(0, rows, message[name].reshape(len(rows), -1))

    def trade(self, round_index: int) -> None:
        """Send and fetch the messages that cross workers. Every worker must call it."""
        routes = self._routes[self.turn(round_index)]
        length = self.messages.shape[1]
        incoming = self._channel.all_to_all(
            self.messages.index_select(0, routes.outgoing).flatten(),
            [length * rows for rows in routes.sent],
            [length * rows for rows in routes.received],
        )
        first = len(self._row_of)
        count = sum(routes.received)
        self.messages[first : first + count] = incoming.view(count, length)

    def mix(self, round_index: int, clients: Iterable[int], into: Iterable[Tensor]) -> None:
        """Write each client's weighted sum into its row."""
        terms_of = self._routes[self.turn(round_index)].terms
        previous: tuple[Terms, Tensor] | None = None
        for client, total in zip(clients, into, strict=True):
            terms = terms_of[client]
            # On the complete graph, all clients have the same sum.
            if previous and previous[0] == terms:
                total.copy_(previous[1])
                continue
            first_row, first_weight = terms[0]
            torch.mul(self._rows[first_row], first_weight, out=total)
            for row, weight in terms[1:]:
                total.add_(self._rows[row], alpha=weight)
            previous = terms, total
