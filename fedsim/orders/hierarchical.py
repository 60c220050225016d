"""The round of hierarchical training: groups that average often, under a server that averages seldom."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from fedsim.algorithm import bounded
from fedsim.errors import require
from fedsim.needs import AVERAGING, PERSONAL_LAYERS, Needs
from fedsim.network.round import Mode
from fedsim.orders.guard import Guard
from fedsim.orders.order import Order, Wave, Worker


class GroupWorker(Worker[Wave], Protocol):
    """A `Worker` whose clients download from their group's server, and whose mean is one for each group."""

    def merge_groups(self) -> None:
        """Average the groups' models, by the weight of the clients that have trained since the last time."""


@dataclass(frozen=True)
class Hierarchical(Order):
    """Each group has a server that runs the algorithm. Every so many rounds their models are averaged."""

    mode: ClassVar[Mode] = "groups"

    groups: int = bounded(2, at_least=1)
    """Groups of clients with consecutive numbers, each with a server of its own."""
    group_rounds: int = bounded(4, at_least=1)
    """Rounds within the groups between two averages of all groups."""

    @property
    def starts_differ(self) -> bool:
        return True

    def group_of(self, clients: int) -> np.ndarray:
        """Each client's group. Their sizes differ by at most one."""
        return np.arange(clients) * self.groups // clients

    def play(self, worker: GroupWorker[Any]) -> None:  # type: ignore[override]
        for wave in worker.trained_waves():
            worker.send(wave)
        worker.commit()
        worker.start_mean()
        worker.update()
        if (worker.round_index + 1) % self.group_rounds == 0:
            worker.merge_groups()

    def check(self, settings: Any) -> None:
        name = settings.label
        rounds = settings.rounds
        algorithm = settings.algorithm
        allowed = AVERAGING | PERSONAL_LAYERS | {"loss", "receive"}
        Needs.of(algorithm).refuse_all_but(allowed, name, "a hierarchy cannot run")
        require(not algorithm.overlap, f"{name} is written for the overlapped order, and cannot take groups")
        require(
            not settings.stages.dp_clip,
            "the privacy noise is calibrated to one mean of the whole cohort, and a hierarchy takes one for "
            "each group; leave out --dp-clip",
        )
        if rounds.clients:
            require(
                self.groups <= rounds.clients, f"--groups {self.groups} exceeds --clients {rounds.clients}"
            )
            settings.stages.check_sizes(rounds.clients, (rounds.cohort or rounds.clients) // self.groups)


class GroupGuard(Guard[Wave]):
    """The `GroupWorker` that an order sees."""

    _worker: GroupWorker[Wave]

    def play(self) -> None:
        super().play()
        self._require(not self._holds_mean(), "call `worker.update()` in the round in which it sends")

    def merge_groups(self) -> None:
        self._require_boundary("calls `merge_groups`")
        self._require(not self._holds_mean(), "call `worker.update()` before it calls `merge_groups`")
        self._worker.merge_groups()
