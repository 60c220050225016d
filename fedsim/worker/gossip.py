"""A worker's part in a round of gossip."""

import zlib
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from fedsim.errors import require
from fedsim.exchange.gossip import GossipMessages
from fedsim.exchange.neighbours import Neighbours
from fedsim.network.round import Round
from fedsim.orders import Gossip
from fedsim.orders.graph import MixingMatrix
from fedsim.orders.guard import Guard
from fedsim.state.wave import Wave
from fedsim.worker.rounds import RoundWorker


class GossipWorker(RoundWorker):
    """Each client keeps its own server in its rows. The shared server stays at the first model.

    Nothing is in flight between rounds, so a checkpoint needs only what the clients keep.
    """

    order: Gossip
    _is_traded = False
    """Whether the neighbours' messages have arrived and have had no `update`."""

    @cached_property
    def _mixings(self) -> list[MixingMatrix]:
        return self.order.mixings(self._plan.clients)

    @cached_property
    def _messages(self) -> GossipMessages:
        return GossipMessages(self.order, self._server)

    @cached_property
    def _neighbours(self) -> Neighbours:
        reducer = self.exchange.reducer
        length = self._messages.layout.length
        return Neighbours(self._mixings, self._clients.worker_of, reducer.group, length, reducer.like)

    @cached_property
    def _mixed(self) -> list[str]:
        """The keys of what `update` writes. Clients keep those after it, and all else when they send."""
        return ["weights", *self._store.schema.own_server]

    def play(self, *arguments: Any) -> None:
        super().play(*arguments)
        require(not self._is_traded, f"{type(self.order).__name__}.play must end with `worker.update()`")

    def _guard(self) -> Guard[Wave]:
        return Guard(self.order, self, holds_mean=lambda: self._is_traded)

    def download(self, wave: Wave) -> None:
        """After the first round, `update` has left each client with its own server's model."""
        if self._wave_is_new:
            super().download(wave)
        if not self._messages.only_averages:
            for key, rows in wave.views.clients.received.items():
                rows.copy_(wave.views.parts[f"server/{key}"].view_as(rows))

    def send(self, wave: Wave) -> None:
        clients = wave.views.clients
        message = self._messages.send(self._server.hooks, clients, clients.received["x"])
        self._neighbours.post(wave.ids, message, self._messages.layout)
        self._clients.metrics.check_finite(wave.views.tensors["weights"])
        self._store.keep(wave, [key for key in self._store.schema.kept_after_round if key not in self._mixed])

    def start_mean(self) -> None:
        self._neighbours.trade(self.round_index)
        self._is_traded = True

    def update(self) -> None:
        if not self._is_traded:
            return
        self._is_traded = False
        if self._messages.only_averages:
            for wave in self._clients.waves(self._cohort):
                self._control.heartbeat.beat()
                self._average(wave)
                self._store.keep(wave, self._mixed)
        else:
            for wave in self.waves():
                self._update_own_servers(wave)
                self._store.keep(wave, self._mixed)

    def _average(self, wave: Wave) -> None:
        x = wave.views.clients.x
        ids = tuple(wave.ids.tolist())
        key = "mix", wave.rows, ids, self._neighbours.turn(self.round_index)
        self._graphs.run(key, partial(self._neighbours.mix, self.round_index, ids, x), lambda: {"weights": x})

    def _update_own_servers(self, wave: Wave) -> None:
        """One by one, since `update` is written for a single model."""
        parts = wave.views.parts
        hooks = self._server.hooks
        rate = self._plan.mean_rate(self.round_index)
        heard = np.bincount(self._mixing.receivers)
        totals = torch.empty_like(self._neighbours.messages[: len(wave)])
        self._neighbours.mix(self.round_index, wave.ids.tolist(), totals)
        for row, client in enumerate(wave.ids.tolist()):
            state = {name: parts[f"server/state/{name}"][row] for name in hooks.server.state}
            own = hooks.with_server(x=parts["server/x"][row], state=state, cohort=int(heard[client]))
            self._messages.update(own, totals[row], rate, client)
        parts["weights"].copy_(parts["server/x"])
        self._clients.metrics.check_finite(parts["weights"])

    @property
    def _mixing(self) -> MixingMatrix:
        return self._mixings[self._neighbours.turn(self.round_index)]

    def for_the_clock(self, usual: Round) -> Round:
        size = self.means_started * self._messages.layout.length * self.exchange.reducer.like.itemsize
        return replace(usual, up=size, down=size, edges=self._mixing.edges)

    def state_dict(self) -> dict[str, Any]:
        return {"graph": zlib.crc32(np.concatenate([mixing.edges for mixing in self._mixings]).tobytes())}

    def load_state_dict(self, state: dict[str, Any], rounds_finished: int) -> None:
        require(
            state == self.state_dict(),
            f"--graph {self.order.graph} has other edges than when this run began; put the file back",
        )
