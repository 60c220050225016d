"""What an algorithm is told of the rates that a user's scheduler has set."""

from dataclasses import dataclass
from typing import Any, Self

import torch

Groups = list[dict[str, Any]]
"""An optimizer's `param_groups`."""


@dataclass
class Rates:
    """The rates of this rank's steps in the current round."""

    latest: float
    """The first group's, at the latest step."""
    scale: float
    """Turns the highest rate of any group into the first group's, as they stood at the start."""
    peak: float = 0.0
    """The highest rate of any round."""
    previous: float = 0.0
    """What `end_round` gave for the last round."""
    steps: int = 0
    mean: float = 0.0
    velocity: float = 0.0
    """SGD's momentum buffer, had every gradient of this round been 1."""
    reach: float = 0.0
    """How far SGD would then have moved."""

    @classmethod
    def of(cls, groups: Groups) -> Self:
        first = float(groups[0]["lr"])
        return cls(latest=first, scale=first / _highest(groups) if first else 1.0)

    def begin_round(self) -> None:
        self.steps = 0
        self.mean = 0.0
        self.velocity = 0.0
        self.reach = 0.0

    def record_step(self, groups: Groups) -> None:
        rate = self._common_rate(groups)
        self.steps += 1
        self.mean += (rate - self.mean) / self.steps
        self.peak = max(self.peak, rate)

        # A scheduler may change the momentum from step to step, so there is no closed form.
        first = groups[0]
        momentum = float(first.get("momentum", 0))
        self.latest = float(first["lr"])
        self.velocity = momentum * self.velocity + 1
        unit_step = 1 + momentum * self.velocity if first.get("nesterov") else self.velocity
        self.reach += self.latest * unit_step

    def end_round(self, groups: Groups, dtype: torch.dtype) -> float:
        """The rate to which this round's progress is proportional: the mean over its steps."""
        # `GradScaler` may have skipped every step.
        rate = self.mean if self.steps else self._common_rate(groups)
        # Below this rate the weights change only by rounding errors and by what earlier rounds left over.
        # Divided by it, those pass for huge gradients, which global momentum applies when the rate rises.
        lowest = 100 * torch.finfo(dtype).eps * self.peak
        if 0 < rate < lowest:
            # After a gradual fall little is left over. A sudden fall is a pause, like a rate of 0.
            gradual = 0 < self.previous <= 20 * lowest
            rate = lowest if gradual else 0.0
        self.previous = rate
        return rate

    def _common_rate(self, groups: Groups) -> float:
        """The first group's rate if all follow one schedule. A group that pauses does not pause the rest."""
        return self.scale * _highest(groups)


def _highest(groups: Groups) -> float:
    return max(float(group["lr"]) for group in groups)
