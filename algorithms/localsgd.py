from dataclasses import dataclass

from fedsim.algorithm import Algorithm, Clients, Message, Server
from fedsim.errors import require


@dataclass(frozen=True)
class LocalSGD(Algorithm):
    """Local SGD: average the models every tau steps, with optional global momentum.

        u <- gmf * u - D / lr;  z <- z - lr * u        (D is the mean of x_i - z)

    Stich, "Local SGD converges fast and communicates little" (2019). With gmf above 0 it is
    BMUF (Chen and Huo, 2016) and SlowMo (Wang et al., 2020).
    """

    gmf: float = 0.0
    """Global momentum factor; 0 is plain averaging."""

    def validate(self, clients: int) -> None:
        require(0 <= self.gmf < 1, f"--gmf must be at least 0 and below 1, not {self.gmf}")

    def init(self, clients: Clients, server: Server) -> None:
        if self.gmf:
            server.state["u"] = server.zeros()

    def update(self, server: Server, mean: Message) -> None:
        # A user's scheduler may reach a rate of 0, where D / lr has no meaning.
        if self.gmf and server.lr:
            u = server.state["u"].mul_(self.gmf).sub_(mean["delta"], alpha=1 / server.lr)
            server.x.sub_(u, alpha=server.lr)
        else:
            server.x += mean["delta"]
