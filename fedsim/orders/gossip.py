"""The round of decentralised training, in which clients hear only their neighbours on a graph."""

from dataclasses import dataclass
from typing import Any, ClassVar

from fedsim.algorithm import Algorithm, Defaults
from fedsim.errors import require
from fedsim.needs import AVERAGING, PERSONAL_LAYERS, Needs
from fedsim.network.round import Mode
from fedsim.orders.graph import MixingMatrix, mixings, spelled
from fedsim.orders.order import Order, Worker


@dataclass(frozen=True)
class Gossip(Order):
    """Each client is its own server, and its cohort is itself and its neighbours."""

    keeps_model: ClassVar[bool] = True
    mode: ClassVar[Mode] = "gossip"
    defaults: ClassVar[Defaults] = {"weighting": "uniform"}
    pushes: ClassVar[bool] = False
    """Whether senders choose the weights, so that those which a client hears need not add up to 1."""

    graph: str = "ring"
    """Who hears whom: ring, torus, exponential, one-peer, complete, or a file with an edge on each line."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "graph", spelled(self.graph))

    @property
    def starts_differ(self) -> bool:
        return True

    def mixings(self, clients: int) -> list[MixingMatrix]:
        return mixings(self.graph, clients, self.pushes)

    def play(self, worker: Worker[Any]) -> None:
        for wave in worker.trained_waves():
            worker.send(wave)
        worker.commit()
        # Each message goes to its sender's neighbours, and each client gets a mean of its own.
        worker.start_mean()
        worker.update()

    def check_algorithm(self, algorithm: Algorithm, name: str) -> None:
        needs = Needs.of(algorithm)
        needs.refuse_all_but(AVERAGING | PERSONAL_LAYERS | {"loss", "receive"}, name, "gossip cannot run")
        require(not algorithm.overlap, f"{name} is written for the overlapped order, and cannot gossip")
        require(not needs.mean, f"{name}'s server tracks a sum over all clients, and gossip has no server")

    def check(self, settings: Any) -> None:
        stages = settings.stages
        self.check_algorithm(settings.algorithm, settings.label)
        if settings.rounds.clients:
            self.mixings(settings.rounds.clients)
        require(
            settings.rounds.weighting == "uniform",
            "gossip ends at the plain mean of the clients, whatever their sizes; use --weighting uniform",
        )
        require(not settings.network.server_bandwidth, "gossip has no server; leave out --server-bandwidth")
        require(
            not stages.compress,
            "gossip sends whole models, where --compress would lose the weights and not just a part of their "
            "change; leave it out",
        )
        require(
            not stages.robust,
            f"--aggregate {stages.aggregate} compares a whole cohort's messages, and under gossip a client "
            "hears only its neighbours; leave it out",
        )
        require(
            not stages.faulty or stages.fault == "labels",
            f"--fault {stages.fault} corrupts a change, and gossip sends whole models; use --fault labels",
        )


@dataclass(frozen=True)
class PushSum(Gossip):
    """Gossip on any graph, one-way edges too. The algorithm sends a weight, and divides by what arrives."""

    pushes: ClassVar[bool] = True
