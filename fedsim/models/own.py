"""Building a user's own model."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fedsim.adapter.outputs import tensors_in
from fedsim.errors import BadInput, require
from fedsim.models import signature
from fedsim.models.samples import Samples
from fedsim.models.synchronised import refuse_synchronised
from fedsim.util import usercode
from fedsim.util.seeding import derive, seeded

_COMPARED = 64
"""So many values of a weight show whether it is random."""


def build(spec: Any, samples: Samples, seed: int) -> nn.Module:
    shape = samples.shape
    classes = samples.outputs
    name = usercode.describe(spec)
    # A file runs only once, so it must not draw from the stream of the first build alone.
    with seeded(derive(seed, "model file")):
        function = usercode.load(spec)
    require(
        callable(function) and not isinstance(function, nn.Module),
        f"{name} is not a function or class that makes a model; to use a model that you have, "
        "return it from one",
    )
    if samples.vocabulary:
        function = signature.for_tokens(function, samples.vocabulary, length=shape[0])
    try:
        calls = signature.calls(function, shape, classes)
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
    failures = []
    for call in calls:
        if call.instead and not _sets_scores(function, call, shape, classes, seed):
            call = call.instead
        with seeded(derive(seed, "model")):
            try:
                with usercode.user_errors(f"cannot build the model with {name}{call}"):
                    model = function(*call.args, **call.keywords)
            except BadInput as error:
                failures.append(error)
            else:
                return _finish(name, model, shape)
    raise BadInput("\n".join(map(str, failures))) from failures[0].__cause__


def random_weights(model: nn.Module, other: nn.Module) -> set[str]:
    """The names of the weights that differ in the same model from another seed, and so were not loaded."""
    starts = {name: weight.flatten()[:_COMPARED] for name, weight in other.named_parameters()}
    return {
        name
        for name, weight in model.named_parameters()
        if name not in starts or not torch.equal(weight.flatten()[:_COMPARED], starts[name])
    }


def _sets_scores(
    function: Any, call: signature.Call, shape: tuple[int, ...], classes: int, seed: int
) -> bool:
    """Whether the parameter that gets the classes in this call decides the number of scores."""
    assert call.instead
    with seeded(derive(seed, "model")):
        given = _output_widths(function, call, shape)
        default = _output_widths(function, call.instead, shape)
    if not default:
        return True
    # Features that come with the scores may follow a width too, but then the scores are there without it.
    return bool(given) and given != default and classes not in default


def _output_widths(function: Any, call: signature.Call, shape: tuple[int, ...]) -> list[int]:
    """Empty if the model fails. The call that is chosen in the end reports its own failure."""
    try:
        output = _try_out(function(*call.args, **call.keywords), shape)
    except Exception:
        return []
    return [part[0].numel() for part in tensors_in(output).values() if part.ndim]


def _finish(name: str, model: Any, shape: tuple[int, ...]) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise BadInput(f"{name} must return a torch.nn.Module, not {type(model).__name__}")
    refuse_synchronised(model)
    if _has_lazy_layers(model):
        with usercode.user_errors(f"cannot size the lazy layers of {name}"):
            _try_out(model, shape)
        require(
            not _has_lazy_layers(model),
            f"{name} has a lazy layer that its forward never calls in evaluation mode; give it its size",
        )
    return model


def _has_lazy_layers(model: nn.Module) -> bool:
    return any(is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers()))


def _try_out(model: nn.Module, shape: tuple[int, ...]) -> Any:
    """The output of one pass in evaluation mode, which sizes lazy layers and changes no statistics."""
    modes = {module: module.training for module in model.modules()}
    weight = next(model.parameters(), torch.empty(0))
    batch = torch.zeros(2, *shape, dtype=weight.dtype, device=weight.device)
    with torch.no_grad():
        try:
            output = model.eval()(batch)
        except RuntimeError:
            if not any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in modes):
                raise
            output = model(batch.long())
    for module, training in modes.items():
        module.training = training
    return output
