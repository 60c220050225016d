"""One worker's clients: dealing them into waves, filling their rows, and training them."""

from functools import partial

import numpy as np

from fedsim.engine.graphs import Eager
from fedsim.engine.trainer import Trainer
from fedsim.exchange.uplink import When
from fedsim.experiment.batches import Batches, Draws
from fedsim.experiment.placement import assign_workers, count_waves
from fedsim.experiment.plan import Plan
from fedsim.network.devices import Devices
from fedsim.state.server import Download
from fedsim.state.store import ClientStore
from fedsim.state.wave import Wave
from fedsim.util.seeding import derive, seed_everything
from fedsim.util.tensors import Rows, copy_rows
from fedsim.worker.control import Control
from fedsim.worker.metrics import TrainMetrics


class HostedClients:
    """What can be done with a wave, in any order of round. A client that keeps anything never moves."""

    def __init__(
        self,
        plan: Plan,
        batches: Batches,
        store: ClientStore,
        trainer: Trainer,
        metrics: TrainMetrics,
        graphs: Eager,
        control: Control,
        devices: Devices,
    ) -> None:
        self._plan = plan
        self._batches = batches
        self.store = store
        self.trainer = trainer
        self.metrics = metrics
        self.devices = devices
        """All clients' simulated speeds and links."""
        self._graphs = graphs
        self._control = control
        self._group = control.group
        self.worker_of = assign_workers(plan.samples, self._group.size)
        self.stateless = not store.schema.kept and not plan.is_everyone
        """Clients that keep nothing can train anywhere, so each round's cohort is dealt out by its load."""

    def waves(self, cohort: np.ndarray, step: int = 0) -> list[Wave]:
        """This worker's waves, without the clients that have no such `step`."""
        plan = self._plan
        active = plan.steps[cohort] > step
        shares = np.zeros(len(cohort))
        shares[active] = 1 / plan.expected_cohort if plan.poisson else plan.shares(cohort[active])
        if self.stateless:
            worker_of = assign_workers(plan.samples[cohort], self._group.size)
        else:
            worker_of = self.worker_of[cohort]
        mine = np.flatnonzero(worker_of == self._group.rank)
        longest_first = np.lexsort((-plan.samples[cohort[mine]], -plan.steps[cohort[mine]]))
        count = count_waves(len(mine), self.store.shape.clients)
        waves = []
        for index, members in enumerate(np.array_split(mine[longest_first], count)):
            members = members[active[members]]
            if len(members):
                waves.append(Wave(cohort[members], shares[members], self.store.rows_for(index)))
        return waves

    def load(self, wave: Wave) -> None:
        """Fill the wave's rows with all that its clients have of their own."""
        self.store.load(wave)
        if self.store.schema.fresh:
            self._fill("reset", wave, self.store.schema.fresh)

    def receive(self, wave: Wave, download: Download) -> None:
        self._fill("download", wave, download.model)

    def _fill(self, kind: str, wave: Wave, rows: Rows) -> None:
        parts = wave.views.parts
        work = partial(copy_rows, rows, into=parts)
        sources = tuple(row.data_ptr() for row in rows.values())
        self._graphs.run(
            (kind, wave.rows, len(wave), sources), work, lambda: {name: parts[name] for name in rows}
        )

    def draws(self, wave: Wave, round_index: int | np.ndarray) -> Draws:
        return self._batches.draws(round_index, wave.ids, self.store.shape.width)

    def train(self, wave: Wave, draws: Draws, rates: np.ndarray, when: When, update: bool = True) -> None:
        """Take the drawn steps at these [step, client] rates, and count their scores."""
        self.take_steps(wave, draws, rates, when, update)
        count = partial(self.metrics.add, wave.views.tensors["scores"])
        self._graphs.run(("count", wave.rows, len(wave)), count, self.metrics.tensors)
        self.metrics.latest_samples = int(draws.sizes.sum())

    def take_steps(
        self, wave: Wave, draws: Draws, rates: np.ndarray, when: When, update: bool = True
    ) -> None:
        seed_everything(derive(self._plan.settings.seed, "dropout", *when, int(wave.ids[0])))
        self.trainer.begin(wave, rates, draws)
        if self.trainer.local:
            self.trainer.local.start(wave, len(rates), *when)
        self.trainer.train(wave, draws, self._control.beat, update)
