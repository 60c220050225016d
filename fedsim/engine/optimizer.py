"""SGD and AdamW as torch defines them, and Muon, on a row for each client and with a rate for each."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedsim.engine.muon import Muon
from fedsim.settings.groups import OptimizerSettings
from fedsim.state.layout import Layout
from fedsim.util.tensors import Rows

_BETA1_BESIDE_MUON = 0.9
_EPS = 1e-8
_LONG_ROW = 50_000
"""From this length, one fused pass over each row beats four passes over all of them on a CPU."""
_LONG_ROW_ON_GPU = 2**22
"""The fused kernel gives each block of threads 65,536 weights, so a shorter row leaves most of a GPU idle."""


class RowOptimizer:
    """Holds only its settings. The state is the clients' own, under keys that begin with `optimizer/`."""

    def __init__(self, settings: OptimizerSettings, layout: Layout | None = None, bf16: bool = False) -> None:
        """Without the model's `layout`, it treats all weights alike. `bf16` is for Muon's products."""
        self.settings = settings
        self._muon = Muon(settings, layout, bf16) if layout and settings.optimizer == "muon" else None
        self._decays = _in_matrices(layout) if layout and settings.decay_vectors is False else None

    @property
    def is_plain_descent(self) -> bool:
        settings = self.settings
        return settings.optimizer == "sgd" and not (
            settings.momentum or settings.weight_decay or settings.clip_grad or settings.micro_batch
        )

    def initial_state(self, weights: Tensor) -> Rows:
        """Zeros for these rows, which take no memory and cannot be written to."""
        zeros = weights.new_zeros(()).expand_as(weights)
        if self.settings.optimizer != "sgd":
            steps = weights.new_zeros(len(weights), 1, dtype=torch.float64)
            return {"optimizer/first": zeros, "optimizer/second": zeros, "optimizer/steps": steps}
        return {"optimizer/velocity": zeros} if self.settings.momentum else {}

    def reach(self, rates: np.ndarray) -> np.ndarray:
        """How far a gradient of 1 would move each client from rest, at these [step, client] rates."""
        momentum = self.settings.momentum
        velocity = (1 - momentum ** (np.arange(len(rates)) + 1)) / (1 - momentum)
        unit_steps = 1 + momentum * velocity if self.settings.nesterov else velocity
        return unit_steps @ rates

    def clip(self, grad: Tensor) -> None:
        if self.settings.clip_grad:
            grad *= (self.settings.clip_grad / (grad.norm(dim=1, keepdim=True) + 1e-6)).clamp_(max=1)

    def step(self, x: Tensor, grad: Tensor, state: Rows, lr: Tensor, untouched: list[slice]) -> None:
        """Update `x` and `state`, using up `grad`. As in torch, weights without a gradient stay put."""
        if self.settings.optimizer == "muon":
            assert self._muon
            self._muon.step(x, grad, state["optimizer/first"], lr, untouched)
            # The other weights take AdamW's step.
            untouched = sorted([*untouched, *self._muon.spans], key=lambda span: span.start)
            lr = lr * self.settings.adam_ratio
        if self.settings.optimizer != "sgd":
            state["optimizer/steps"] += 1
        rule = self._sgd if self.settings.optimizer == "sgd" else self._adamw
        starts = [0, *(span.stop for span in untouched)]
        stops = [*(span.start for span in untouched), x.shape[1]]
        for start, stop in zip(starts, stops, strict=True):
            if start < stop:
                rule(x[:, start:stop], grad[:, start:stop], state, slice(start, stop), lr)

    def _sgd(self, x: Tensor, grad: Tensor, state: Rows, span: slice, lr: Tensor) -> None:
        settings = self.settings
        weight_decay = settings.weight_decay
        if self._decays is not None:
            grad.addcmul_(x, self._decays[span], value=weight_decay)
            weight_decay = 0.0
        if settings.momentum and _fusing_pays(x):
            velocities = state["optimizer/velocity"][:, span]
            for client in range(len(x)):
                sgd(
                    [x[client]],
                    [grad[client]],
                    [velocities[client]],
                    lr=float(lr[client]) if x.is_cpu else lr[client, 0],
                    weight_decay=weight_decay,
                    momentum=settings.momentum,
                    nesterov=settings.nesterov,
                    dampening=0.0,
                    maximize=False,
                    fused=True,
                )
            return
        if weight_decay:
            grad.add_(x, alpha=weight_decay)
        if settings.momentum:
            velocity = state["optimizer/velocity"][:, span]
            torch.add(grad, velocity, alpha=settings.momentum, out=velocity)
            grad = grad.add_(velocity, alpha=settings.momentum) if settings.nesterov else velocity
        x.addcmul_(grad, lr, value=-1)

    def _adamw(self, x: Tensor, grad: Tensor, state: Rows, span: slice, lr: Tensor) -> None:
        beta1 = _BETA1_BESIDE_MUON if self._muon else self.settings.momentum
        beta2 = self.settings.beta2
        steps = state["optimizer/steps"]
        if self._decays is not None and x.is_cpu and _fusing_pays(x):
            self._fused_adamw(x, grad, state, span, lr, beta1)
            return
        first = state["optimizer/first"][:, span].lerp_(grad, 1 - beta1)
        second = state["optimizer/second"][:, span].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if self._decays is None:
            x.mul_(1 - lr * self.settings.weight_decay)
        else:
            x.addcmul_(torch.mul(x, self._decays[span], out=grad), lr, value=-self.settings.weight_decay)
        torch.sqrt(second, out=grad).mul_((1 - beta2**steps).rsqrt().to(x.dtype)).add_(_EPS)
        x.addcmul_(torch.div(first, grad, out=grad), (lr / (1 - beta1**steps)).to(x.dtype), value=-1)

    def _fused_adamw(
        self, x: Tensor, grad: Tensor, state: Rows, span: slice, lr: Tensor, beta1: float
    ) -> None:
        """Two passes over each row of a CPU: one to decay the matrices, and torch's kernel for the rest."""
        for client in range(len(x)):
            rate = float(lr[client])
            x[client].addcmul_(x[client], self._decay_shares[span], value=-rate * self.settings.weight_decay)
            adamw(
                [x[client]],
                [grad[client]],
                [state["optimizer/first"][client, span]],
                [state["optimizer/second"][client, span]],
                [],
                # It counts this step itself.
                [state["optimizer/steps"][client, 0].float() - 1],
                lr=rate,
                beta1=beta1,
                beta2=self.settings.beta2,
                weight_decay=0.0,
                eps=_EPS,
                amsgrad=False,
                maximize=False,
                fused=True,
            )

    @cached_property
    def _decay_shares(self) -> Tensor:
        """`_decays` as numbers, which a CPU would otherwise make of them in every step."""
        assert self._decays is not None
        return self._decays.float()


def _in_matrices(layout: Layout) -> Tensor:
    """For each column of a row, whether its weight has two axes or more."""
    found = torch.zeros(layout.size["weights"], dtype=torch.bool)
    for slot in layout.slots["weights"]:
        found[slot.span] = len(slot.shape) >= 2
    return found.to(layout.device)


def _fusing_pays(x: Tensor) -> bool:
    if x.is_cpu:
        return x.shape[1] >= _LONG_ROW
    # The kernel reads a rate that lies on the GPU only as fp32.
    return x.is_cuda and x.dtype == torch.float32 and x.shape[1] >= _LONG_ROW_ON_GPU
