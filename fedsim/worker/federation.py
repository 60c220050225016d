"""One worker's share of the clients and its copy of the server, advanced a round at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedsim.engine.graphs import Eager
from fedsim.errors import Stopped, require
from fedsim.exchange.exchange import Reducer
from fedsim.exchange.uplink import When
from fedsim.experiment.plan import Plan
from fedsim.network.clock import Round
from fedsim.orders import Lockstep
from fedsim.state.layout import Layout, add_flat_
from fedsim.state.server import ServerState
from fedsim.util.tensors import Rows, cloned, copy_rows, shapes_of, upload
from fedsim.worker.clients import HostedClients
from fedsim.worker.control import Control
from fedsim.worker.lockstep import LockstepWorker
from fedsim.worker.metrics import Drift
from fedsim.worker.rounds import RoundWorker
from fedsim.worker.selection import Selector


class Played(NamedTuple):
    for_clock: Round
    """Its download does not yet count the server's state."""
    reads: list[bool]
    """For each entry of the server's state, whether this worker's clients read it."""
    drift: float | None


@dataclass
class Federation:
    """All the tensors that a checkpoint holds. A round that is stopped leaves them as they were."""

    plan: Plan
    layout: Layout
    server: ServerState
    clients: HostedClients
    rounds: RoundWorker
    lockstep: LockstepWorker | None
    reducer: Reducer
    graphs: Eager
    control: Control
    secret: str
    """What a private run's cohorts and noise come from."""
    selector: Selector | None = None

    def play(self, round_index: int, measure_drift: bool) -> Played:
        hooks = self.server.hooks
        self._announce_round(round_index)
        if self.selector:
            cohort = self.selector.cohort(round_index)
        else:
            cohort = self.rounds.cohort(round_index, self.secret)
        self._announce_cohort(cohort)
        lockstep = self.lockstep if hooks.in_lockstep() else None
        measure_drift = measure_drift and self.rounds.measures_drift
        drift = Drift(self.reducer, hooks.server.x) if measure_drift and not lockstep else None
        if self.control.interruptible:
            self.clients.store.back_up()
        try:
            if lockstep:
                lockstep.play(round_index, cohort)
            else:
                self.rounds.play(round_index, cohort, drift)
        except Stopped:
            self.clients.store.roll_back()
            raise
        self.graphs.run(("end of round",), self._end_round, self.clients.metrics.tensors)
        reads = [f"state/{name}" in hooks.reads for name in hooks.server.state]
        played = self._for_the_clock(round_index, cohort, in_lockstep=lockstep is not None)
        if not self.rounds.measures_drift:
            return Played(played, reads, None)
        return Played(played, reads, drift.result() if drift else 0.0)

    def _announce_round(self, round_index: int) -> None:
        """Tell the algorithm which round this is."""
        plan = self.plan
        server = self.server.hooks.server
        server.round = round_index
        server.epoch = round_index * plan.epochs_per_round
        server.lr = plan.mean_rate(round_index)

    def _announce_cohort(self, cohort: np.ndarray) -> None:
        plan = self.plan
        server = self.server.hooks.server
        # Under privacy the true count would be a release of its own.
        server.cohort = plan.expected_cohort if plan.poisson else len(cohort)
        server.fraction = plan.participation if plan.poisson else plan.fraction(cohort)
        self.server.hooks.reads = set(self.server.hook_facts.steady_reads("correct"))
        self.server.hooks.logged.clear()

    def _end_round(self) -> None:
        metrics = self.clients.metrics
        for kind in ("weights", "buffers"):
            metrics.check_finite(self.server.model[kind])
        metrics.end_round()

    def _for_the_clock(self, round_index: int, cohort: np.ndarray, in_lockstep: bool) -> Round:
        exchange = self.lockstep.exchange if self.lockstep and in_lockstep else self.rounds.exchange
        means = 1 if in_lockstep else self.rounds.means_started
        if self.server.hooks.algorithm.pools_data:
            means = 0
        usual = Round(
            number=round_index + 1,
            clients=cohort,
            steps=self.plan.steps[cohort],
            up=means * (exchange.uplink.nbytes + self.server.statistics_bytes),
            down=means * self.server.download_bytes,
            mode=Lockstep.mode if in_lockstep else self.rounds.order.mode,
            summable=exchange.uplink.summable,
            polled=len(self.selector.polled) if self.selector else 0,
        )
        return usual if in_lockstep else self.rounds.for_the_clock(usual)

    def global_model(self) -> Rows:
        model = self.rounds.global_model(self._mean_model())
        self.server.hooks.global_model(*self.layout.shared_vectors(model))
        return model

    def _mean_model(self) -> Rows:
        """The server's model, with the clients' mean for whatever they keep of theirs."""
        model = cloned(self.server.model)
        store = self.clients.store
        parts = {key: part for key, part in self.layout.parts(model).items() if key in store.schema.kept}
        if not parts:
            return model
        kept = store.kept()
        own = list(kept.get(next(iter(parts)), {}))
        trained = np.array(sorted(client for ids in self.reducer.group.all_gather(own) for client in ids))
        if not len(trained):
            return model
        shares = upload(self.plan.shares(trained), self.layout.device)
        for key, part in parts.items():
            mean_change = self.reducer.sum(part.shape[1])
            for client, row in kept.get(key, {}).items():
                change = (row.to(part.device) - part).to(self.layout.dtype)
                place = np.searchsorted(trained, client)
                mean_change.add(change, shares[place : place + 1])
            add_flat_([part], mean_change.over_workers())
        return model

    def state_dict(self) -> dict[str, Any]:
        """What every worker holds alike. What clients keep is in their store."""
        exchange = self.rounds.exchange
        return self._server_state() | {
            "in_flight": exchange.wait(),
            "in_flight_round": exchange.started.round_index,
            "secret": self.secret,
            "order": self.rounds.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], rounds_finished: int) -> None:
        own = self._server_state()
        # Format 1 stored an optimizer for the server even where no round is in lockstep.
        saved: dict[str, Rows] = {
            name: state[name] if own[name] or name != "optimizer" else {} for name in own
        }
        require(
            shapes_of(saved) == shapes_of(own)
            and state["clients"].keys() <= {*self.clients.store.schema.kept},
            "the checkpoint does not fit the model and algorithm as their files are now; put them back",
        )
        for name, tensors in saved.items():
            copy_rows(tensors, into=own[name])
        self.clients.store.restore(state["clients"])
        if rounds_finished:
            # The hooks of an evaluation that is still owed see the server as that round left it.
            self._announce_round(rounds_finished - 1)
        self.rounds.load_state_dict(state.get("order", {}), rounds_finished)
        if state["in_flight"] is not None:
            # Earlier checkpoints do not say, and their means are all from the last round.
            started = state.get("in_flight_round", rounds_finished - 1)
            self.rounds.exchange.restore(state["in_flight"], When(started))

    def _server_state(self) -> dict[str, Rows]:
        server = self.server
        state = {"model": server.model, "server": server.hooks.server.state, "optimizer": server.optimizer}
        return state | {"stages": server.stages} if server.stages else state
