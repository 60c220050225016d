"""One worker's part in a round. The order says what comes when, and this does it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fedsim.engine.graphs import Eager
from fedsim.errors import Stopped
from fedsim.exchange.exchange import Exchange
from fedsim.exchange.uplink import When
from fedsim.experiment.plan import Plan
from fedsim.network.clock import Round
from fedsim.orders import Order
from fedsim.orders.guard import Guard
from fedsim.state.server import ServerState
from fedsim.state.wave import Wave
from fedsim.util.tensors import Rows
from fedsim.worker.clients import HostedClients
from fedsim.worker.control import Control
from fedsim.worker.metrics import Drift


class RoundWorker:
    """The simulator's `orders.Worker`, whose docstrings say what each step means.

    Nothing that outlasts the round changes before `commit`, apart from what the store can roll back.
    An order that needs more than one server and one mean has a subclass, listed in `worker/kinds.py`.
    """

    measures_drift: ClassVar[bool] = True

    def __init__(
        self,
        order: Order,
        plan: Plan,
        server: ServerState,
        clients: HostedClients,
        exchange: Exchange,
        graphs: Eager,
        control: Control,
    ) -> None:
        self.order = order
        self.exchange = exchange
        self._plan = plan
        self._server = server
        self._clients = clients
        self._store = clients.store
        self._graphs = graphs
        self._control = control
        self.round_index = 0
        self._cohort = np.arange(0)
        self._drift: Drift | None = None
        self._has_sent = False
        """Whether the next mean has any of this worker's messages yet."""
        self._wave_is_new = False
        """Whether the wave in hand has yet to take the first steps of the run."""
        self.means_started = 0
        """In the latest round."""

    def cohort(self, round_index: int, secret: str) -> np.ndarray:
        """The clients whose messages make up this round's mean."""
        return self._plan.cohort(round_index, secret)

    def for_the_clock(self, usual: Round) -> Round:
        """The round that has just been played. `usual` has each client exchange its message with a server."""
        return usual

    def global_model(self, usual: Rows) -> Rows:
        """What is evaluated and saved. `usual` is the server's, with the mean of whatever clients keep."""
        return usual

    def state_dict(self) -> dict[str, Any]:
        """What the order holds between rounds. All workers call it, and the first one's answer is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any], rounds_finished: int) -> None:
        """Every worker gets the whole of `state_dict`."""

    def play(self, round_index: int, cohort: np.ndarray, drift: Drift | None) -> None:
        self.round_index = round_index
        self._cohort = cohort
        self._drift = drift
        guard = self._guard()
        guard.play()
        self.means_started = guard.means_started
        self._store.commit()
        self._drift = None

    def _guard(self) -> Guard[Wave]:
        return Guard(self.order, self, holds_mean=lambda: self.exchange.wait() is not None)

    def trained_waves(self) -> Iterator[Wave]:
        # A worker that is told to stop goes straight on to `commit`, where all of them learn of it.
        with suppress(Stopped):
            for wave in self._clients.waves(self._cohort):
                self._clients.load(wave)
                self._wave_is_new = self.round_index == 0
                self._guard().receive(wave)
                self._wave_is_new = False
                draws = self._clients.draws(wave, self.round_index)
                self._clients.train(wave, draws, self._rates(wave), When(self.round_index))
                if self._drift:
                    self._drift.add(wave)
                yield wave

    def waves(self) -> Iterator[Wave]:
        for wave in self._clients.waves(self._cohort):
            self._control.heartbeat.beat()
            if not self._store.is_resident:
                self._store.load(wave)
                self._clients.trainer.begin(wave, self._rates(wave), draws=None)
            yield wave

    def download(self, wave: Wave) -> None:
        with_statistics = self._wave_is_new or not self.order.keeps_model
        self._clients.receive(wave, self._server.download(with_statistics))

    def keep(self, wave: Wave) -> None:
        self._store.keep(wave, self._store.schema.kept_after_round)

    def send(self, wave: Wave) -> None:
        is_first = not self._has_sent
        self._has_sent = True
        key = "send", wave.rows, len(wave), is_first
        self._graphs.run(key, partial(self._send, wave, is_first), partial(self._written_by_send, wave))
        self._server.hooks.reads |= self._server.hook_facts.steady_reads("send")
        self.keep(wave)

    def _send(self, wave: Wave, is_first: bool) -> None:
        if is_first:
            self.exchange.clear()
        message = self._server.hooks.send(wave.views.clients)
        self.exchange.add(wave, message, When(self.round_index))
        if self.order.keeps_model:
            self._clients.metrics.check_finite(wave.views.tensors["weights"])

    def _written_by_send(self, wave: Wave) -> Rows:
        return wave.views.parts | self._clients.metrics.tensors() | {"sum": self.exchange.sum.total}

    def commit(self) -> None:
        self._control.confirm()
        self._store.commit()

    def start_mean(self) -> None:
        # A private round that nobody joins still adds its noise.
        if len(self._cohort) or self._plan.poisson:
            if not self._has_sent:
                self.exchange.clear()
            self.exchange.start(When(self.round_index))
            self._has_sent = False

    def update(self) -> None:
        mean = self.exchange.take()
        if mean is not None:
            rate = self._plan.mean_rate(self.exchange.started.round_index)
            with self._server.hooks.same_draws("update"):
                written = partial(self._written_by_update, mean)
                self._graphs.run(("update",), partial(self._update, mean, rate), written)

    def _written_by_update(self, mean: Tensor) -> Rows:
        # The hook may use the mean as scratch.
        return self._server.tensors() | self._server.hooks.logged.tensors() | {"mean": mean}

    def _update(self, mean: Tensor, rate: float) -> None:
        self._server.hooks.update(self.exchange.layout.unpack(mean), rate)

    def _rates(self, wave: Wave) -> np.ndarray:
        return self._plan.rates(self.round_index, self._plan.steps[wave.ids])
