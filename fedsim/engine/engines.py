"""The two ways to run a model on clients' rows: plainly, one client at a time, or many at once."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedsim.engine.facts import ModelFacts
from fedsim.engine.stacked import filler, libraries, low_rank, padding, rules  # noqa: F401  (it registers the rules)
from fedsim.engine.stacked.kernels import Factors, product
from fedsim.engine.stacked.staging import Staging
from fedsim.engine.stacked.tensor import Counter, Stacked, is_same_view, shares_memory
from fedsim.engine.stacked.together import add_together, copy_together
from fedsim.state.layout import STATISTICS, Layout, Slot, Views
from fedsim.tasks.batch import Batch, Outputs, for_clients, map_tensors, sample_losses, score_columns

Objective = Callable[[Any, Tensor, Tensor], Tensor]
"""Gives [client, sample] losses to descend on, from the output, the task's losses and their weights."""


@dataclass(frozen=True)
class Outcome:
    """What a gradient step found, beside the gradient."""

    scores: Tensor
    """[client, score] the loss and the task's metrics, summed over the batch: `Forward.score_names`."""
    untouched: list[slice]
    """The weights that the optimizer must leave alone: they got no gradient, or have taken their step."""
    output: Any
    """As `Engine.forward` gives it, without its gradient."""


