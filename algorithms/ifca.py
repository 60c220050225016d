from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Algorithm, Clients, Defaults, Message, Server, bounded
from fedsim.cohort import Inbox

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class IFCA(Algorithm):
    """IFCA: the server has several models, and each client trains the one that fits its data best.

    Each model moves by the plain mean of its clients' changes. The global model is the one most chosen.
    Ghosh et al., "An efficient framework for clustered federated learning" (2020).
    https://arxiv.org/abs/2006.04088
    """

    family: ClassVar[str] = "Personalised"
    defaults: ClassVar[Defaults] = {"weighting": "uniform", "keep_momentum": False, "topology": "server"}

    clusters: int = bounded(4, at_least=1)
    """The number of models."""

    def init(self, clients: Clients, server: Server) -> None:
        models = server.x.repeat(self.clusters, 1)
        for cluster in range(1, self.clusters):
            models[cluster] = server.redrawn(cluster)
        server.state["models"] = models
        server.state["statistics"] = clients.statistics.repeat(self.clusters, 1)
        server.state["largest"] = server.x.new_zeros(1).long()
        clients.state["cluster"] = server.x.new_zeros(1).long()

    def receive(self, clients: Clients, server: Server) -> None:
        clients.state["cluster"] = self._best(clients, server)
        clients.x, clients.statistics = self._models(server, clients.state["cluster"])

    def send(self, clients: Clients, server: Server) -> Message:
        cluster = clients.state["cluster"]
        x, statistics = self._models(server, cluster)
        return {"cluster": cluster, "models": clients.x - x, "statistics": clients.statistics - statistics}

    def aggregate(self, server: Server, inbox: Inbox) -> Message:
        chosen = inbox.rows("cluster").long()
        members = inbox.weights.new_zeros(self.clusters, len(inbox)).scatter(
            0, chosen[None], inbox.weights[None]
        )
        sizes = members.sum(1, keepdim=True)
        for name in ("models", "statistics"):
            server.state[name] += inbox.combine(name, members / sizes.where(sizes > 0, 1))
        server.state["largest"] = sizes.argmax(0)
        return inbox.mean()

    def update(self, server: Server, mean: Message) -> None:
        server.x = self.global_model(server)[0]

    def local_model(self, clients: Clients, server: Server) -> tuple[Tensor, Tensor]:
        return self._models(server, self._best(clients, server))

    def global_model(self, server: Server) -> tuple[Tensor, Tensor]:
        x, statistics = self._models(server, server.state["largest"])
        return x[0], statistics[0]

    def _best(self, clients: Clients, server: Server) -> Tensor:
        import torch

        pairs = zip(server.state["models"], server.state["statistics"], strict=True)
        return torch.cat([clients.full_loss(x, statistics) for x, statistics in pairs], 1).argmin(1)

    def _models(self, server: Server, clusters: Tensor) -> tuple[Tensor, Tensor]:
        return server.state["models"][clusters], server.state["statistics"][clusters]
