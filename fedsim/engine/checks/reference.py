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

from fedsim.adapter.frozen import WidenedLinear
from fedsim.adapter.repeatable import NoDropout, nudge, random_state
from fedsim.adapter.snapshot import undone
from fedsim.engine.engines import Engine
from fedsim.runs.history import mean_scores
from fedsim.state.layout import KINDS, Layout
from fedsim.tasks.batch import Batch, map_tensors, take
from fedsim.tasks.built_in import trial_batch
from fedsim.tasks.task import Fields, Ratio
from fedsim.util import usercode
from fedsim.util.seeding import reseeded
from fedsim.util.tensors import Rows, cloned


@dataclass(frozen=True)
class Result:
    """Of one client's training step, and of an evaluation after it."""

    logits: Tensor
    """[sample, value] as `Forward.compared` gives them."""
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
    fields: Fields
    result: Result
    is_random: bool
    """The model draws numbers outside dropout layers, so only a wave's first client would get the same."""


@dataclass(frozen=True)
class StepShape:
    """A shape of step to try: so many steps in a row, each on so many samples."""

    size: int
    steps: int


class Reference:
    """Takes steps with the module's own tensors, and puts them back afterwards.

    An engine begins each step where the module began it, so that rounding does not add up over the steps.
    """

    def __init__(self, layout: Layout, samples: Callable[[int], Fields]) -> None:
        """`samples` gives so many training samples."""
        self.layout = layout
        self.samples = samples
        self.steps = lru_cache(maxsize=1)(self._take_steps)
        self.has_dropout = False
        self.is_random = False
        """It has drawn random numbers outside dropout layers."""
        self.has_own_backward = False
        self.strides_past_input = False
        """A convolution's stride is longer than a side of its input."""

    def _take_steps(self, batch: StepShape) -> list[Step]:
        samples = self.samples(batch.steps * batch.size)
        steps = []
        failure = f"the model fails on a batch of shape {[batch.size, *samples['x'].shape[1:]]}"
        with usercode.user_errors(failure), undone(self.layout.module):
            for number in range(batch.steps):
                self.layout.set_training(True)
                if number:
                    nudge([slot.get() for slot in self.layout.slots["weights"]], number)
                own = cloned(take(samples, slice(number, None, batch.steps)))
                own = trial_batch(self.layout.forward.task, own, number)
                start = self.layout.read()
                result = self._step(own)
                steps.append(Step(start, own, result, self.is_random))
        return steps

    def _step(self, fields: Fields) -> Result:
        layout = self.layout
        forward = layout.forward
        dropout = NoDropout()
        strides = _Strides()
        weights = {slot.names[0]: slot.get() for slot in layout.slots["weights"]}
        with reseeded(0), dropout, strides:
            before = random_state(layout.device)
            with torch.enable_grad():
                output = forward.output(fields)
                loss = _mean(forward.task.loss(map_tensors(lambda rows: rows[0], output), fields))
                grads = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
            logits = forward.compared(map_tensors(Tensor.detach, output), Batch.of(fields))[0]
            values = _by_name(layout, layout.read(), 0)
            layout.set_training(False)
            with torch.no_grad():
                scores = forward.logits(fields)
            self.is_random |= random_state(layout.device) != before
        self.strides_past_input |= strides.past_input
        self.has_dropout |= dropout.skipped
        self.has_own_backward |= _has_own_backward(loss.grad_fn)
        dense = [None if grad is None else grad.to_dense() for grad in grads]
        return Result(logits, loss.detach(), dict(zip(weights, dense, strict=True)), values, scores)


def _mean(loss: Tensor | Ratio) -> Tensor:
    if isinstance(loss, Ratio) and not loss.items.any():
        return loss.total.mean()
    return loss.mean()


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
    batch = Batch.of(*(step.fields for step in steps))
    grad = torch.empty_like(rows["weights"])
    into = [slot.view(grad) for slot in layout.slots["weights"]]
    with reseeded(0), mode or NoDropout():
        layout.set_training(True)
        outcome = engine.gradient(layout.views(rows), batch.clone(), into)
        logits = layout.forward.compared(outcome.output, batch)
        layout.set_training(False)
        scores = layout.forward.compared(engine.output(layout.views(rows), batch.clone()), batch)
    results = []
    for client, sums in enumerate(outcome.scores.tolist()):
        means = mean_scores(dict(zip(layout.forward.score_names, sums, strict=True)), batch.width)
        loss = outcome.scores.new_tensor(means["loss"] or 0)
        gradients = {
            slot.names[0]: None if slot.span in outcome.untouched else view[client]
            for slot, view in zip(layout.slots["weights"], into, strict=True)
        }
        values = _by_name(layout, rows, client)
        results.append(Result(logits[client], loss, gradients, values, scores[client]))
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
    functions = {type(node).__name__ for node in seen if isinstance(node, BackwardCFunction)}
    # That one is fedsim's own, and works on stacked clients.
    return bool(functions - {f"{WidenedLinear.__name__}Backward"})
