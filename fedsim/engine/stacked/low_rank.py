"""A wide dense layer whose clients never get a copy of its weight while they train.

Under plain gradient descent a step on b samples changes the weight by a product of rank b. So a client's
weight is the server's plus `left.T @ right`, where each step has added b rows to both factors. All clients
share one product with the server's weight, and each adds a small correction of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedsim.engine.stacked.tensor import Stacked
from fedsim.state.layout import Views


class _Factors:
    """One layer's start, and its steps so far."""

    def __init__(self, weight: Tensor, rank: int, dtype: torch.dtype) -> None:
        clients, outputs, inputs = weight.shape
        self.start = weight.new_empty(outputs, inputs, dtype=dtype)
        self.left = weight.new_zeros(clients, rank, outputs)
        """Minus the rate times the gradient of the layer's output. A step not yet taken has zeros."""
        self.right = weight.new_zeros(clients, rank, inputs, dtype=dtype)
        """The layer's input."""
        self.placeholder = weight.new_full((), torch.nan).expand_as(weight)
        """What lies behind the module's `Withheld` weight meanwhile."""


class LowRankLayers:
    """Owns the factors of a wave's wide layers. From `begin` to `finish`, their rows are stale."""

    def __init__(
        self, views: Views, slots: Sequence[int], steps: int, width: int, dtype: torch.dtype
    ) -> None:
        """`views` are of the largest wave, and `slots` number its weights. Products are taken in `dtype`."""
        self._factors = {slot: _Factors(views["weights"][slot], steps * width, dtype) for slot in slots}
        self._places = torch.arange(steps * width, device=views["weights"][0].device).view(steps, width)
        self.latest: dict[int, LowRankWeight] = {}
        """Each slot's use in the latest step."""

    def tensors(self) -> dict[str, Tensor]:
        """What a step writes."""
        left = {f"left factor of weight {slot}": factors.left for slot, factors in self._factors.items()}
        right = {f"right factor of weight {slot}": factors.right for slot, factors in self._factors.items()}
        return left | right

    def begin(self, views: Views) -> None:
        """All of these clients must have the same weights."""
        for slot, factors in self._factors.items():
            factors.start.copy_(views["weights"][slot][0])
            factors.left.zero_()
            # A client that diverged has left NaNs here, which zeros on the left would not cancel.
            factors.right.zero_()

    def step(
        self, views: Views, into: list[Tensor], first: int, step: Tensor, width: int, rates: Tensor
    ) -> AbstractContextManager[tuple[Views, list[Tensor]]]:
        """Yields what to give `Engine.gradient` for the clients from row `first` on, at their `step`."""
        clients = slice(first, first + len(rates))
        places = self._places.index_select(0, step)[0, :width]
        self.latest = {
            slot: LowRankWeight(factors, clients, places, rates) for slot, factors in self._factors.items()
        }
        return self.standing_in(views, into)

    @contextmanager
    def standing_in(self, views: Views, into: list[Tensor]) -> Iterator[tuple[Views, list[Tensor]]]:
        """The same for any pass of the latest step."""
        weights = list(views["weights"])
        into = list(into)
        active = {}
        for slot, layer in self.latest.items():
            weights[slot] = layer.factors.placeholder[layer.clients]
            into[slot] = into[slot][:0]
            active[layer.factors.placeholder.data_ptr()] = layer
        token = _active.set(active)
        try:
            yield views | {"weights": weights}, into
        finally:
            _active.reset(token)

    def finish(self, views: Views) -> None:
        """Take all of the round's steps at once."""
        for slot, factors in self._factors.items():
            rows = views["weights"][slot]
            rows.baddbmm_(factors.left[: len(rows)].mT, factors.right[: len(rows)].to(rows.dtype))


@dataclass
class LowRankWeight:
    """One step's use of a layer."""

    factors: _Factors
    clients: slice
    places: Tensor
    """Where this step's samples go in the factors."""
    rates: Tensor
    """[client, 1]."""
    used: bool = False
    gradient: tuple[Tensor, Tensor] | None = None
    """After the backward pass: [client, batch, out] and [client, batch, in], the gradient's two factors."""

    def squared_norm(self) -> Tensor:
        """[client] of the gradient. |L^T R|^2 is the sum of (L L^T) * (R R^T), which are small."""
        if self.gradient is None:
            return self.rates.new_zeros(len(self.rates))
        left, right = (factor.to(self.rates.dtype) for factor in self.gradient)
        return ((left @ left.mT) * (right @ right.mT)).sum((1, 2)).clamp(min=0)

    def move_instead(self, size: Tensor) -> None:
        """Take back the step, and add [client, 1] times the gradient, until another pass takes its own."""
        self.used = False
        if self.gradient is not None:
            self.factors.left[self.clients].index_copy_(1, self.places, self.gradient[0] * size[:, None])

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[client, batch, out]. Its backward pass takes the layer's step."""
        if self.used or inputs.shape[1:-1] != self.places.shape:
            raise NotImplementedError("a dense layer is applied to more than one vector for each sample")
        if self.factors.start.dtype == torch.bfloat16 and not torch.is_autocast_enabled(inputs.device.type):
            raise NotImplementedError("the model keeps a dense layer out of autocast")
        self.used = True
        # Autograd runs the backward pass on its way to the placeholder, and gets no gradient for that.
        output = _Linear.apply(inputs.to(self.factors.start.dtype), self, weight)
        return output if bias is None else output + bias.unsqueeze(1).to(output.dtype)


class Withheld(Stacked):
    """A weight whose values no client has. `F.linear` goes to its `layer`, and any other use is an error."""

    __slots__ = ("layer",)

    def __init__(self, placeholder: Tensor, layer: LowRankWeight) -> None:
        super().__init__(placeholder, factors=[])
        self.layer = layer

    @property
    def rows(self) -> Tensor:
        raise NotImplementedError("the model reads a dense layer's weight")

    def twin(self) -> Stacked:
        return Stacked(self.rows)


_active: ContextVar[dict[int, LowRankWeight] | None] = ContextVar("low-rank weights", default=None)


def standing_for(weight: Tensor) -> LowRankWeight | None:
    """The layer whose placeholder this is, if it is one."""
    active = _active.get()
    return active.get(weight.data_ptr()) if active else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: LowRankWeight, placeholder: Tensor) -> Tensor:
        factors = weight.factors
        left = factors.left[weight.clients].to(inputs.dtype)
        ctx.save_for_backward(inputs, left)
        ctx.weight = weight
        overlaps = torch.bmm(inputs, factors.right[weight.clients].mT)
        return (inputs @ factors.start.T).baddbmm_(overlaps, left)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, left = ctx.saved_tensors
        weight: LowRankWeight = ctx.weight
        factors = weight.factors
        right = factors.right[weight.clients]
        for_inputs = None
        if ctx.needs_input_grad[0]:
            for_inputs = (grad @ factors.start).baddbmm_(torch.bmm(grad, left.mT), right)
        factors.left[weight.clients].index_copy_(1, weight.places, grad * -weight.rates[:, None])
        right.index_copy_(1, weight.places, inputs)
        weight.gradient = grad, inputs.detach()
        return for_inputs, None, None
