from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Defaults, Server


@dataclass(frozen=True)
class Sync(Algorithm):
    """All-reduce SGD: average the gradients at every step.

    It equals one worker with N times the batch, for AdamW too. --tau only sets how many such steps
    are logged as one round. Goyal et al., "Accurate, large minibatch SGD" (2017).
    https://arxiv.org/abs/1706.02677
    """

    defaults: ClassVar[Defaults] = {"tau": 1}

    def lockstep(self, server: Server) -> bool:
        return True
