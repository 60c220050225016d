"""A few steps of the untouched module in ordinary PyTorch, and the same steps on an engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedsim import usercode
from fedsim.seeding import reseeded
from fedsim.training.engines import Engine
from fedsim.training.layout import KINDS, Layout, Rows
from fedsim.training.model.repeatable import NoDropout, nudge, random_state
from fedsim.training.model.snapshot import undone


@dataclass(frozen=True)
class Result:
    """Of one client's training step, and of an evaluation after it."""

    logits: Tensor
    loss: Tensor
    gradients: dict[str, Tensor | None]
    values: Rows
    """Each tracked tensor as the forward pass has left it."""
    scores: Tensor
    """In evaluation mode."""


@dataclass(frozen=True)
class Step:
    """What a step began with, and what ordinary PyTorch made of it."""

    start: Rows
    inputs: Tensor
    labels: Tensor
    result: Result


@dataclass(frozen=True)
class Batch:
    """A shape of step to try: so many steps in a row, each on so many samples."""

    size: int
    steps: int


class Reference:
    """Takes steps with the module's own tensors, and puts them back afterwards.

    An engine begins each step where the module began it, so that rounding does not add up over the steps.
    """

    def __init__(self, layout: Layout, samples: Callable[[int], Tensor], classes: int) -> None:
        """`samples` gives so many training inputs."""
        self.layout, self.samples, self._classes = layout, samples, classes
        self.steps = lru_cache(maxsize=1)(self._take_steps)
        self.has_dropout = False
        self.is_random = False
        """It has drawn random numbers outside dropout layers."""
        self.has_own_backward = False
        self.strides_past_input = False
        """A convolution's stride is longer than a side of its input."""

    def _take_steps(self, batch: Batch) -> list[Step]:
        inputs = self.samples(batch.steps * batch.size).unflatten(0, (batch.size, batch.steps))
        labels = torch.arange(batch.size, device=inputs.device)
        steps = []
        failure = f"the model fails on a batch of shape {list(inputs[:, 0].shape)}"
        with usercode.blamed(failure), undone(self.layout.model):
            for number in range(batch.steps):
                self.layout.set_training(True)
                if number:
                    nudge([slot.get() for slot in self.layout.slots["weights"]], number)
                own = inputs[:, number].contiguous(), (labels + number) % self._classes
                steps.append(Step(self.layout.read(), *own, self._step(*own)))
        return steps

    def _step(self, inputs: Tensor, labels: Tensor) -> Result:
        layout, dropout, strides = self.layout, NoDropout(), _Strides()
        weights = {slot.names[0]: slot.get() for slot in layout.slots["weights"]}
        with reseeded(0), dropout, strides:
            before = random_state(layout.device)
            with torch.enable_grad():
                logits = layout.forward.logits(inputs.clone())
                loss = F.cross_entropy(logits, labels)
                grads = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
            values = _by_name(layout, layout.read(), 0)
            layout.set_training(False)
            with torch.no_grad():
                scores = layout.forward.logits(inputs.clone()).clone()
            self.is_random |= random_state(layout.device) != before
        self.strides_past_input |= strides.past_input
        self.has_dropout |= dropout.skipped
        self.has_own_backward |= _has_own_backward(loss.grad_fn)
        dense = [None if grad is None else grad.to_dense() for grad in grads]
        return Result(
            logits.detach().clone(), loss.detach(), dict(zip(weights, dense, strict=True)), values, scores
        )


class _Strides(TorchFunctionMode):
    past_input = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (F.conv1d, F.conv2d, F.conv3d):
            named = dict(zip(("input", "weight", "bias", "stride"), args, strict=False)) | kwargs
            window = np.array(named["weight"].shape[2:])
            sides = np.array(named["input"].shape[-len(window) :])
            self.past_input |= bool(((sides < np.array(named.get("stride", 1))) & (window > 1)).any())
        return function(*args, **kwargs)


def repeat(
    engine: Engine, steps: list[Step], mode: AbstractContextManager[Any] | None = None
) -> list[Result]:
    """Take these steps on an engine, as the clients of one wave. Without a `mode`, dropout is left out."""
    layout = engine.layout
    rows = {kind: torch.cat([step.start[kind] for step in steps]) for kind in KINDS}
    inputs = torch.stack([step.inputs for step in steps])
    labels = torch.stack([step.labels for step in steps])
    grad = torch.empty_like(rows["weights"])
    into = [slot.view(grad) for slot in layout.slots["weights"]]
    with reseeded(0), mode or NoDropout():
        layout.set_training(True)
        outcome = engine.gradient(layout.views(rows), inputs.clone(), labels, into)
        layout.set_training(False)
        scores = engine.logits(layout.views(rows), inputs)
    results = []
    for client, loss in enumerate(outcome.loss / labels.shape[1]):
        gradients = {
            slot.names[0]: None if slot.span in outcome.unused else view[client]
            for slot, view in zip(layout.slots["weights"], into, strict=True)
        }
        values = _by_name(layout, rows, client)
        results.append(Result(outcome.logits[client], loss, gradients, values, scores[client]))
    return results


def _by_name(layout: Layout, rows: Rows, client: int) -> Rows:
    return {slot.names[0]: slot.view(rows[kind])[client] for kind in KINDS for slot in layout.slots[kind]}


def _has_own_backward(graph: Any) -> bool:
    nodes, seen = [graph], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return any(isinstance(node, BackwardCFunction) for node in seen)
