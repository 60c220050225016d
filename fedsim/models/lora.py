"""LoRA through peft: adapting a model, and writing the result in peft's format.

An adapted layer computes W + (alpha / rank) * B @ A. Only what is trained lies in the clients' rows, so any
algorithm averages A and B apart, as FedIT does. With A frozen, as in FFA-LoRA, that mean is exact.

Hu et al., "LoRA" (2021). https://arxiv.org/abs/2106.09685
Zhang et al., "Towards building the federated GPT" (2023). https://arxiv.org/abs/2305.05644
Sun et al., "Improving LoRA in privacy-preserving federated learning" (2024). https://arxiv.org/abs/2403.12313
"""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.adapter.frozen import frozen_weights, mark_as_base
from fedsim.adapter.modes import frozen_modules
from fedsim.errors import require
from fedsim.models.settings import PretrainedSettings
from fedsim.util import usercode
from fedsim.util.names import choose

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PEFT_PREFIX = "base_model.model."


def adapt(model: nn.Module, settings: PretrainedSettings, new: set[str], is_language: bool) -> None:
    """Freeze the model and add adapters. `new` names the weights that are random, not pretrained.

    The head is trained in full, and so are the layers that are new in an otherwise pretrained model.
    A language model's own head stays frozen.
    """
    import peft

    assert settings.lora
    require(_with_adapter(model) is None, "the model has a peft adapter already; leave out --lora")
    layers = {name: layer for name, layer in model.named_modules() if name and _is_adaptable(layer)}
    require(len(layers) > 1, "--lora needs dense or convolutional layers before the model's last one")
    head = list(layers)[-1]
    is_pretrained = any(f"{name}.weight" not in new for name in layers)
    whole = _new_layers(model, new) if is_pretrained else set()
    if not is_language:
        whole.add(head)
    _refuse_namesakes(model, whole)
    candidates = {name: layer for name, layer in layers.items() if name != head and name not in whole}
    targets = _targets(candidates, settings.targets)
    config = peft.LoraConfig(
        r=settings.lora,
        lora_alpha=settings.lora_alpha or settings.lora,  # type: ignore[arg-type]
        # A list would also match the end of other layers' names.
        target_modules="|".join(map(re.escape, targets)),
        modules_to_save=sorted(whole) or None,
        fan_in_fan_out=not any(isinstance(layers[name], (nn.Linear, *_CONVOLUTIONS)) for name in targets),
        task_type="CAUSAL_LM" if is_language and hasattr(model, "generate") else None,
        base_model_name_or_path=getattr(model, "name_or_path", None),
    )
    # BatchNorm's statistics stay the pretrained ones, since an adapter has no place for others.
    norms = {module for module in model.modules() if getattr(module, "track_running_stats", False)}
    in_evaluation = frozen_modules(model) | norms
    base = [
        weight for name, weight in model.named_parameters() if name not in new or _layer_of(name) in whole
    ]
    statistics = [buffer for norm in norms for buffer in norm.buffers()]
    with usercode.user_errors("peft cannot adapt the model"):
        peft.inject_adapter_in_model(config, model)
    mark_as_base([*base, *statistics])
    model.train()
    for module in in_evaluation:
        module.training = False
    for name, weight in model.named_parameters():
        if settings.lora_method == "ffa" and ".lora_A." in name:
            weight.requires_grad_(False)
    if any(isinstance(module, nn.TransformerEncoderLayer) for module in model.modules()):
        # In evaluation that path reads the layers' weights itself, and so would miss the adapters.
        torch.backends.mha.set_fastpath_enabled(False)


def mark_own_base(model: nn.Module, new: set[str]) -> None:
    """For a model to which the user has given an adapter. Frozen weights that are random must be saved."""
    frozen = set(frozen_weights(model))
    named = model.named_parameters()
    mark_as_base(weight for name, weight in named if weight in frozen and name not in new)


def forget_base(model: nn.Module) -> None:
    """peft would load the adapter onto the base that its config names, which now has other weights."""
    found = _with_adapter(model)
    for config in found[1].peft_config.values() if found else ():
        config.base_model_name_or_path = None


def has_adapter(model: nn.Module) -> bool:
    return _with_adapter(model) is not None


def adapter_files(model: nn.Module, state: dict[str, Tensor]) -> dict[str, bytes]:
    """What `PeftModel.from_pretrained` reads, for the model with these values. Empty without an adapter."""
    found = _with_adapter(model)
    if found is None:
        return {}
    import peft
    from safetensors.torch import save

    path, adapted = found
    prefix = f"{path}." if path else ""
    whole = model.state_dict() | state
    own = {name.removeprefix(prefix): value for name, value in whole.items() if name.startswith(prefix)}
    name, config = next(iter(adapted.peft_config.items()))
    weights = peft.get_peft_model_state_dict(adapted, own, name, save_embedding_layers=False)
    outer = "" if isinstance(adapted, peft.PeftModel) else _PEFT_PREFIX
    tensors = {outer + key: value.cpu().contiguous().clone() for key, value in weights.items()}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        text = Path(folder, peft.utils.CONFIG_NAME).read_bytes()
    return {
        peft.utils.CONFIG_NAME: text,
        peft.utils.SAFETENSORS_WEIGHTS_NAME: save(tensors, {"format": "pt"}),
    }


def _with_adapter(model: nn.Module) -> tuple[str, Any] | None:
    """The outermost part of the model that peft has adapted, and its name."""
    return next(((name, part) for name, part in model.named_modules() if hasattr(part, "peft_config")), None)


def _is_adaptable(layer: nn.Module) -> bool:
    # MultiheadAttention never calls its output layer, which has a type of its own.
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False
    if isinstance(layer, _CONVOLUTIONS):
        return layer.groups == 1
    # The second is GPT-2's dense layer.
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"


def _layer_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def _new_layers(model: nn.Module, new: set[str]) -> set[str]:
    owners = {_layer_of(name) for name, _ in model.named_parameters() if name in new}
    return {name for name in owners if name and not list(model.get_submodule(name).children())}


def _refuse_namesakes(model: nn.Module, whole: set[str]) -> None:
    """peft finds the layers to train in full by any part of their names."""
    for weight, _ in model.named_parameters():
        layer = _layer_of(weight)
        for name in whole:
            require(
                layer in whole or f".{name}." not in f".{layer}.",
                f"peft cannot tell the layer {name}, which is trained in full, from {layer}; rename one",
            )


def _targets(layers: dict[str, nn.Module], wanted: list[str]) -> list[str]:
    """The layers whose names end as `wanted`. By default all dense ones, or if there are none, all others."""
    require(layers, "--lora found no pretrained layer before the model's last one")
    if not wanted:
        dense = [name for name, layer in layers.items() if not isinstance(layer, _CONVOLUTIONS)]
        return dense or list(layers)
    last_parts = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    endings = [
        f".{typed}" if _ending_in(layers, f".{typed}") else f".{choose('LoRA target', typed, last_parts)}"
        for typed in wanted
    ]
    return _ending_in(layers, *endings)


def _ending_in(layers: dict[str, nn.Module], *endings: str) -> list[str]:
    return [name for name in layers if f".{name}".endswith(endings)]
