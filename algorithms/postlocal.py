from dataclasses import dataclass

from fedsim.algorithm import Server, bounded
from fedsim.algorithms.localsgd import LocalSGD


@dataclass(frozen=True)
class PostLocal(LocalSGD):
    """Post-local SGD: all-reduce SGD until a given epoch, then Local SGD.

    Every client takes the shared momentum with it at the switch.
    Lin et al., "Don't use large mini-batches, use local SGD" (2020).
    https://arxiv.org/abs/1808.07217
    """

    switch_epoch: float = bounded(2.0, at_least=0)
    """Rounds that start before this epoch average at every step."""

    def lockstep(self, server: Server) -> bool:
        # A whole number of epochs may be computed as a hair less.
        return server.epoch < self.switch_epoch - 1e-9
