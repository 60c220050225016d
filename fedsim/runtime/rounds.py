"""One worker's part in a round, in each of the three orders: blocking, overlapped and lockstep."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.errors import Stopped
from fedsim.network.clock import Mode, Round
from fedsim.runtime.job import Job
from fedsim.runtime.kit import Kit
from fedsim.runtime.placement import spread
from fedsim.runtime.pulse import Pulse
from fedsim.runtime.tally import Drift, Tally
from fedsim.seeding import derive, seed_everything
from fedsim.stages.exchange import Exchange, Reducer
from fedsim.stages.privacy import new_secret
from fedsim.stages.uplink import faulty_clients
from fedsim.training.batches import LABEL, Batches
from fedsim.training.layout import Rows, cloned, shift
from fedsim.training.local import Trainer, Wave
from fedsim.training.store import Store

Party = tuple[np.ndarray, np.ndarray]
"""The clients of one wave, and their shares of the mean."""


class Rounds:
    """A round that is stopped changes nothing: `agree` raises `Stopped` on every worker before any commit."""

    def __init__(
        self,
        job: Job,
        kit: Kit,
        trainer: Trainer,
        store: Store,
        reducer: Reducer,
        pulse: Pulse,
        agree: Callable[[], None],
    ) -> None:
        experiment = job.experiment
        self._settings, self._plan = experiment.settings, experiment.plan
        self._kit, self._trainer, self._reducer = kit, trainer, reducer
        self._pulse, self._agree, self._unused = pulse, agree, job.findings.traits.unused
        no_lone = job.findings.traits.smallest_batch > 1
        self._batches = Batches(self._plan, experiment.members, experiment.dataset.train.labels, no_lone)
        self._secret = reducer.group.everyones(new_secret(self._settings.stages))[0]
        self.wave_size = trainer.capacity
        """The most clients that this worker trains at once."""
        self._classes, stages = experiment.dataset.classes, self._settings.stages
        self._mislabel = faulty_clients(stages, self._plan.clients, self._settings.rounds.seed)
        self._mislabel &= stages.fault == "labels"
        self._in_flight: Exchange | Tensor | None = None
        self.store, self.tally = store, Tally(kit.layout.device)
        self.homes = spread(self._plan.samples, reducer.group.size)
        self.roaming = not kit.kept_bytes and self._plan.participation < 1
        """Clients that keep nothing have no home: each round's cohort is spread by its load."""

    def play(self, number: int, measure: bool) -> tuple[Round, float]:
        """Play round `number` (from 0). Returns what the clock needs, and the drift if told to `measure`."""
        plan, hooks = self._plan, self._kit.hooks
        server, cohort = hooks.server, plan.cohort(number, self._secret)
        hooks.reads.clear()
        server.round, server.epoch, server.lr = number, number * plan.epochs_per_round, plan.mean_rate(number)
        # Under privacy the true count would be a release of its own.
        server.cohort = plan.participation * plan.clients if plan.poisson else len(cohort)
        server.fraction = plan.participation if plan.poisson else plan.fraction(cohort)
        mode: Mode = (
            "overlapped" if hooks.algorithm.overlap else "lockstep" if hooks.in_lockstep() else "blocking"
        )
        drift = Drift(self._reducer, server.x) if measure and mode != "lockstep" else None
        orders = {"blocking": self._blocking, "overlapped": self._overlapped, "lockstep": self._lockstep}
        orders[mode](number, cohort, drift)
        self.tally.commit()
        for kind in ("weights", "buffers"):
            self.tally.watch(self._kit.model[kind], number + 1)
        uplink = self._kit.uplinks["lockstep" if mode == "lockstep" else "round"]
        statistics = self._kit.statistics["buffers"].nbytes if "buffers" in self._kit.statistics else 0
        read = self._kit.traffic.always_read | hooks.state_read()
        up = uplink.nbytes + statistics
        down = server.x.nbytes + sum(server.state[name].nbytes for name in read) + statistics
        played = Round(number + 1, cohort, plan.steps[cohort], up, down, mode, uplink.summable)
        return played, drift.result() if drift else 0.0

    def _blocking(self, number: int, cohort: np.ndarray, drift: Drift | None) -> None:
        exchange = self._open("round", number)
        for (clients, shares), wave in self._trained(number, cohort, drift):
            self._upload(exchange, (clients, shares), self._kit.hooks.send(wave.clients), wave, "round")
        self._commit()
        if len(cohort) or self._plan.poisson:
            exchange.launch(self._secret)
            self._kit.hooks.update(self._receive(exchange.result(), "round"))

    def _overlapped(self, number: int, cohort: np.ndarray, drift: Drift | None) -> None:
        kit, server = self._kit, self._kit.hooks.server
        for (clients, _), wave in self._trained(number, cohort, drift):
            self.store.stage(clients.tolist(), wave.parts, kit.kept("round"))
        self._commit()
        if (mean := self.in_flight()) is not None:
            rate, server.lr = server.lr, self._plan.mean_rate(number - 1)
            kit.hooks.update(self._receive(mean, "round"))
            server.lr = rate
        exchange = self._open("round", number)
        for clients, shares in self._parties(cohort):
            self._pulse.beat()
            wave = self._load(clients, self._plan.rates(number, self._plan.steps[clients]))
            self._upload(exchange, (clients, shares), kit.hooks.send(wave.clients), wave, "round")
            self.tally.watch(wave.weights, number + 1)
            self.store.commit()
        exchange.launch(self._secret)
        self._in_flight = exchange

    def _lockstep(self, number: int, cohort: np.ndarray, drift: Drift | None) -> None:
        kit, plan = self._kit, self._plan
        steps = int(plan.steps[cohort].max(initial=plan.poisson))
        shared = [*kit.model.values(), *kit.shared_optimizer.values()]
        before = [(tensor, tensor.clone()) for tensor in shared] if steps > 1 else []
        rates = plan.rates(number, np.array([max(steps, 1)]))
        draws = {int(c[0]): self._draws(number, c) for c, _ in self._parties(cohort)}
        try:
            for step in range(steps):
                exchange = self._open("lockstep", number, step)
                with suppress(Stopped):
                    for clients, shares in self._parties(cohort, step):
                        rate = rates[step : step + 1].repeat(len(clients), 1)
                        wave = self._load(clients, rate)
                        own = draws[int(clients[0])][step : step + 1, : len(clients)]
                        self._train(clients, own, rate, (number, step), update=False)
                        self._upload(exchange, (clients, shares), {"grad": wave.grad}, wave, "lockstep")
                self._agree()
                exchange.launch(self._secret)
                if step == 0 and not self._settings.optimizer.keep_momentum:
                    for tensor in kit.shared_optimizer.values():
                        tensor.zero_()
                self._shared_step(self._receive(exchange.result(), "lockstep")["grad"][None], rates[step, 0])
        except Stopped:
            for tensor, old in before:
                tensor.copy_(old)
            raise
        self.store.commit()

    def _shared_step(self, grad: Tensor, rate: float) -> None:
        kit = self._kit
        kit.optimizer.clip(grad)
        unused = [span for span in self._unused if not grad[:, span].any()]
        kit.optimizer.step(
            kit.model["weights"], grad, kit.shared_optimizer, grad.new_full((1, 1), rate), unused
        )

    def _parties(self, cohort: np.ndarray, step: int = 0) -> list[Party]:
        """This worker's waves, without the clients that have no such `step`. Long clients come first."""
        plan, group = self._plan, self._reducer.group
        active = plan.steps[cohort] > step
        shares = np.zeros(len(cohort))
        shares[active] = 1 / self._kit.hooks.server.cohort if plan.poisson else plan.shares(cohort[active])
        homes = spread(plan.samples[cohort], group.size) if self.roaming else self.homes[cohort]
        mine = np.flatnonzero(homes == group.rank)
        mine = mine[np.lexsort((-plan.samples[cohort[mine]], -plan.steps[cohort[mine]]))]
        waves = np.array_split(mine, max(1, -(-len(mine) // self.wave_size)))
        return [(cohort[rows], shares[rows]) for wave in waves if len(rows := wave[active[wave]])]

    def _trained(self, number: int, cohort: np.ndarray, drift: Drift | None) -> Iterator[tuple[Party, Wave]]:
        """Each of this worker's waves after its local steps, until it is told to stop."""
        with suppress(Stopped):
            for clients, shares in self._parties(cohort):
                rates = self._plan.rates(number, self._plan.steps[clients])
                wave = self._load(clients, rates)
                self._train(clients, self._draws(number, clients), rates, (number, 0), update=True)
                if drift:
                    drift.add(wave.clients.x, shares)
                yield (clients, shares), wave

    def _load(self, clients: np.ndarray, rates: np.ndarray) -> Wave:
        wave = self._trainer.begin(rates)
        self.store.load(clients.tolist(), wave.parts)
        return wave

    def _draws(self, number: int, clients: np.ndarray) -> np.ndarray:
        draws = self._batches.draws(number, clients, self._trainer.width)
        if self._mislabel[clients].any():
            labels = draws[..., LABEL]
            np.subtract(
                self._classes - 1, labels, out=labels, where=self._mislabel[clients, None] & (labels >= 0)
            )
        return draws

    def _train(
        self, clients: np.ndarray, draws: np.ndarray, rates: np.ndarray, when: tuple[int, int], update: bool
    ) -> None:
        seed = derive(self._settings.rounds.seed, "dropout", *when, int(clients[0]))
        seed_everything(seed)
        self._trainer.train(draws, rates, self._pulse.tick, update)
        self.tally.add(
            self._trainer.wave(0, len(clients)).scores, int((draws[..., LABEL] >= 0).sum()), when[0] + 1
        )

    def _open(self, uplink: str, number: int, step: int = 0) -> Exchange:
        statistics = sum(row.numel() for row in self._kit.statistics.values())
        return Exchange(self._reducer, self._kit.uplinks[uplink], (number, step), statistics)

    def _upload(self, exchange: Exchange, party: Party, message: Rows, wave: Wave, uplink: str) -> None:
        exchange.add(*party, message, wave.parts)
        if self._kit.statistics:
            changes = [wave.parts[kind] - start for kind, start in self._kit.statistics.items()]
            exchange.add_statistics(torch.cat(changes, 1).to(wave.grad.dtype), party[1])
        self.store.stage(party[0].tolist(), wave.parts, self._kit.kept(uplink))

    def _commit(self) -> None:
        self._agree()
        self.store.commit()

    def _receive(self, flat: Tensor, uplink: str) -> Rows:
        """Move the statistics by their mean change, and return the aggregated message."""
        shift(self._kit.statistics.values(), flat[self._kit.uplinks[uplink].length :])
        return self._kit.uplinks[uplink].unpack(flat)

    def in_flight(self) -> Tensor | None:
        """The overlapped aggregate that the next round will use, waited for."""
        if isinstance(self._in_flight, Exchange):
            self._in_flight = self._in_flight.result()
        return self._in_flight

    def global_model(self) -> Rows:
        """The server's model, with the clients' mean for whatever they keep for themselves."""
        kit = self._kit
        model = cloned(kit.model)
        parts = {k: part for k, part in kit.layout.parts(model).items() if k in kit.kept("round")}
        if not parts:
            return model
        first = self.store.kept.get(next(iter(parts)), {})
        trained = np.array(sorted(c for theirs in self._reducer.group.everyones(list(first)) for c in theirs))
        for key, part in parts.items() if len(trained) else ():
            mean, shares = self._reducer.sum(part.shape[1]), self._plan.shares(trained)
            for client, row in self.store.kept.get(key, {}).items():
                mean.add((row.to(part.device) - part).to(kit.layout.dtype), shares[trained == client])
            shift([part], mean.result())
        return model

    def state_dict(self) -> dict[str, Any]:
        """What every worker holds alike."""
        kit = self._kit
        state = {"model": kit.model, "server": kit.hooks.server.state, "optimizer": kit.shared_optimizer}
        return state | {"in_flight": self.in_flight(), "secret": self._secret}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensors in self.state_dict().items():
            for key, tensor in tensors.items() if isinstance(tensors, dict) else ():
                tensor.copy_(state[name][key])
        # A run of format 1 had no secret, and goes on with a fresh one.
        self._secret = state.get("secret", self._secret)
        flying = state["in_flight"]
        self._in_flight = None if flying is None else flying.to(self._kit.layout.device, copy=True)
