"""Steps that all ranks take together, with the mean gradient."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.errors import require
from fedsim.optim.client import Client
from fedsim.optim.rates import Groups


class Lockstep:
    """Puts a step off from `step()`, which must not communicate, until `average()`."""

    def __init__(self, client: Client, optimizer: torch.optim.Optimizer) -> None:
        self._client = client
        self._optimizer = optimizer
        self._prepared: Message | None = None

    def prepare(self) -> None:
        """Keep the gradients and the rates: the user may clear the one and step a scheduler."""
        require(self._prepared is None, "call average() after every step()")
        closure = inspect.signature(self._optimizer.step).parameters.get("closure")
        require(
            closure is None or closure.default is not inspect.Parameter.empty,
            f"{type(self._optimizer).__name__} needs gradients at points of its own choice, so it cannot "
            "step with the ranks' mean gradient; use an algorithm with local steps, such as localsgd",
        )
        self._prepared = self._message()

    def step(self) -> None:
        """Step with the mean over the ranks that prepared a step. `GradScaler` may have skipped others."""
        own = self._prepared or {name: torch.zeros_like(value) for name, value in self._message().items()}
        self._prepared = None
        mean = self._client.mean_in_lockstep(own)
        stepped = float(mean["stepped"])
        if stepped:
            self._apply(mean["grad"] / stepped, mean["has_grad"].tolist(), mean["schedule"] / stepped)
        self._client.share_weights()

    def _message(self) -> Message:
        grad = self._client.read_gradients()
        has_grad = [slot.get().grad is not None for slot in self._client.layout.slots["weights"]]
        # A rank that skipped the step never saw its rate, so that travels too.
        schedule = [_scheduled(group) for group in self._optimizer.param_groups]
        return {
            "grad": grad,
            "stepped": grad.new_tensor(1),
            "has_grad": grad.new_tensor(has_grad),
            "schedule": grad.new_tensor(schedule),
        }

    def _apply(self, grad: Tensor, has_grad: list[float], schedule: Tensor) -> None:
        """Take the step, and leave the user's own gradients and rates as they were."""
        slots = self._client.layout.slots["weights"]
        groups: Groups = self._optimizer.param_groups
        own_grads = [slot.get().grad for slot in slots]
        own_groups = [dict(group) for group in groups]
        for slot, on_any_rank in zip(slots, has_grad, strict=True):
            weight = slot.get()
            weight.grad = torch.empty_like(weight).copy_(slot.view(grad)[0]) if on_any_rank else None
        for group, (rate, momentum) in zip(groups, schedule.tolist(), strict=True):
            _set_scheduled(group, rate, momentum)

        self._optimizer.step()

        for slot, own_grad in zip(slots, own_grads, strict=True):
            slot.get().grad = own_grad
        for group, own_group in zip(groups, own_groups, strict=True):
            group.update({key: own_group[key] for key in own_group.keys() & {"lr", "momentum", "betas"}})


def _scheduled(group: dict[str, Any]) -> tuple[float, float]:
    """The rate and the momentum, which are what torch's schedulers set."""
    momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0)
    return float(group["lr"]), float(momentum)


def _set_scheduled(group: dict[str, Any], rate: float, momentum: float) -> None:
    group["lr"] = rate
    if "betas" in group:
        group["betas"] = (momentum, *map(float, group["betas"][1:]))
    elif "momentum" in group:
        group["momentum"] = momentum
