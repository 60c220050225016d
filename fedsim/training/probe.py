"""Trying a model on a few samples: what kind of model it is, and whether the tuned engine serves it."""

import math
import pickle
import random
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedsim.errors import require
from fedsim.training.batches import NO_LABEL
from fedsim.training.engines import Engine, Plain, Tuned
from fedsim.training.layout import STATISTICS, Layout, Rows, cloned
from fedsim.training.traits import Traits

SAMPLES = 8
"""How many inputs the probes want."""
# A ReLU that rounding flips changes a deep net's gradient on so few samples by up to about 1%.
_FLIPS = 0.03
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}
_Results = dict[str, list[Tensor]]
"""Of each client."""


class NoDropout(TorchFunctionMode):
    """Engines draw different masks, so they are compared without any."""

    skipped = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.skipped |= function in _DROPOUTS
        return args[0] if function in _DROPOUTS else function(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Step:
    loss: Tensor
    grad: Tensor
    rows: Rows
    unused: list[slice]
    own_backward: bool


def find_traits(layout: Layout, start: Rows, inputs: Tensor, classes: int) -> Traits:
    """Refuses a model whose output does not fit the classes. An error in the model passes through."""
    layout.set_training(False)
    output = layout.model(inputs[:3])
    shape = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    require(
        shape == [3, classes],
        f"the model's output for 3 samples is {shape}, but this data needs [3, {classes}]: a score per class",
    )
    engine, labels = Plain(layout, bf16=False), torch.zeros(1, 3, dtype=torch.int64)
    try:
        pair = _step(engine, start, inputs[None, :2], labels[:, :2])
    except RuntimeError:
        engine = replace(engine, channels_last=False)
        pair = _step(engine, start, inputs[None, :2], labels[:, :2])
    labels[0, 2] = NO_LABEL
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and tensor.ndim and len(tensor) % 3 == 0:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        filled = _step(engine, start, inputs[None, :3], labels)
    changes_buffers = any(not torch.equal(pair.rows[kind], start[kind]) for kind in STATISTICS)
    try:
        with torch.no_grad():
            engine.logits(layout.views(cloned(start)), inputs[None, :1])
        smallest = 1
    except (ValueError, RuntimeError, IndexError):
        smallest = 2
    return Traits(
        channels_last=engine.channels_last,
        ignores_filler=not changes_buffers and _gap(filled.grad, pair.grad) < 1e-4,
        changes_buffers=changes_buffers,
        smallest_batch=smallest,
        unused=pair.unused,
        sample_bytes=sum(saved.values()) // 3,
        mixes_in_evaluation=_mixes_in_evaluation(engine, start, inputs),
    )


@torch.no_grad()
def _mixes_in_evaluation(engine: Engine, start: Rows, inputs: Tensor) -> bool:
    engine.layout.set_training(False)
    views = engine.layout.views(cloned(start))
    with NoDropout():
        one = engine.logits(views, inputs[None, [0, 1, 2]])
        other = engine.logits(views, inputs[None, [3, 1, 4]])
    return _gap(one[:, 1], other[:, 1]) > 1e-5


def why_not_tuned(plain: Plain, start: Rows, inputs: Tensor, classes: int) -> str | None:
    """Take one step for two unlike clients on each engine. Return the reason if the results differ."""
    inputs = inputs.unflatten(0, (2, -1))
    labels = torch.arange(SAMPLES, device=inputs.device).view(2, -1) % classes
    rows, dropout, own_backward = _unlike_pair(start), NoDropout(), []

    def results(engine: Engine, wave: int) -> _Results:
        found: _Results = {}
        for part in (slice(low, low + wave) for low in range(0, 2, wave)):
            step = _step(engine, {k: v[part] for k, v in rows.items()}, inputs[part], labels[part], dropout)
            own_backward.append(step.own_backward)
            engine.layout.set_training(False)
            with dropout, torch.no_grad():
                scores = engine.logits(engine.layout.views(step.rows), inputs[part])
            named = {"losses": step.loss, "gradients": step.grad, "scores": scores} | step.rows
            for name, value in named.items():
                found.setdefault(name, []).extend(value)
        return found

    before = _random_state(inputs.device)
    exact = results(replace(plain, bf16=False), 1)
    # Clients in a wave would share such numbers, and a CUDA graph would repeat those of the host.
    if _random_state(inputs.device) != before:
        return "it draws random numbers outside dropout layers"
    if any(own_backward):
        return "it has an autograd function or a backward hook of its own"
    for bf16 in sorted({False, plain.bf16}):
        # In bf16 the plain engine's own error is the measure of what rounding can do.
        rounded = results(plain, 1) if bf16 else exact
        try:
            # Checkpointing finds no device in a stand-in, and on a GPU would redraw its dropout masks.
            with (
                warnings.catch_warnings(action="ignore"),
                disable_saved_tensors_hooks("it uses checkpointing"),
            ):
                tuned = results(Tuned(plain.layout, bf16), 2)
                if dropout.skipped:
                    # It must at least run.
                    _step(Tuned(plain.layout, bf16), rows, inputs, labels, nullcontext())
        except Exception as error:
            return f"it cannot batch this model ({str(error).strip().splitlines()[0][:120]})"
        for name, expected in exact.items():
            limit = (
                0.05 + 3 * _gap(rounded[name], expected) if bf16 else _FLIPS if name == "gradients" else 1e-3
            )
            if not (gap := _gap(tuned[name], expected)) <= limit:
                return f"its {name} differ from the plain engine's by {gap:.1%}"
    return None


def _unlike_pair(start: Rows) -> Rows:
    rows = {kind: torch.cat([row, row]) for kind, row in start.items()}
    first, second = rows["weights"]
    torch.arange(len(first), out=second).sin_()
    # Weights that start at zero would hide whatever lies behind them.
    second.mul_((0.1 * first).masked_fill_(first == 0, 0.02)).add_(first)
    rows["buffers"][1] *= 1.1
    return rows


def _random_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps((random.getstate(), np.random.get_state(), [state.tolist() for state in states]))


def _has_own_backward(graph: Any) -> bool:
    """A `Function` takes a stand-in for a constant, and would lose that path's gradient."""
    nodes, seen = [graph], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return any(isinstance(node, BackwardCFunction) for node in seen)


def _step(
    engine: Engine,
    start: Rows,
    inputs: Tensor,
    labels: Tensor,
    mode: AbstractContextManager[Any] | None = None,
) -> _Step:
    layout = engine.layout
    rows = cloned(start)
    grad = torch.empty_like(rows["weights"])
    layout.set_training(True)
    with mode or NoDropout():
        into = [slot.view(grad) for slot in layout.slots["weights"]]
        outcome = engine.gradient(layout.views(rows), inputs.clone(), labels, into)
    return _Step(outcome.loss, grad, rows, outcome.unused, _has_own_backward(outcome.graph))


def _gap(found: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """Over all clients, and in pieces: fresh memory is most of what trying a large model costs."""
    ours, theirs = (
        [p.float() for row in side for p in row.flatten().split(2**20)] for side in (found, expected)
    )
    apart = math.hypot(*map(torch.dist, ours, theirs))
    return apart / (math.hypot(*map(torch.norm, theirs)) + 1e-12)
