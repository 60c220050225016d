"""Gossip in a user's own loop: each rank hears only its neighbours."""

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.algorithm import Algorithm, Clients
from fedsim.errors import require
from fedsim.exchange.gossip import GossipMessages
from fedsim.exchange.neighbours import Neighbours
from fedsim.optim.client import Client
from fedsim.orders import Gossip
from fedsim.orders.guard import Guard


class GossipClient(Client):
    """A rank's server is its own, so the ranks' servers differ."""

    _order: Gossip

    def __init__(self, model: nn.Module, algorithm: Algorithm, samples: int | None, seed: int) -> None:
        super().__init__(model, algorithm, samples, seed)
        self._order.check_algorithm(algorithm, type(algorithm).__name__)
        ranks = self._channel.size
        is_unequal = torch.tensor([abs(self.exchange.share * ranks - 1) > 1e-9], device=self.layout.device)
        require(
            not self._channel.sum(is_unequal.int()),
            "gossip ends at the plain mean of the ranks, whatever their sizes; leave out `samples`",
        )
        self._mixings = self._order.mixings(ranks)
        self._gossip = GossipMessages(self._order, self.server)
        length = self._gossip.layout.length
        self._neighbours = Neighbours(self._mixings, np.arange(ranks), self._channel, length, self._grad)
        self._is_traded = False

    def _guard(self) -> Guard[Clients]:
        return Guard(self._order, self, holds_mean=lambda: self._is_traded)

    def _play(self) -> None:
        super()._play()
        require(not self._is_traded, f"{type(self._order).__name__}.play must end with `worker.update()`")

    def send(self, wave: Clients) -> None:
        message = self._gossip.send(self.hooks, wave, self.server.shared["weights"])
        self._neighbours.post(np.array([self._channel.rank]), message, self._gossip.layout)

    def start_mean(self) -> None:
        self._neighbours.trade(self.round_index)
        self._is_traded = True

    def update(self) -> None:
        if not self._is_traded:
            return
        self._is_traded = False
        rank = self._channel.rank
        total = torch.empty_like(self._neighbours.messages[0])
        self._neighbours.mix(self.round_index, [rank], [total])
        mixing = self._mixings[self._neighbours.turn(self.round_index)]
        self.hooks.server.cohort = int((mixing.receivers == rank).sum())
        self._gossip.update(self.hooks, total, self.hooks.server.lr, rank)

    def _same_on_all_ranks(self, kind: str) -> Tensor:
        servers = self.server.shared[kind]
        return torch.zeros_like(servers) if kind == "weights" else servers