@dataclass(frozen=True)
class Engine(ABC):
    """Runs the layout's one module on the weights and buffers of any clients."""

    name: ClassVar[str]
    layout: Layout
    bf16: bool

    def ignores_filler(self, facts: ModelFacts, width: int) -> bool:
        """Whether a short batch may be filled up to `width` on this engine, with no change to the step."""
        return facts.ignores_filler

    @contextmanager
    def bound(self, views: Views) -> Iterator[list[Any]]:
        """Within this scope the module holds these clients' values. It yields the module's weights.

        Scopes may be nested. A backward pass belongs in the scope of its forward pass.
        """
        slots = [slot for kind in self.layout.slots.values() for slot in kind]
        held = [slot.get() for slot in slots]
        data = [(value, value.data) for value in held if isinstance(value, Tensor)]
        try:
            self._bind_all(views)
            yield [slot.get() for slot in self.layout.slots["weights"]]
        finally:
            for slot, value in zip(slots, held, strict=True):
                slot.put(value)
            for tensor, old in data:
                tensor.data = old

    def forward(self, batch: Batch) -> Any:
        """The output of the clients that are bound, as ordinary tensors with a row for each client.

        For a built-in task it is the [client, sample, ...] scores, and else whatever `predict` returns.
        """
        forward = self.layout.forward
        clients = batch.clients
        fields = self._fields(batch)

        def rows_of_all(value: Any) -> Tensor:
            rows = self._rows(value)
            if rows.dtype != self.layout.dtype and rows.is_floating_point():
                rows = rows.to(self.layout.dtype)
            # What no client's weights or samples have entered has only one row.
            return rows if rows.shape[0] == clients else rows.expand(clients, *rows.shape[1:])

        with torch.autocast(self.layout.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            output = map_tensors(rows_of_all, forward.predict(fields), (Tensor, Stacked))
        return forward.finish(output, batch)

    def losses(self, output: Any, batch: Batch) -> Tensor:
        """[client, sample] the task's losses. Their mean over a client's real samples is its loss."""
        return sample_losses(for_clients(self.layout.forward.task.loss, output, batch), batch.real)

    @torch.no_grad()
    def output(self, views: Views, batch: Batch, keep_buffers: bool = False) -> Any:
        """`forward` without a gradient. With `keep_buffers`, the changes to buffers reach `views`."""
        with self.bound(views):
            output = self.forward(batch)
            if keep_buffers:
                self._keep_buffers(views)
        return output

    @torch.no_grad()
    def gradient(
        self,
        views: Views,
        batch: Batch,
        into: list[Tensor],
        descend: Tensor | None = None,
        objective: Objective | None = None,
        after_backward: Callable[[], None] | None = None,
    ) -> Outcome:
        """Write the gradient of each client's mean loss. Filler counts for nothing.

        Given the [client, 1] rates of plain gradient descent, dense layers may take their step at once.
        `after_backward` is called before that, when the pass no longer needs the weights.
        """
        task = self.layout.forward.task
        with torch.enable_grad(), self.bound(views) as weights:
            with filler.left_out(batch.real, self.layout.dtype):
                output = self.forward(batch)
            outputs = Outputs(output, batch)
            loss = outputs.run(task.loss)
            losses = sample_losses(loss, batch.real)
            shares = _shares(losses, batch.real)
            if objective:
                losses = objective(output, losses, shares)
            grads = self._gradients(losses, shares, weights)
            with torch.no_grad():
                self._keep_buffers(views)
                self._keep_weights(views)
        copy_together(
            (view, grad.to_dense()) for view, grad in zip(into, grads, strict=True) if grad is not None
        )
        if after_backward:
            after_backward()
        untouched = []
        for number, slot in enumerate(self.layout.slots["weights"]):
            factors = self._factors(weights[number])
            written = grads[number] is not None
            rate = None if descend is None else self._rate_of(slot, descend)
            if not _deliver(written, factors, views["weights"][number], into[number], rate):
                untouched.append(slot.span)
        columns = score_columns({"loss": loss, **outputs.run(task.measure)})
        scores = torch.stack(list(columns.values()), 1)
        if batch.real is not None:
            scores.masked_fill_(~batch.real[:, None], 0)
        return Outcome(scores.sum(2), untouched, map_tensors(Tensor.detach, output))

    def _fields(self, batch: Batch) -> dict[str, Any]:
        return {name: self._inputs(values) for name, values in batch.fields.items()}

    def _rate_of(self, slot: Slot, rates: Tensor) -> Tensor:
        """A second column of rates is for the personal layers."""
        return rates[:, :1] if slot.span.start < self.layout.shared["weights"] else rates[:, -1:]

    def _bind_all(self, views: Views) -> None:
        for kind, slots in self.layout.slots.items():
            for slot, view in zip(slots, views[kind], strict=True):
                # Through `data`, or autograd would take a change to one slot for a change to all.
                self._bind(slot, view.data, is_weight=kind == "weights")

    def _gradients(self, losses: Tensor, shares: Tensor, weights: list[Any]) -> list[Tensor | None]:
        """Each weight's gradient of the sum of `losses * shares`, or None if autograd has none for it."""
        leaves = [self._leaf(weight) for weight in weights]
        # Given `shares` as the gradient of `losses`, torch would import SymPy to compare their shapes.
        total = losses.flatten() @ shares.flatten()
        return list(torch.autograd.grad(total, leaves, allow_unused=True))

    def _keep_buffers(self, views: Views) -> None:
        """Store what the model has done to its buffers in the clients' rows."""
        copies = []
        counters = []
        amounts = []
        for kind in STATISTICS:
            for slot, view in zip(self.layout.slots[kind], views[kind], strict=True):
                value = slot.get()
                if isinstance(value, Counter) and value.owed and value.only_counts_on(view):
                    counters.append(view)
                    amounts.append(value.owed)
                    continue
                rows = self._rows(value)
                if not shares_memory(rows, view):
                    copies.append((view, rows))
                elif not is_same_view(rows, view):
                    # It lies in the rows, where another buffer's new value may be about to replace it.
                    copies.append((view, rows.clone()))
        copy_together(copies)
        add_together(counters, amounts)

    @abstractmethod
    def _keep_weights(self, views: Views) -> None:
        """Keep what the model itself has done to its weights, or refuse it."""

    @abstractmethod
    def _bind(self, slot: Slot, rows: Tensor, is_weight: bool) -> None:
        """Put these rows into the module."""

    @abstractmethod
    def _inputs(self, inputs: Tensor) -> Any:
        """One field of a batch, as the model gets it."""

    @abstractmethod
    def _rows(self, value: Any) -> Tensor:
        """The [client, ...] rows behind something that the model holds or has made."""

    @abstractmethod
    def _leaf(self, weight: Any) -> Tensor:
        """The tensor that a bound weight's gradient is taken for."""

    @abstractmethod
    def _factors(self, weight: Any) -> Factors:
        """The part of a weight's gradient that dense layers have not yet multiplied out."""


def _shares(losses: Tensor, real: Tensor | None) -> Tensor:
    """[client, batch] each sample's weight in its client's mean loss."""
    if real is None:
        return torch.full_like(losses, 1 / losses.shape[1])
    counted = real.to(losses.dtype)
    # A client that has finished has nothing but filler.
    return counted.div_(counted.sum(1, keepdim=True).clamp_(min=1))


def _deliver(written: bool, factors: Factors, weight: Tensor, into: Tensor, descend: Tensor | None) -> bool:
    """Complete one weight's gradient, of which autograd's part may have been `written` already.

    Returns whether it leaves the optimizer a step to take.
    """
    if not written and not factors:
        into.zero_()
    for pair in factors:
        left, right = (factor.to(weight.dtype) for factor in pair)
        if descend is None:
            into.baddbmm_(left, right, beta=1 if written else 0)
            written = True
        else:
            product(left * -descend[:, None], right, add_to=weight)
    return written


@dataclass(frozen=True)
class Plain(Engine):
    """Ordinary eager PyTorch on a single row. The module keeps its own tensors, hooks and all."""

    name: ClassVar[str] = "plain"
    channels_last: bool = True
    """False for a model that needs images in the default memory order, as `view` does."""

    def __post_init__(self) -> None:
        # cuDNN would move a recurrent layer's weights out of the rows, where no update reaches them.
        for module in self.layout.module.modules():
            if isinstance(module, nn.RNNBase):
                vars(module)["flatten_parameters"] = lambda: None
                warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")

    def _bind(self, slot: Slot, rows: Tensor, is_weight: bool) -> None:
        value = rows.squeeze(0)
        if slot.dtype is None:
            slot.put(type(slot.get())(value.item()))
        elif not is_weight:
            slot.get().data = value.to(slot.dtype, copy=True, memory_format=torch.contiguous_format)
        elif value.ndim == 4 and not self.channels_last:
            slot.get().data = value.clone(memory_format=torch.contiguous_format)
        else:
            slot.get().data = value

    def _keep_weights(self, views: Views) -> None:
        # A model may have set `weight.data`, as max-norm constraints do.
        for slot, rows in zip(self.layout.slots["weights"], views["weights"], strict=True):
            if slot.get().data_ptr() != rows.data_ptr():
                rows.copy_(slot.get())
        # Only on this engine can a model act on a value, and so do later what it did not do at the start.
        self.layout.require_unchanged()

    def _inputs(self, inputs: Tensor) -> Tensor:
        batch = inputs.squeeze(0)
        if self.channels_last and batch.ndim == 4:
            return batch.movedim(1, 3).contiguous().movedim(3, 1)
        return batch

    def _rows(self, value: Any) -> Tensor:
        return torch.as_tensor(value)[None]

    def _leaf(self, weight: Tensor) -> Tensor:
        return weight

    def _factors(self, weight: Tensor) -> Factors:
        return []


@dataclass(frozen=True)
class Tuned(Engine):
    """The same model code on `Stacked` values."""

    name: ClassVar[str] = "tuned"
    skips_padding: bool = False
    """For padded texts on a CPU, and a model that is seen not to depend on the padding."""

    def ignores_filler(self, facts: ModelFacts, width: int) -> bool:
        return facts.ignores_filler or (facts.mixes_only_in_batch_norm and width >= filler.NARROWEST)

    def forward(self, batch: Batch) -> Any:
        with libraries.masks_unread():
            return super().forward(batch)

    def _fields(self, batch: Batch) -> dict[str, Any]:
        return padding.stacked_without_padding(batch.fields) if self.skips_padding else super()._fields(batch)

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self.layout, self.bf16)

    def _bind_all(self, views: Views) -> None:
        # A CPU has no launches to save, and its own kernels read the rows where they are.
        if views["weights"][0].is_cpu:
            super()._bind_all(views)
            return
        staged = self._staging.stage(views)
        super()._bind_all(staged.views)
        for slot, rounded in zip(self.layout.slots["weights"], staged.rounded, strict=True):
            if rounded is not None:
                slot.get().rounded = Stacked(rounded.requires_grad_(torch.is_grad_enabled()))

    def _gradients(self, losses: Tensor, shares: Tensor, weights: list[Stacked]) -> list[Tensor | None]:
        """A weight's gradient arrives at its rounded copy, at the weight itself, or in part at each."""
        copies = {
            number: weight.rounded for number, weight in enumerate(weights) if weight.rounded is not None
        }
        found = super()._gradients(losses, shares, [*weights, *copies.values()])
        grads = found[: len(weights)]
        for number, part in zip(copies, found[len(weights) :], strict=True):
            if part is not None:
                direct = grads[number]
                grads[number] = part if direct is None else direct + part
        return grads

    def _bind(self, slot: Slot, rows: Tensor, is_weight: bool) -> None:
        if slot.dtype is None:
            raise NotImplementedError(f"it changes the Python number {slot.names[0]}")
        if is_weight:
            rows.requires_grad_(torch.is_grad_enabled())
            layer = low_rank.standing_for(rows)
            slot.put(low_rank.Withheld(rows, layer) if layer else Stacked(rows, factors=[]))
        elif slot.dtype == torch.int64:
            slot.put(Counter(rows))
        else:
            slot.put(Stacked(rows.to(slot.dtype)))

    def _keep_weights(self, views: Views) -> None:
        for slot in self.layout.slots["weights"]:
            slot.get().current()

    def _inputs(self, inputs: Tensor) -> Stacked:
        return Stacked(inputs)

    def _rows(self, value: Stacked | Tensor) -> Tensor:
        return value.rows if isinstance(value, Stacked) else value[None]

    def _leaf(self, weight: Stacked) -> Tensor:
        return weight.raw

    def _factors(self, weight: Stacked) -> Factors:
        return weight.factors or []
