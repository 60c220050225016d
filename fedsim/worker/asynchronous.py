"""One worker's part in asynchronous training.

A message depends only on the model that its client downloaded. So clients train in ordinary waves, as
soon as that model exists, and their messages wait until the timetable has them arrive.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedsim.errors import Stopped
from fedsim.exchange.uplink import When
from fedsim.network.round import Round, Timing
from fedsim.network.timetable import Interval, Job, Timetable, turn_of
from fedsim.orders import Asynchronous
from fedsim.state.received import read_by_clients
from fedsim.state.wave import Wave
from fedsim.util.reachable import Reachable
from fedsim.util.tensors import Rows, cloned, upload
from fedsim.worker.in_flight import InFlight
from fedsim.worker.timed import TimedWorker


class AsynchronousWorker(TimedWorker):
    """Owns the messages in flight, and the versions of the server that untrained jobs start from.

    With a large buffer, the jobs of one version fill a wave and are trained in their own round. With a
    small one, jobs wait until one of them is due. All are then trained together, each from its own version.
    """

    order: Asynchronous
    measures_drift: ClassVar[bool] = False

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        plan = self._plan
        hooks = self._server.hooks
        assert plan.concurrency
        self._timetable = Timetable(
            self._clients.devices, plan.steps, plan.concurrency, plan.cohort_size, *self._message_bytes
        )
        self._in_flight = InFlight(hooks.server.x, self.exchange.layout.length)
        self._mixes_versions = bool(self._store.schema.received)
        self._tells_staleness = Reachable(type(hooks.algorithm), hooks.defined).mentions("staleness")
        """That takes a look ahead in the timetable, as far as the slowest client's arrival."""
        self._interval = Interval([], {})
        self._waiting: list[Job] = []
        """Started in earlier rounds, and not yet trained."""
        self._versions: dict[int, Rows] = {}
        self._due: list[Job] = []
        """To be trained in this round."""
        self._jobs: list[Job] = []
        """Of the wave in hand."""
        self._when = When(0)
        if self.exchange.uplink.holds_messages:
            # A rule takes one client's messages in their order, which only one worker can know.
            self._clients.stateless = False

    def cohort(self, round_index: int, secret: str) -> np.ndarray:
        self._interval = self._timetable.interval(round_index)
        return np.array([job.client for job in self._interval.arrived])

    def trained_waves(self) -> Iterator[Wave]:
        untrained = self._waiting + self._interval.started
        can_wait = self._mixes_versions and self._interval.arrived.keys().isdisjoint(untrained)
        self._due = [] if can_wait else untrained
        with suppress(Stopped):
            for layer, jobs in enumerate(_in_layers(self._due)):
                self._when = When(turn_of(self.round_index, layer))
                for wave in self._clients.waves(np.array(sorted(jobs))):
                    self._jobs = [jobs[client] for client in wave.ids.tolist()]
                    self._train(wave)
                    yield wave

    def _train(self, wave: Wave) -> None:
        plan = self._plan
        self._clients.load(wave)
        self._guard().receive(wave)
        if self._tells_staleness:
            staleness = np.array([[self._timetable.staleness(job)] for job in self._jobs])
            wave.views.clients.staleness.copy_(upload(staleness, wave.views.grad.device))
        draws = self._clients.draws(wave, np.array([job.turn for job in self._jobs]))
        rates = plan.rates(np.array([job.version for job in self._jobs]), plan.steps[wave.ids])
        self._clients.take_steps(wave, draws, rates, self._when)

    def download(self, wave: Wave) -> None:
        if not self._mixes_versions:
            super().download(wave)
            return
        versions = [self._versions.get(job.version, self._present) for job in self._jobs]
        parts = wave.views.parts
        for kind in self._server.shared:
            parts[kind].copy_(torch.cat([version[kind] for version in versions]))
        for key, rows in wave.views.clients.received.items():
            rows.copy_(parts["weights"] if key == "x" else torch.cat([version[key] for version in versions]))

    @cached_property
    def _present(self) -> Rows:
        """Views of all that a client downloads."""
        state = {key: row for key, row in read_by_clients(self._server).items() if key != "x"}
        return self._server.shared | state

    def send(self, wave: Wave) -> None:
        clients = wave.views.clients
        pieces = self.exchange.transmit(wave, self._server.hooks.send(clients), self._when)
        scores = wave.views.tensors["scores"].clone()
        origins = self._origins(clients.received.get("x"))
        for row, job in enumerate(self._jobs):
            message = self._in_flight.put(job, scores[row])
            for start, rows in pieces.items():
                into = message[start : start + rows.shape[1]]
                if start in origins:
                    torch.add(rows[row], origins[start].expand_as(rows)[row], out=into)
                else:
                    into.copy_(rows[row])
        self.keep(wave)

    def _origins(self, x: Tensor | None = None) -> dict[int, Tensor]:
        """The pieces that count as a change from the server's values on arrival, and those values now.

        Running statistics always do. Stale changes of a variance would add up, and take it below 0.
        """
        layout = self.exchange.layout
        server = self._server
        origins = {}
        if self.order.mixes_models:
            origins[layout.spans["delta"].start] = server.shared["weights"] if x is None else x
        if server.statistics:
            dtype = self.exchange.reducer.like.dtype
            origins[layout.entries_length] = torch.cat(
                [row.to(dtype) for row in server.statistics.values()], 1
            )
        return origins

    def commit(self) -> None:
        try:
            super().commit()
        except Stopped:
            for job in self._in_flight.parcels.keys() & self._due:
                self._in_flight.take(job)
            raise
        if self._due:
            self._waiting = []
            self._versions = {}
        elif self._interval.started:
            self._waiting += self._interval.started
            self._versions[self.round_index] = cloned(self._present)

    def start_mean(self) -> None:
        exchange = self.exchange
        exchange.clear()
        shares = self._plan.shares(self._cohort)
        weights = np.array([self.order.weight(trip.staleness) for trip in self._interval.arrived.values()])
        uplink = exchange.uplink
        if not uplink.holds_messages and len(uplink.vectors) == len(uplink.layout.shapes):
            # The running sum weighs them in passing.
            shares = shares * weights
            weights = np.ones(len(shares))
        shares_there = upload(shares, exchange.reducer.like.device)
        origins = self._origins()
        scores = []
        samples = 0
        for place, job in enumerate(self._interval.arrived):
            if job not in self._in_flight.parcels:
                continue
            message, own_scores = self._in_flight.take(job)
            for start, values in origins.items():
                message[start : start + values.shape[1]].sub_(values[0])
            self._weigh(message, float(weights[place]))
            one = slice(place, place + 1)
            exchange.add_pieces(self._cohort[one], shares[one], shares_there[one], {0: message[None]})
            scores.append(own_scores)
            samples += int(self._plan.samples[job.client])
        if scores:
            self._clients.metrics.add(torch.stack(scores))
            self._clients.metrics.latest_samples = samples
        exchange.start(When(self.round_index))

    def _weigh(self, message: Tensor, weight: float) -> None:
        """A single number, such as FedNova's reach, is bookkeeping and counts in full."""
        layout = self.exchange.layout
        if weight != 1:
            for entry in self.exchange.uplink.vectors:
                message[layout.spans[entry]].mul_(weight)
            message[layout.entries_length :].mul_(weight)

    def for_the_clock(self, usual: Round) -> Round:
        trips = tuple(self._interval.arrived.values())
        return self._timed(
            usual, "asynchronous", Timing(trips[-1].arrived, len(self._interval.started), trips)
        )

    def state_dict(self) -> dict[str, Any]:
        own = [
            {"job": list(job), "message": parcel.message.cpu(), "scores": parcel.scores.to("cpu", copy=True)}
            for job, parcel in self._in_flight.parcels.items()
        ]
        return {
            "parcels": self._control.group.gather(own),
            "waiting": [list(job) for job in self._waiting],
            "versions": self._versions,
        }

    def load_state_dict(self, state: dict[str, Any], rounds_finished: int) -> None:
        group = self._control.group
        device = self.exchange.reducer.like.device
        for rank, parcels in enumerate(state["parcels"]):
            for parcel in parcels:
                job = Job(*parcel["job"])
                host = rank % group.size if self._clients.stateless else self._clients.worker_of[job.client]
                if host == group.rank:
                    self._in_flight.put(job, parcel["scores"].to(device)).copy_(parcel["message"])
        self._waiting = [Job(*job) for job in state["waiting"]]
        self._versions = {
            version: {key: row.to(device) for key, row in rows.items()}
            for version, rows in state["versions"].items()
        }
        for round_index in range(rounds_finished):
            self._control.heartbeat.beat()
            self._timetable.interval(round_index)


def _in_layers(jobs: list[Job]) -> list[dict[int, Job]]:
    """Each job under its client. A client's second job needs the state that its first one leaves."""
    layers: list[dict[int, Job]] = []
    counts: dict[int, int] = {}
    for job in jobs:
        layer = counts.get(job.client, 0)
        counts[job.client] = layer + 1
        if layer == len(layers):
            layers.append({})
        layers[layer][job.client] = job
    return layers
