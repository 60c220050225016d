"""This rank's client, and its copy of the server: the algorithm's side of `fedsim.optim`."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedsim.algorithm import Algorithm, Message
from fedsim.collectives import Channel
from fedsim.hooks import Hooks, blank_clients
from fedsim.optim.exchange import Exchange, MessageLayout
from fedsim.training.layout import KINDS, STATISTICS, Layout, Rows, cloned, shift

_WEIGHTS = ("weights",)
_RATE = "fedsim/rate"


class Client:
    """Runs an algorithm's hooks on one module.

    Hooks work on flat rows, so the module's tensors are read into a row before them and written back after.
    Every rank advances its own copy of the server with the same mean, which keeps the copies equal.
    """

    def __init__(self, model: nn.Module, algorithm: Algorithm, samples: int, seed: int) -> None:
        self._algorithm = algorithm
        self._seed = seed
        self._channel = Channel()
        for tensor in (*model.parameters(), *model.buffers()):
            self._channel.broadcast(tensor.detach())

        self.layout = Layout(model, algorithm.personal)
        self.exchange = Exchange(self._channel, samples, self.layout.device)
        self._local = self.layout.read()
        self._global = self.layout.read()
        self._local_parts = self.layout.parts(self._local)
        self._global_parts = self.layout.parts(self._global)
        self._grad = torch.zeros_like(self._local["weights"])
        self._row = blank_clients(self._local_parts["weights"])
        self._row.grad = self._grad[:, : self._row.x.shape[1]]
        # Clients that keep their own models keep their own statistics too.
        self._averaged = [kind for kind in STATISTICS if kind in self._global_parts and not algorithm.overlap]
        self._statistics_outdated = False

        self._init_algorithm()
        self.traffic = self.hooks.rehearse()
        self._messages = MessageLayout({**self.traffic.shapes, _RATE: torch.Size()}, self.layout.dtype)

    def restart(self) -> None:
        """Start the algorithm anew from the weights that the module holds now."""
        self.layout.read(self._global, _WEIGHTS)
        self.exchange.restart(self._global_parts["weights"])
        # The server's statistics must stay equal on all ranks, so they catch up only with the next mean.
        self._statistics_outdated = True
        self._init_algorithm()

    def _init_algorithm(self) -> None:
        self.hooks = Hooks(self._algorithm, self._global_parts["weights"][0], self._channel.size, self._seed)
        self._row.state = self.hooks.initial
        self.layout.read(self._local)
        self._download(_WEIGHTS)
        self.layout.write(self._local, _WEIGHTS)

    def begin_round(self, number: int, epoch: float, rate: float) -> None:
        server = self.hooks.server
        server.round = number
        server.epoch = epoch
        server.lr = rate
        server.cohort = self._channel.size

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
        """The boundary of a blocking or an overlapped round."""
        self.layout.read(self._local)
        self._row.lr.fill_(latest_rate)
        self._row.reach.fill_(reach)
        if self._algorithm.overlap:
            self._update()
            self._send(mean_rate)
        else:
            self._send(mean_rate)
            self._update()
            self._download(KINDS)
        self.layout.write(self._local)

    def _send(self, rate: float) -> None:
        self.hooks.server.lr = rate
        message = self.hooks.send(self._row)
        # The rate travels too. It differs where a rank has skipped steps, and all servers must agree.
        self._upload(self._messages, message | {_RATE: self._grad.new_tensor(rate)})

    def _update(self) -> None:
        mean = self._receive(self._messages)
        if mean:
            self.hooks.server.lr = float(mean.pop(_RATE))
            self.hooks.update(mean)

    def mean_in_lockstep(self, message: Message) -> Message:
        """Average `message`, and with it the module's statistics."""
        messages = MessageLayout({name: value.shape for name, value in message.items()}, self.layout.dtype)
        self.layout.read(self._local, STATISTICS)
        self._upload(messages, message)
        mean = self._receive(messages)
        self._download(STATISTICS)
        self.layout.write(self._local, STATISTICS)
        return mean

    def share_weights(self) -> None:
        """After a step in lockstep, the module's weights are the server's."""
        self.layout.read(self._global, _WEIGHTS)

    def _upload(self, messages: MessageLayout, message: Message) -> None:
        changes = [self._local_parts[kind] - self._global_parts[kind] for kind in self._averaged]
        self.exchange.start(messages.pack(message, changes))

    def _receive(self, messages: MessageLayout) -> Message:
        """Move the server's statistics by their mean change, and return the mean message, if one was sent."""
        flat = self.exchange.take()
        if flat is None:
            return {}
        mean, changes = messages.unpack(flat)
        shift([self._global_parts[kind] for kind in self._averaged], changes)
        self._statistics_outdated = False
        return mean

    def _download(self, kinds: Iterable[str]) -> None:
        for kind in self._global_parts.keys() & kinds:
            self._local_parts[kind].copy_(self._global_parts[kind])

    def global_model(self, own: Rows) -> Rows:
        """The server's model, or the clients' mean under overlap. Personal layers stay as in `own`."""
        self.exchange.wait()
        rows = cloned(own)
        for kind, part in self.layout.parts(rows).items():
            if kind not in KINDS:
                continue
            servers = self._global_parts[kind]
            if self._algorithm.overlap:
                change = (part - servers).to(self.layout.dtype) * self.exchange.share
                part.copy_(servers)
                shift([part], self._channel.sum(change.flatten()))
            elif kind == "weights" or not self._statistics_outdated:
                part.copy_(servers)
        return rows

    def tensors(self, own: Rows) -> list[Rows]:
        """All that a checkpoint needs beside the mean in flight. `own` is this rank's model."""
        return [own, self._global, self.hooks.server.state, self._row.state]

    def resume(self, in_flight: Tensor | None) -> None:
        """Go on from a checkpoint, whose `tensors` have been copied in."""
        self.exchange.restore(None if in_flight is None else in_flight.to(self.layout.device, copy=True))
        self._statistics_outdated = False
