from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Algorithm, Clients, Defaults, Message, Server, bounded

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class FedProto(Algorithm):
    """FedProto: clients share no weights, only the mean features of each class.

        loss <- loss + lam * mean((r - P_y)^2)        (r is the input of the model's head)
        P_c <- the mean, over the clients that have class c, of its mean r in their last epoch

    A client predicts the class of the nearest P_c, which is scored as personal_acc.
    Tan et al., "FedProto: federated prototype learning across heterogeneous clients" (2022).
    https://arxiv.org/abs/2105.00243
    """

    family: ClassVar[str] = "Local objectives"
    defaults: ClassVar[Defaults] = {"weighting": "uniform", "keep_momentum": False, "topology": "server"}
    needs_classes: ClassVar[bool] = True
    needs_mean: ClassVar[bool] = True
    sends_changes: ClassVar[bool] = False

    lam: float = bounded(1.0, at_least=0)
    """The weight of the distance to the prototypes."""

    def personal_layers(self, model: nn.Module) -> list[nn.Module]:
        return [model]

    def init(self, clients: Clients, server: Server) -> None:
        clients.state["sums"] = clients.x.new_zeros(1, clients.classes, clients.features)
        clients.state["counts"] = clients.x.new_zeros(1, clients.classes, 1)
        server.state["prototypes"] = clients.state["sums"][0]
        server.state["known"] = clients.state["counts"][0] > 0

    def loss(self, clients: Clients, server: Server) -> Tensor:
        own = clients.batch.forward()
        r = own.features.flatten(2)
        y = clients.batch.data["y"]
        in_last_epoch = clients.steps - clients.step <= clients.steps_per_epoch
        counted = (clients.batch.real & in_last_epoch).to(r.dtype)
        members = r.new_zeros(len(y), clients.classes, y.shape[1]).scatter(1, y[:, None], counted[:, None])
        clients.state["sums"] += members @ r.detach()
        clients.state["counts"] += members.sum(2, keepdim=True)
        distance = (r - server.state["prototypes"][y]).square().mean(2)
        return own.loss + self.lam * server.state["known"].flatten()[y] * distance

    def send(self, clients: Clients, server: Server) -> Message:
        sums = clients.state["sums"]
        counts = clients.state["counts"]
        message = {"prototypes": sums / counts.clamp(min=1), "has": counts > 0}
        sums.zero_()
        counts.zero_()
        return message

    def update(self, server: Server, mean: Message) -> None:
        was_sent = mean["has"] > 0
        prototypes = mean["prototypes"] / mean["has"]
        server.state["prototypes"] = prototypes.where(was_sent, server.state["prototypes"])
        server.state["known"] |= was_sent

    def classify(self, server: Server, features: Tensor) -> Tensor:
        prototypes = server.state["prototypes"]
        # Minus the squared distance, apart from a term that is the same for all classes.
        scores = 2 * features.flatten(1) @ prototypes.T - prototypes.square().sum(1)
        return scores.where(server.state["known"].T, scores.amin(1, keepdim=True) - 1)
