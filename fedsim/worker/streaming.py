"""A worker's part in a streaming round."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fedsim.errors import Stopped, require
from fedsim.exchange.uplink import When
from fedsim.experiment.batches import Draws
from fedsim.network.round import Fragment, Round
from fedsim.orders import Streaming
from fedsim.state.fragments import split
from fedsim.state.wave import Wave
from fedsim.util.tensors import Rows, cloned, copy_rows, shapes_of
from fedsim.worker.metrics import Drift
from fedsim.worker.rounds import RoundWorker


class StreamingWorker(RoundWorker):
    """The simulator's `FragmentWorker`. Each fragment has its own exchange, so several can be in flight.

    The server moves in the middle of a round. If the round is called off, it is put back.
    """

    order: Streaming

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        uplink = self.exchange.uplink
        self.tau = int(self._plan.steps[0])
        self._fragments = split(uplink.model, self._server, self.order.fragments)
        self._exchanges = [self.exchange.another(uplink.of_fragment(each)) for each in self._fragments]
        self._stretch = slice(0, 0)
        """The steps of this round that clients are taking, or took last."""
        self._taken: dict[int, tuple[Tensor, When]] = {}
        """Earlier rounds' means that this one has used, while it may still be called off."""

    def play(self, round_index: int, cohort: np.ndarray, drift: Drift | None) -> None:
        self.round_index = round_index
        self._cohort = cohort
        self._drift = drift
        backup = cloned(self._server_tensors()) if self._control.interruptible else {}
        try:
            self.order.play(self)
            self.commit()
        except Stopped:
            self._roll_back(backup)
            raise
        finally:
            self._taken = {}
            self._drift = None

    def _roll_back(self, backup: Rows) -> None:
        for exchange in self._exchanges:
            if exchange.started.round_index == self.round_index:
                exchange.take()
        for fragment, (mean, started) in self._taken.items():
            self._exchanges[fragment].restore(mean, started)
        copy_rows(backup, into=self._server_tensors())

    def steps(self) -> Iterator[int]:
        waves = self._clients.waves(self._cohort)
        draws = [self._clients.draws(wave, self.round_index) for wave in waves]
        start = 0
        for pause in self.order.pauses(self.tau):
            self._stretch = slice(start, pause)
            for wave, wave_draws in zip(waves, draws, strict=True):
                self._train(wave, wave_draws)
            yield self.round_index * self.tau + pause
            start = pause

    def _train(self, wave: Wave, draws: Draws) -> None:
        self._clients.load(wave)
        if self._stretch.start == 0:
            self._wave_is_new = self.round_index == 0
            self._guard().receive(wave)
            self._wave_is_new = False
        # A worker that is told to stop still joins this round's exchanges, up to `commit`.
        with suppress(Stopped):
            when = When(self.round_index, self._stretch.start)
            self._clients.train(wave, draws.of_steps(self._stretch), self._rates(wave), when)
        if self._drift and self._stretch.stop == self.tau:
            self._drift.add(wave)
        self.keep(wave)

    def _rates(self, wave: Wave) -> np.ndarray:
        return super()._rates(wave)[self._stretch]

    def start_fragment(self, fragment: int) -> None:
        exchange = self._exchanges[fragment]
        when = When(self.round_index, fragment)
        exchange.clear()
        for wave in self.waves():
            exchange.add(wave, self._fragments[fragment].send(wave.views.clients), when)
            self.keep(wave)
        exchange.start(when)

    def update_fragment(self, fragment: int) -> None:
        exchange = self._exchanges[fragment]
        mean = exchange.take()
        if mean is None:
            return
        sent_in = exchange.started.round_index
        if self._control.interruptible and sent_in < self.round_index:
            self._taken[fragment] = mean.clone(), exchange.started
        rate = self._mean_rate(fragment, sent_in)
        self._fragments[fragment].update(exchange.layout.unpack(mean), rate, sent_in)

    def _mean_rate(self, fragment: int, round_index: int) -> float:
        """Over the steps between the fragment's turn in this round and the one before."""
        turn = self.order.turns(self.tau)[fragment]
        steps = np.array([self.tau])
        rates = self._plan.rates(round_index, steps)[:turn]
        if round_index:
            rates = np.concatenate([self._plan.rates(round_index - 1, steps)[turn:], rates])
        return float(rates.mean())

    def blend(self, fragment: int, own_part: float) -> None:
        for wave in self.waves():
            self._fragments[fragment].blend(wave.views.clients.x, own_part)
            self._clients.metrics.check_finite(wave.views.tensors["weights"])
            self._store.keep(wave, ["weights"])

    def for_the_clock(self, usual: Round) -> Round:
        """A fragment comes back with its columns of whatever state the clients' hooks read."""
        read = self._server.state_read_by_clients()
        timed = []
        for fragment, exchange, turn in zip(
            self._fragments, self._exchanges, self.order.turns(self.tau), strict=True
        ):
            down = fragment.x.nbytes + sum(value.nbytes for value in fragment.narrowed(read).values())
            timed.append(Fragment(turn, turn + self.order.delay, exchange.uplink.nbytes, down))
        return replace(usual, fragments=tuple(timed))

    def _own_state(self) -> Rows:
        state: Rows = {}
        for fragment, exchange in zip(self._fragments, self._exchanges, strict=True):
            state |= {
                f"{exchange.uplink.name}/state/{name}": each for name, each in fragment.own_state.items()
            }
            state |= exchange.uplink.server_state
        return state

    def _server_tensors(self) -> Rows:
        return self._server.tensors() | self._own_state()

    def state_dict(self) -> dict[str, Any]:
        in_flight = [(exchange.wait(), exchange.started.round_index) for exchange in self._exchanges]
        return {"state": self._own_state(), "in_flight": in_flight}

    def load_state_dict(self, state: dict[str, Any], rounds_finished: int) -> None:
        require(
            shapes_of(state["state"]) == shapes_of(self._own_state()),
            "the checkpoint does not fit the algorithm as its file is now; put that back",
        )
        copy_rows(state["state"], into=self._own_state())
        for fragment, (mean, round_index) in enumerate(state["in_flight"]):
            if mean is not None:
                self._exchanges[fragment].restore(mean, When(round_index, fragment))
