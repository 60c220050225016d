from dataclasses import dataclass

from fedsim.algorithm import Server
from fedsim.algorithms.localsgd import LocalSGD
from fedsim.errors import require


@dataclass(frozen=True)
class PostLocal(LocalSGD):
    """Post-local SGD: all-reduce SGD until a given epoch, then Local SGD.

    Every client takes the shared momentum with it at the switch.
    Lin et al., "Don't use large mini-batches, use local SGD" (2020).
    """

    switch_epoch: float = 2.0
    """Rounds that start before this epoch average at every step."""

    def validate(self, clients: int) -> None:
        super().validate(clients)
        require(self.switch_epoch >= 0, f"--switch-epoch must be at least 0, not {self.switch_epoch}")

    def lockstep(self, server: Server) -> bool:
        # A whole number of epochs may be computed as a hair less.
        return server.epoch < self.switch_epoch - 1e-9
