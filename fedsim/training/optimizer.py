"""SGD and AdamW as torch defines them, on a row for each client and with a rate for each."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.settings.groups import OptimizerSettings
from fedsim.training.layout import Rows

_BETA2, _EPS = 0.999, 1e-8
_LONG_ROW = 50_000
"""From this length, one fused pass over each row beats four passes over all of them."""


def unit_steps(step: np.ndarray, momentum: float, nesterov: bool) -> np.ndarray:
    """How far SGD at rate 1 moves under a constant unit gradient, at this step (from 0) since a reset."""
    velocity = (1 - momentum ** (step + 1)) / (1 - momentum)
    return 1 + momentum * velocity if nesterov else velocity


class RowOptimizer:
    def __init__(self, settings: OptimizerSettings) -> None:
        self.settings = settings

    @property
    def is_plain_descent(self) -> bool:
        settings = self.settings
        return settings.optimizer == "sgd" and not (
            settings.momentum or settings.weight_decay or settings.clip_grad
        )

    def state(self, weights: Tensor) -> Rows:
        """Fresh state for these rows."""
        if self.settings.optimizer == "adamw":
            moments = {f"optimizer/{name}": torch.zeros_like(weights) for name in ("first", "second")}
            return moments | {"optimizer/steps": weights.new_zeros(len(weights), 1, dtype=torch.float64)}
        return {"optimizer/velocity": torch.zeros_like(weights)} if self.settings.momentum else {}

    def clip(self, grad: Tensor) -> None:
        if self.settings.clip_grad:
            grad *= (self.settings.clip_grad / (grad.norm(dim=1, keepdim=True) + 1e-6)).clamp_(max=1)

    def step(self, x: Tensor, grad: Tensor, state: Rows, lr: Tensor, unused: list[slice]) -> None:
        """Update `x` and `state`, using up `grad`. As in torch, weights without a gradient stay put."""
        if self.settings.optimizer == "adamw":
            state["optimizer/steps"] += 1
        rule = self._adamw if self.settings.optimizer == "adamw" else self._sgd
        starts, stops = [0, *(s.stop for s in unused)], [*(s.start for s in unused), x.shape[1]]
        for start, stop in zip(starts, stops, strict=True):
            if start < stop:
                rule(x[:, start:stop], grad[:, start:stop], state, slice(start, stop), lr)

    def _sgd(self, x: Tensor, grad: Tensor, state: Rows, span: slice, lr: Tensor) -> None:
        settings = self.settings
        if x.is_cpu and settings.momentum and x.shape[1] >= _LONG_ROW:
            rule: dict[str, Any] = {
                "dampening": 0.0,
                "maximize": False,
                "is_first_step": False,
                "nesterov": settings.nesterov,
            }
            rule |= {"weight_decay": settings.weight_decay, "momentum": settings.momentum}
            for row, own, velocity, rate in zip(
                x, grad, state["optimizer/velocity"][:, span], lr, strict=True
            ):
                torch._fused_sgd_([row], [own], [velocity], lr=rate, **rule)
            return
        if settings.weight_decay:
            grad.add_(x, alpha=settings.weight_decay)
        if settings.momentum:
            velocity = state["optimizer/velocity"][:, span]
            torch.add(grad, velocity, alpha=settings.momentum, out=velocity)
            grad = grad.add_(velocity, alpha=settings.momentum) if settings.nesterov else velocity
        x.addcmul_(grad, lr, value=-1)

    def _adamw(self, x: Tensor, grad: Tensor, state: Rows, span: slice, lr: Tensor) -> None:
        beta1, steps = self.settings.momentum, state["optimizer/steps"]
        first = state["optimizer/first"][:, span].lerp_(grad, 1 - beta1)
        second = state["optimizer/second"][:, span].mul_(_BETA2).addcmul_(grad, grad, value=1 - _BETA2)
        torch.sqrt(second, out=grad).mul_((1 - _BETA2**steps).rsqrt().to(x.dtype)).add_(_EPS)
        x.mul_(1 - lr * self.settings.weight_decay)
        x.addcmul_(torch.div(first, grad, out=grad), (lr / (1 - beta1**steps)).to(x.dtype), value=-1)
