"""Reading logits out of what a model returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.adapter.main_output import Weights, main_key, weights_behind
from fedsim.errors import BadInput, require
from fedsim.tasks.built_in import Wanted

_MAIN_NAMES = ("logits", "out")
_STRIDES = (1, 2, 4, 8, 14, 16, 32)
_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Clone", "ToCopy")


@dataclass(frozen=True)
class Head:
    """How a model's output, in one of its two modes, becomes logits in the order of the data's classes."""

    key: str | int | None = None
    """Of the scores, within a tuple, a dict or an object."""
    activation: Literal["softmax", "sigmoid"] | None = None
    """The last layer, which is undone so that the loss does not apply a second one."""
    width: int | None = None
    """Scores for each sample. One stands for the second of two classes."""
    columns: Tensor | None = None
    """The score of each class, and then those of the labels that the data lacks."""
    weights: Weights = frozenset()
    """Those that the scores are computed from."""
    wanted: Wanted | None = None

    def select(self, output: Any) -> Any:
        if self.key is None:
            return output
        if isinstance(self.key, int) or isinstance(output, Mapping):
            return output[self.key]
        return getattr(output, self.key)

    def logits(self, scores: Tensor, batch: int) -> Tensor:
        """[client, batch, ...] as `wanted`, from each client's selected scores."""
        wanted = self.wanted
        if wanted is None:
            return scores.contiguous()
        axis = 2 + len(wanted.before)
        if scores.ndim <= axis + len(wanted.after):
            # A bare `squeeze()` drops a batch of one, or a single score's axis.
            sides = scores.shape[scores.ndim - len(wanted.after) :]
            scores = scores.reshape(len(scores), batch, *wanted.before, self.width or 1, *sides)
        limits = torch.finfo(scores.dtype)
        if self.activation == "softmax":
            scores = scores.clamp(min=limits.tiny).log()
        elif self.activation == "sigmoid":
            scores = scores.clamp(limits.tiny, 1 - limits.eps).logit()
        if scores.shape[axis + 1 :] != wanted.after:
            scores = _resized(scores, wanted.after)
        if self.width == 1 and wanted.kind == "class":
            return torch.cat([torch.zeros_like(scores), scores], axis)
        return scores.contiguous() if self.columns is None else scores.index_select(axis, self.columns)


def find_head(module: nn.Module, output: Any, batch: int, wanted: Wanted, evaluated: Head) -> Head:
    """Refuses an output that lacks the `wanted` scores. `evaluated` is evaluation mode's head, if known."""
    parts = tensors_in(output)
    shapes = [list(part.shape) for part in parts.values()]
    found = shapes[0] if None in parts else f"a {type(output).__name__} of shapes {shapes}"
    widths = {key: _width(part, batch, wanted) for key, part in parts.items()}
    usable = [key for key, own in widths.items() if _suffices(own, wanted)]
    needed = [batch, *wanted.before, wanted.width, *wanted.after]
    require(
        usable,
        f"the model's output for {batch} samples is {found}, but this data needs {needed}: "
        f"a score per {wanted.kind}",
    )
    named = [key for key in usable if key in _MAIN_NAMES]
    exact = [key for key in usable if widths[key] == (evaluated.width or wanted.width)]
    require(
        named or exact or len({widths[key] for key in usable}) == 1,
        f"the model's output is {found}, and any of them could be the scores; "
        'return the scores alone, or in a dict under "logits"',
    )
    candidates = {key: weights_behind(parts[key], module) for key in named or exact or usable}
    key = main_key(candidates, evaluated.weights)
    scores = parts[key]
    columns = _columns(widths[key], wanted.width, wanted.labels)
    on_device = None if columns is None else torch.tensor(columns, device=scores.device)
    return Head(key, _activation(scores, wanted), widths[key], on_device, candidates[key], wanted)


def tensors_in(output: Any) -> dict[Any, Tensor]:
    """The tensors that a model has returned, by their keys. A bare tensor has the key None."""
    parts: Mapping[Any, Any]
    if isinstance(output, Tensor):
        parts = {None: output}
    elif isinstance(output, Mapping):
        parts = output
    elif hasattr(output, "_asdict"):
        parts = output._asdict()
    elif isinstance(output, tuple | list):
        parts = dict(enumerate(output))
    else:
        parts = {name: getattr(output, name, None) for name in _MAIN_NAMES}
    return {key: part for key, part in parts.items() if isinstance(part, Tensor)}


def _width(scores: Tensor, batch: int, wanted: Wanted) -> int:
    """0 for what cannot be scores."""
    leading = (batch, *wanted.before)
    if not scores.is_floating_point() or scores.shape[: len(leading)] != leading:
        return 0
    own_axes = scores.ndim - len(leading) - len(wanted.after)
    if own_axes < 0 or not _is_shrunk(scores.shape[scores.ndim - len(wanted.after) :], wanted.after):
        return 0
    if own_axes == 0:
        return 1
    return scores.shape[len(leading)] if own_axes == 1 else 0


def _is_shrunk(sides: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether one stride leads to all these sides. Cropped or transposed scores must not be stretched."""
    return any(
        all(abs(side - length / stride) < 1 for side, length in zip(sides, whole, strict=True))
        for stride in _STRIDES
    )


def _suffices(width: int, wanted: Wanted) -> bool:
    """A model may know more classes than the data has, and may give one score for two."""
    if wanted.kind != "class":
        return width == wanted.width
    return width >= wanted.width or (width, wanted.width) == (1, 2)


def _resized(scores: Tensor, sides: tuple[int, ...]) -> Tensor:
    """[client, batch, class, ...] scores at the resolution of the targets."""
    mode = ("linear", "bilinear", "trilinear")[len(sides) - 1]
    return F.interpolate(scores.flatten(0, 1), sides, mode=mode).unflatten(0, scores.shape[:2])


def _columns(width: int, classes: int, labels: Sequence[int] | None) -> list[int] | None:
    """In a head that is wider than the classes present, label k is score k."""
    if width <= classes or labels is None or list(labels) == list(range(classes)):
        return None
    if min(labels) < 0 or max(labels) >= width:
        raise BadInput(
            f"the model gives {width} scores, but the data has {classes} classes with labels from "
            f"{min(labels)} to {max(labels)}; give a score for each class, or for each label from 0 up"
        )
    return [*labels, *sorted(set(range(width)) - set(labels))]


def _activation(scores: Tensor, wanted: Wanted) -> Literal["softmax", "sigmoid"] | None:
    if wanted.kind == "target":
        return None
    node = scores.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith("Sigmoid"):
        return "sigmoid"
    if node is not None and node.name().startswith("Addmm"):
        return None  # A dense layer may begin with weights of 0 and biases that add up to 1.
    axis = 1 + len(wanted.before)
    if wanted.kind == "label" or scores.ndim <= axis + len(wanted.after):
        return None
    # By value, since probabilities are also made by hand, or as the mean of an ensemble's.
    adds_to_one = bool(((scores.sum(axis) - 1).abs() < 1e-3).all())
    return "softmax" if adds_to_one and bool((scores >= 0).all()) else None
