from dataclasses import dataclass

from fedsim.algorithm import Algorithm, Clients, Message, Server, bounded


@dataclass(frozen=True)
class LocalSGD(Algorithm):
    """Local SGD: average the models every tau steps, with optional global momentum.

        u <- gmf * u - D / lr;  z <- z - lr * u        (D is the mean of x_i - z)

    Stich, "Local SGD converges fast and communicates little" (2019).
    https://arxiv.org/abs/1805.09767
    With gmf above 0 it is BMUF (Chen and Huo, 2016) and SlowMo (Wang et al., 2020).
    https://arxiv.org/abs/1910.00643
    """

    gmf: float = bounded(0.0, at_least=0, below=1)
    """Global momentum factor; 0 is plain averaging."""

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
