"""Comparing an engine's step with ordinary PyTorch's, tensor by tensor."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.engine.checks.reference import Result

_NEGLIGIBLE = 1e-4
"""A gradient below this share of the whole is taken for a true zero, as of a bias before BatchNorm."""


@dataclass(frozen=True)
class Limits:
    """How far a tensor may be off, relative to its own norm. A zero gradient is off by 1."""

    values: float
    """The loss, the scores and the buffers."""
    gradient: float
    turned_gradient: float
    """For a gradient that has kept its length. Units that rounding flips turn it, and hardly scale it."""
    whole_gradient: float
    noise: float
    """For a gradient that is truly zero, relative to the whole."""


# One ReLU that rounding flips changes some of a deep net's gradients on a few samples by several percent.
FP32 = Limits(values=1e-3, gradient=0.02, turned_gradient=0.1, whole_gradient=0.03, noise=1e-4)
# bf16 flips so many that VGG-16's first gradients on four samples turn by 40 degrees. It learns as well.
BF16 = Limits(values=0.05, gradient=0.4, turned_gradient=0.95, whole_gradient=0.8, noise=0.02)


@dataclass(frozen=True)
class Gap:
    """Between one tensor of an engine's and ordinary PyTorch's."""

    name: str
    error: float
    norm: float
    """Of ordinary PyTorch's."""
    allowed: float

    def __str__(self) -> str:
        if self.error < 10 * self.norm:
            return f"{self.name} is off by {self.error / self.norm:.1%}"
        return f"{self.name} is far off"


def first_difference(found: Result, expected: Result, limits: Limits) -> str | None:
    """The first tensor that is beyond its limit, in words."""
    for name, grad in expected.gradients.items():
        if (grad is None) != (found.gradients[name] is None):
            return f"{name} gets {'a' if grad is None else 'no'} gradient"
    return next((str(gap) for gap in gaps(found, expected, limits) if not gap.error <= gap.allowed), None)


def gaps(found: Result, expected: Result, limits: Limits) -> Iterator[Gap]:
    pairs = {"the loss": (found.loss, expected.loss)}
    pairs |= {name: (found.values[name], value) for name, value in expected.values.items()}
    pairs["the output in evaluation mode"] = found.scores, expected.scores
    for name, (ours, theirs) in pairs.items():
        norm = _norm(theirs)
        # A mean that is truly zero comes out as rounding noise.
        floor = 1e-2 * math.sqrt(theirs.numel())
        yield Gap(name, _distance(ours, theirs), norm, limits.values * (norm + floor))
    yield from _gradient_gaps(found, expected, limits)


def _gradient_gaps(found: Result, expected: Result, limits: Limits) -> Iterator[Gap]:
    right = {name: grad for name, grad in expected.gradients.items() if grad is not None}
    norms = {name: _norm(grad) for name, grad in right.items()}
    whole = math.hypot(*norms.values())
    errors = []
    for name, norm in norms.items():
        ours = found.gradients[name]
        ours = torch.zeros_like(right[name]) if ours is None else ours
        errors.append(_distance(ours, right[name]))
        if norm < _NEGLIGIBLE * whole:
            allowed = limits.noise * whole + norm
        elif errors[-1] > limits.gradient * norm and abs(_norm(ours) - norm) <= limits.gradient * norm:
            allowed = limits.turned_gradient * norm
        else:
            allowed = limits.gradient * norm
        yield Gap(f"the gradient of {name}", errors[-1], norm, allowed)
    yield Gap("the whole gradient", math.hypot(*errors), whole, limits.whole_gradient * whole)


def _norm(tensor: Tensor) -> float:
    norm = float(_floating(tensor).norm())
    return norm if math.isfinite(norm) else float(tensor.double().nan_to_num(0, 0, 0).norm())


def _distance(found: Tensor, expected: Tensor) -> float:
    """Entries that ordinary PyTorch leaves infinite, such as masked scores, only have to match."""
    distance = float(torch.dist(_floating(found), _floating(expected)))
    if math.isfinite(distance):
        return distance
    matching = (found == expected) | expected.isnan()
    return float((found.double() - expected.double()).masked_fill(matching, 0).norm())


def _floating(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.double()
