"""One worker's part in a round whose steps all clients take together."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from fedsim.engine.optimizer import RowOptimizer
from fedsim.errors import Stopped
from fedsim.exchange.exchange import Exchange
from fedsim.exchange.uplink import When
from fedsim.experiment.batches import Draws
from fedsim.experiment.plan import Plan
from fedsim.orders import Lockstep
from fedsim.state.server import ServerState
from fedsim.state.wave import Wave
from fedsim.util.tensors import cloned, copy_rows
from fedsim.worker.clients import HostedClients
from fedsim.worker.control import Control


class LockstepWorker:
    """The simulator's `orders.lockstep.Stepper`. The server moves at each step, and back on a stop."""

    def __init__(
        self,
        plan: Plan,
        server: ServerState,
        clients: HostedClients,
        exchange: Exchange,
        optimizer: RowOptimizer,
        unused: list[slice],
        control: Control,
    ) -> None:
        """`unused` are the weights that got no gradient when the model was tried."""
        self.exchange = exchange
        self._plan = plan
        self._server = server
        self._clients = clients
        self._optimizer = optimizer
        self._unused = unused
        self._control = control
        self._round_index = 0
        self._cohort = np.arange(0)
        self._rates = np.zeros((0, 1))
        self._draws: dict[int, Draws] = {}
        """Of each wave, under its first client."""

    def play(self, round_index: int, cohort: np.ndarray) -> None:
        plan = self._plan
        # A private round that nobody joins still adds its noise.
        steps = int(plan.steps[cohort].max(initial=1 if plan.poisson else 0))
        if not steps:
            return
        self._round_index = round_index
        self._cohort = cohort
        self._rates = plan.rates(round_index, np.array([steps]))
        waves = self._clients.waves(cohort)
        self._draws = {int(wave.ids[0]): self._clients.draws(wave, round_index) for wave in waves}
        shared = self._server.model | self._server.optimizer | self._server.stages
        before = cloned(shared) if steps > 1 and self._control.interruptible else {}
        try:
            Lockstep.play(self)
        except Stopped:
            copy_rows(before, into=shared)
            raise
        self._clients.store.commit()

    def steps(self) -> Iterable[int]:
        return range(len(self._rates))

    def waves_with_gradients(self, step: int) -> Iterator[Wave]:
        self.exchange.clear()
        with suppress(Stopped):
            for wave in self._clients.waves(self._cohort, step):
                self._clients.load(wave)
                self._clients.receive(wave, self._server.download(with_statistics=True))
                draws = self._draws[int(wave.ids[0])].at(step, len(wave))
                rates = self._rates[step : step + 1].repeat(len(wave), axis=1)
                self._clients.train(wave, draws, rates, When(self._round_index, step), update=False)
                yield wave

    def send_gradients(self, wave: Wave, step: int) -> None:
        self.exchange.add(wave, {"grad": wave.views.grad}, When(self._round_index, step))
        store = self._clients.store
        store.keep(wave, store.schema.kept_after_lockstep)

    def step_together(self, step: int) -> None:
        self._control.confirm()
        self.exchange.start(When(self._round_index, step))
        mean = self.exchange.take()
        assert mean is not None
        grad = self.exchange.layout.unpack(mean)["grad"][None]
        state = self._server.optimizer
        if step == 0 and not self._optimizer.settings.keep_momentum:
            for tensor in state.values():
                tensor.zero_()
        self._optimizer.clip(grad)
        unused = [span for span in self._unused if not grad[:, span].any()]
        rate = grad.new_full((1, 1), self._rates[step, 0])
        self._optimizer.step(self._server.model["weights"], grad, state, rate, unused)
