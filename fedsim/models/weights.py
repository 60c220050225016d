"""Reading a file of weights without running anything in it, and putting them into a model."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.adapter.frozen import is_base, unmark_as_base
from fedsim.errors import BadInput, require
from fedsim.models import lora

State = dict[str, Any]

_NESTS = ("state_dict", "model_state_dict", "model", "net")
"""Where training scripts keep the weights in their checkpoints."""
_WRAPPERS = ("module.", "_orig_mod.", "model.")
"""What DistributedDataParallel, `torch.compile` and Lightning put before every name."""
_BY_PEFT = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_MOST_NAMED = 3


def read(path: Path) -> State:
    """What a .safetensors file or `torch.save` holds."""
    is_safetensors = path.suffix == ".safetensors"
    require(
        not is_safetensors or find_spec("safetensors"), f"{path} needs a package: pip install safetensors"
    )
    try:
        if is_safetensors:
            from safetensors.torch import load_file

            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise BadInput(
            f"{path} is not a file of plain tensors, and anything else could run code as it loads; "
            "save the weights with torch.save(model.state_dict(), FILE)"
        ) from error
    except Exception as error:  # each format reports damage in its own way
        cause = str(error).partition("\n")[0] or "it is empty or cut short"
        raise BadInput(f"cannot read {path} as weights: {cause}") from error
    require(isinstance(state, Mapping), f"{path} holds a {type(state).__name__}, not a state_dict")
    return next((dict(state[key]) for key in _NESTS if isinstance(state.get(key), Mapping)), dict(state))


def load(model: nn.Module, state: State, source: Path, new_outputs: int | None = None) -> list[str]:
    """Give the model all these values, or refuse them. Only what lies under an adapter may be missing.

    A layer that now has `new_outputs` outputs, and had another number, stays as it is. Those are returned.
    """
    own = model.state_dict(keep_vars=True)
    state = _unwrapped(state, own)
    # A model that is given an adapter only now has the weights of the plain one under other names.
    has_adapter = any("lora_" in name for name in state)
    sources = {name: name if has_adapter or name in state else _BY_PEFT.sub("", name) for name in own}
    values = {name: state[source] for name, source in sources.items() if source in state}
    reshaped = [name for name, value in values.items() if _shape(value) != _shape(own[name])]
    fresh = {_layer(name) for name in reshaped if _has_other_outputs(own[name], values[name], new_outputs)}
    values = {name: value for name, value in values.items() if _layer(name) not in fresh}

    # safetensors keeps a tied weight under one of its names.
    loaded = {id(own[name]) for name in values}

    def may_lack(name: str) -> bool:
        if id(own[name]) in loaded or _layer(name) in fresh or name.endswith("num_batches_tracked"):
            return True
        return is_base(own[name]) if has_adapter else "lora_" in name

    problems = {
        "it lacks": [name for name in own if not may_lack(name)],
        "the model has no": sorted(map(str, state.keys() - set(sources.values()))),
        "shapes differ:": [
            f"{name} is {_shape(values[name])} there and {_shape(own[name])} here"
            for name in reshaped
            if name in values
        ],
        "it has NaN in": [name for name, value in values.items() if _has_nan(value)],
    }
    found = [f"{what} {_some(names)}" for what, names in problems.items() if names]
    require(not found, f"{source} does not fit the model: {'; '.join(found)}")
    require(values, f"{source} has only an output layer, and that is for another number of outputs")
    model.load_state_dict(values, strict=False)
    if any(is_base(own[name]) for name in values):
        lora.forget_base(model)
    # The model's own function no longer gives these, so a run must save them.
    unmark_as_base(own[name] for name in values)
    return sorted({_BY_PEFT.sub("", f"{layer}.").rstrip(".") for layer in fresh})


def _unwrapped(state: State, own: State) -> State:
    for prefix in _WRAPPERS:
        is_wrapped = all(str(name).startswith(prefix) for name in state)
        if is_wrapped and state and not all(name.startswith(prefix) for name in own):
            return _unwrapped({name.removeprefix(prefix): value for name, value in state.items()}, own)
    return state


def _has_other_outputs(own: Any, given: Any, outputs: int | None) -> bool:
    return _shape(own)[:1] == [outputs] and _shape(own)[1:] == _shape(given)[1:]


def _has_nan(value: Any) -> bool:
    """A mask may well hold infinities."""
    return isinstance(value, Tensor) and bool(value.isnan().any())


def _shape(value: Any) -> list[int]:
    return list(value.shape) if isinstance(value, Tensor) else []


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
