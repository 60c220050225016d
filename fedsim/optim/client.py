"""This rank's client, and its copy of the server: the algorithm's side of `fedsim.optim`."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fedsim.algorithm import Algorithm, Clients, Message
from fedsim.exchange.collectives import Channel
from fedsim.exchange.message import MessageLayout
from fedsim.optim.abilities import RankData
from fedsim.optim.exchange import Exchange
from fedsim.orders import order_of
from fedsim.orders.guard import Guard
from fedsim.state.hooks import Hooks, blank_clients
from fedsim.state.layout import KINDS, STATISTICS, Layout, add_flat_, personal_in
from fedsim.state.server import ServerState
from fedsim.util.tensors import Rows, cloned, copy_rows

_WEIGHTS = ("weights",)
RATE = "fedsim/rate"


class Client:
    """Runs an algorithm's hooks on one module. It is an `orders.Worker` whose one wave is this rank.

    Hooks work on flat rows, so the module's tensors are read into a row before them and written back after.
    Every rank advances its own copy of the server with the same mean, which keeps the copies equal.
    """

    def __init__(self, model: nn.Module, algorithm: Algorithm, samples: int | None, seed: int) -> None:
        self._algorithm = algorithm
        self._order = order_of(algorithm)
        self._channel = Channel(dist.get_rank(), dist.get_world_size())
        for tensor in (*model.parameters(), *model.buffers()):
            self._channel.broadcast(tensor.detach())

        self.layout = Layout(model, personal_in(model, algorithm))
        self.exchange = Exchange(self._channel, samples or 1, self.layout.device)
        # Clients that keep their own models keep their own statistics too.
        averages_statistics = not self._order.keeps_model
        self._local = self.layout.read()
        name = type(algorithm).__name__
        data = partial(RankData, self.layout, name=name, rank=dist.get_rank(), samples=samples)

        def dry(hook: str, clients: int) -> RankData:
            return data(self._local["buffers"].repeat(clients, 1))

        self.server = ServerState(self.layout, algorithm, self._channel.size, seed, averages_statistics, dry)
        self._local_parts = self.layout.parts(self._local)
        self._grad = torch.zeros_like(self._local["weights"])
        self._row = blank_clients(self._local_parts["weights"])
        self._row.local = data(self._local["buffers"])
        self._row.grad = self._grad[:, : self._row.x.shape[1]]
        shapes = {**self.server.hook_facts.shapes, RATE: torch.Size()}
        self._messages = MessageLayout(shapes, self.server.statistics)
        self._sent: Tensor | None = None
        self._statistics_outdated = False
        self.round_index = 0
        self.pauses: list[int] = []
        """The steps of a round after which `pause` is to be called, unless the round ends there."""
        self._start_from_server()

    @property
    def hooks(self) -> Hooks:
        return self.server.hooks

    def plan_rounds(self, tau: int, keep_momentum: bool) -> None:
        """Refuse rounds that the order cannot take, and set `pauses`."""

    def pause(self, steps: int, latest_rate: float) -> None:
        """Do what the order does after so many of a round's steps."""

    def restart(self) -> None:
        """Start the algorithm anew from the weights that the module holds now."""
        self.layout.read(self.server.model, _WEIGHTS)
        self.exchange.restart(self.server.shared["weights"])
        # The server's statistics must stay equal on all ranks, so they catch up only with the next mean.
        self._statistics_outdated = True
        self.server.start_algorithm()
        self._start_from_server()

    def _start_from_server(self) -> None:
        """Take the server's weights, which the algorithm's `init` may have changed."""
        self._row.state = self.hooks.initial
        self.layout.read(self._local)
        self._row.x.copy_(self.server.shared["weights"])
        self.layout.write(self._local, _WEIGHTS)

    def begin_round(self, number: int, epoch: float, rate: float) -> None:
        self.round_index = number
        server = self.hooks.server
        server.round = number
        server.epoch = epoch
        server.lr = rate
        server.cohort = self._channel.size

    @torch.no_grad()
    def receive(self) -> None:
        """Let the algorithm prepare the module for the round that has been announced."""
        if "receive" in self.hooks.defined:
            self.layout.read(self._local)
            self.hooks.receive(self._row)
            self.layout.write(self._local)

    @torch.no_grad()
    def read_gradients(self) -> Tensor:
        """The module's gradients as one row, with zeros where it has none. The next call overwrites it."""
        self._grad.zero_()
        for slot in self.layout.slots["weights"]:
            if slot.get().grad is not None:
                slot.view(self._grad).copy_(slot.get().grad.to_dense())
        return self._grad

    @torch.no_grad()
    def correct(self, rate: float) -> None:
        """Let the algorithm edit the module's gradients."""
        self.hooks.server.lr = rate
        if not self._algorithm.overrides("correct"):
            return
        self.read_gradients()
        self.layout.read(self._local, _WEIGHTS)
        self._row.lr.fill_(rate)
        self.hooks.correct(self._row)
        self.layout.write(self._local, _WEIGHTS)
        for slot in self.layout.slots["weights"]:
            weight = slot.get()
            if weight.grad is not None:
                weight.grad = weight.grad.to_dense().copy_(slot.view(self._grad)[0])

    def end_round(self, mean_rate: float, latest_rate: float, reach: float) -> None:
        """The boundary between this round's steps and the next one's."""
        self.layout.read(self._local)
        self._row.lr.fill_(latest_rate)
        self._row.reach.fill_(reach)
        self.hooks.server.lr = mean_rate
        self._play()
        self.round_index += 1
        self._guard().receive(self._row)
        self.layout.write(self._local)

    def _play(self) -> None:
        self._guard().play()

    def _guard(self) -> Guard[Clients]:
        return Guard(self._order, self, holds_mean=lambda: self.exchange.wait() is not None)

    def trained_waves(self) -> Iterable[Clients]:
        """The user's loop has taken the steps already."""
        return [self._row]

    def waves(self) -> Iterable[Clients]:
        return [self._row]

    def download(self, wave: Clients) -> None:
        download = self.server.download(with_statistics=not self._order.keeps_model)
        copy_rows(download.model, into=self._local_parts)

    def keep(self, wave: Clients) -> None:
        """A rank's one client never leaves its row."""

    def send(self, wave: Clients) -> None:
        # The rate travels too. It differs where a rank has skipped steps, and all servers must agree.
        rate = self._grad.new_tensor(self.hooks.server.lr)
        self._sent = self._messages.pack(
            self.hooks.send(wave) | {RATE: rate}, self._local_parts, self.layout.dtype
        )

    def commit(self) -> None:
        """A round in the user's own loop cannot be called off."""

    def start_mean(self) -> None:
        assert self._sent is not None
        self.exchange.start(self._sent)
        self._sent = None

    def update(self) -> None:
        mean = self._take_mean(self._messages)
        if mean:
            rate = float(mean.pop(RATE))
            with self.hooks.same_draws("update"):
                self.hooks.update(mean, rate)

    def mean_in_lockstep(self, message: Message) -> Message:
        """Average `message`, and with it the module's statistics."""
        messages = MessageLayout(
            {name: value.shape for name, value in message.items()}, self.server.statistics
        )
        self.layout.read(self._local, STATISTICS)
        self.exchange.start(messages.pack(message, self._local_parts, self.layout.dtype))
        mean = self._take_mean(messages)
        copy_rows(self.server.statistics, into=self._local_parts)
        self.layout.write(self._local, STATISTICS)
        return mean

    def share_weights(self) -> None:
        """After a step in lockstep, the module's weights are the server's."""
        self.layout.read(self.server.model, _WEIGHTS)

    def _take_mean(self, messages: MessageLayout) -> Message:
        """Wait for the mean message. It is empty if no exchange was started."""
        flat = self.exchange.take()
        if flat is None:
            return {}
        self._statistics_outdated = False
        return messages.unpack(flat)

    def global_model(self, own: Rows) -> Rows:
        """The server's model, or the clients' mean under overlap. Personal layers stay as in `own`."""
        self.exchange.wait()
        rows = cloned(own)
        for kind, part in self.layout.parts(rows).items():
            if kind not in KINDS:
                continue
            servers = self._same_on_all_ranks(kind)
            if self._order.keeps_model:
                change = (part - servers).to(self.layout.dtype) * self.exchange.share
                part.copy_(servers)
                add_flat_([part], self._channel.sum(change.flatten()))
            elif kind == "weights" or not self._statistics_outdated:
                part.copy_(servers)
        # As in the simulator, it sees the round that has just ended.
        hooks = self.hooks.with_server(round=max(self.round_index - 1, 0))
        hooks.global_model(*self.layout.shared_vectors(rows))
        return rows

    def _same_on_all_ranks(self, kind: str) -> Tensor:
        return self.server.shared[kind]

    def tensors(self, own: Rows) -> list[Rows]:
        """All that a checkpoint needs beside the mean in flight. `own` is this rank's model."""
        return [own, self.server.model, self.hooks.server.state, self._row.state]

    def in_flight(self) -> Any:
        """The mean that was started and has not been used, once it is there."""
        return self.exchange.wait()

    def resume(self, in_flight: Any) -> None:
        """Go on from a checkpoint, whose `tensors` have been copied in."""
        self.exchange.restore(None if in_flight is None else in_flight.to(self.layout.device, copy=True))
        self._statistics_outdated = False
