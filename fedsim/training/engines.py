"""The two ways to run a model on clients' rows: plainly, one client at a time, or many at once."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedsim.training import convolution, rules  # noqa: F401  (they register the rules)
from fedsim.training.kernels import Factors, product
from fedsim.training.layout import STATISTICS, Layout
from fedsim.training.stacked import Stacked

Views = dict[str, list[Tensor]]
"""A [client, ...] tensor for each slot of a layout."""


@dataclass(frozen=True)
class Engine(ABC):
    name: ClassVar[str]
    layout: Layout
    bf16: bool

    def logits(self, views: Views, inputs: Tensor, keep_buffers: bool = False) -> Tensor:
        """[client, batch, classes]. With `keep_buffers`, changes to the buffers reach `views`."""
        for kind, slots in self.layout.slots.items():
            for slot, view in zip(slots, views[kind], strict=True):
                slot.put(self.wrap(view, kind == "weights"))
        with torch.autocast(inputs.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            output = self.unwrap(self.layout.model(self.wrap(self.arrange(inputs))))
        if keep_buffers:
            for kind in STATISTICS:
                for slot, view in zip(self.layout.slots[kind], views[kind], strict=True):
                    # Through `data`, since autograd would take this for a change to what it has saved.
                    view.data.copy_(self.unwrap(slot.get()).detach())
        return output.to(self.layout.dtype)

    @torch.no_grad()
    def gradient(
        self, views: Views, inputs: Tensor, labels: Tensor, into: list[Tensor], descend: Tensor | None = None
    ) -> "Outcome":
        """Write the gradient of each client's mean loss. Samples with a negative label count for nothing.

        Given the [client, 1] rates of plain gradient descent, dense layers may take their step at once.
        """
        # Through `data`, or autograd would take a model's change to one weight for a change to all.
        leaves = [view.data.requires_grad_() for view in views["weights"]]
        with torch.enable_grad():
            logits = self.logits(views | {"weights": leaves}, inputs, keep_buffers=True)
            each = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            losses = each.view(labels.shape).sum(1)
            loss = (losses / (labels >= 0).sum(1)).sum()
        slots = self.layout.slots["weights"]
        unused: list[slice] = []
        grads = torch.autograd.grad(loss, leaves, allow_unused=True)
        for slot, weight, target, grad in zip(slots, views["weights"], into, grads, strict=True):
            self.keep_assigned(slot.get(), weight)
            factors = [(a.to(weight.dtype), b.to(weight.dtype)) for a, b in self.factors(slot.get())]
            if grad is not None:
                target.copy_(grad.to_dense())
            elif not factors:
                target.zero_()
            for number, (left, right) in enumerate(factors):
                if descend is None:
                    target.baddbmm_(left, right, beta=int(grad is not None or number > 0))
                else:
                    product(left * -descend[:, None], right, add_to=weight)
            if grad is None and (not factors or descend is not None):
                unused.append(slot.span)
        return Outcome(losses.detach(), (logits.argmax(2) == labels).sum(1), unused, loss.grad_fn)

    def arrange(self, inputs: Tensor) -> Tensor:
        return inputs

    def factors(self, weight: Any) -> Factors:
        return []

    def keep_assigned(self, weight: Any, rows: Tensor) -> None:
        """A model may have set `weight.data`, as max-norm constraints do."""
        if isinstance(weight, Tensor) and weight.data_ptr() != rows.data_ptr():
            rows.copy_(weight)

    @abstractmethod
    def wrap(self, rows: Tensor, is_weight: bool = False) -> Any:
        """What the model sees in place of a tensor."""

    @abstractmethod
    def unwrap(self, value: Any) -> Tensor:
        """The rows behind something that the model made."""


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    """[client] summed over the batch."""
    correct: Tensor
    unused: list[slice]
    """The weights that got no gradient, or have taken their step."""
    graph: Any
    """The loss's node. It is one of torch's own, which keeps the earlier ones alive on every version."""


@dataclass(frozen=True)
class Plain(Engine):
    """The reference: ordinary eager PyTorch on a single row."""

    name: ClassVar[str] = "plain"
    channels_last: bool = True
    """False for a model that calls `view` on images, which needs the default memory order."""

    def __post_init__(self) -> None:
        # cuDNN would move a recurrent layer's weights out of the rows, where no update reaches them.
        for module in self.layout.model.modules():
            if isinstance(module, nn.RNNBase):
                vars(module)["flatten_parameters"] = lambda: None
                warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")

    def arrange(self, inputs: Tensor) -> Tensor:
        if self.channels_last and inputs.ndim == 5:
            return inputs.movedim(2, 4).contiguous().movedim(4, 2)
        return inputs

    def wrap(self, rows: Tensor, is_weight: bool = False) -> Tensor:
        one = (rows if is_weight else rows.data).squeeze(0)
        return (
            one if self.channels_last or one.ndim != 4 else one.clone(memory_format=torch.contiguous_format)
        )

    def unwrap(self, value: Tensor) -> Tensor:
        return value[None]


@dataclass(frozen=True)
class Tuned(Engine):
    """The same model code on `Stacked` values."""

    name: ClassVar[str] = "tuned"

    def wrap(self, rows: Tensor, is_weight: bool = False) -> Stacked:
        return Stacked(rows, factors=[] if is_weight else None)

    def factors(self, weight: Stacked) -> Factors:
        return weight.current().factors or []

    def unwrap(self, value: Stacked) -> Tensor:
        return value.rows
