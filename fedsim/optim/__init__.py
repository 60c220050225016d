"""fedsim's algorithms as optimizers for your own training loop, with one client in each process.

    optimizer = OverlapLocalSGD(model, lr=0.1, tau=2, alpha=0.6, gmf=0.7, momentum=0.9)
    ...
    loss.backward(); optimizer.step(); optimizer.zero_grad()
    optimizer.average()

Only `average` and `global_model` communicate, so a step that `GradScaler` skips on one rank hangs nothing.
"""

from typing import Any

import torch
from torch import nn

from fedsim.algorithm import Algorithm
from fedsim.algorithms.localsgd import LocalSGD as _LocalSGD
from fedsim.algorithms.overlap import Overlap
from fedsim.optim.wrapped import Wrapped, require_model

__all__ = ["LocalSGD", "OverlapLocalSGD", "Wrapped", "wrap"]


def wrap(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    algorithm: Algorithm | type[Algorithm] | str,
    tau: int = 1,
    **options: Any,
) -> Wrapped:
    """Run `algorithm` (an instance, a class or a name) on top of any torch optimizer.

    Every rank must call it, with the model on its device; rank 0's weights are broadcast. The options:
    `samples` weights this rank in the mean (default: all alike); `keep_momentum` overrides whether the
    optimizer's state outlives a round; `steps_per_epoch` serves algorithms that count epochs;
    `seed` decides what the algorithm's `init` and `update` draw, and must be the same on every rank.
    """
    return Wrapped(model, optimizer, algorithm, tau, **options)


class LocalSGD(Wrapped):
    """Local SGD, with global momentum if `gmf` is above 0. Other keywords go to `torch.optim.SGD`."""

    def __init__(self, model: nn.Module, lr: float, tau: int, gmf: float = _LocalSGD.gmf, **sgd: Any) -> None:
        super().__init__(model, _sgd(model, lr, sgd), _LocalSGD(gmf=gmf), tau)


class OverlapLocalSGD(Wrapped):
    """Overlap-Local-SGD, whose average runs behind the next steps. Other keywords go to `torch.optim.SGD`."""

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        tau: int,
        alpha: float = Overlap.alpha,
        gmf: float = Overlap.gmf,
        **sgd: Any,
    ) -> None:
        super().__init__(model, _sgd(model, lr, sgd), Overlap(gmf=gmf, alpha=alpha), tau)


def _sgd(model: nn.Module, lr: float, options: dict[str, Any]) -> torch.optim.SGD:
    require_model(model)
    return torch.optim.SGD(model.parameters(), lr, **options)
