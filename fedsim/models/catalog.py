"""Finding a model from its name or its place, and building it from a seed."""

import importlib
from typing import TYPE_CHECKING, Any

from fedsim.errors import require
from fedsim.models import hub
from fedsim.models.samples import Samples
from fedsim.models.settings import PretrainedSettings, SizeSettings
from fedsim.models.synchronised import refuse_synchronised
from fedsim.util import usercode
from fedsim.util.names import choose, normalise_name

if TYPE_CHECKING:
    from torch import nn

__all__ = ["MODELS", "build", "build_for", "check_size", "refuse_synchronised", "resolve", "wants_tokens"]

# Each model's maker and summary. Makers are named in text, so that a name can be checked without torch.
_BUILT_IN = {
    "cnn": ("convnets.cnn", "four blocks of convolution, pooling and BatchNorm; quick on a CPU"),
    "cnn-gn": ("convnets.cnn_gn", "cnn with GroupNorm, for small or skewed batches"),
    "lenet": ("convnets.lenet", "LeNet-5, as in NIID-Bench"),
    "lenet-moon": ("convnets.lenet_moon", "lenet with a projection to 256 features, as in the MOON paper"),
    "cnn2": ("convnets.cnn2", "two convolutions and a dense layer with dropout, as in pfl-research"),
    "mlp": ("dense.mlp", "two hidden layers of 200; takes inputs of any shape"),
    "linear": ("dense.linear", "softmax regression; takes inputs of any shape"),
    "resnet18": ("resnets.resnet18", "ResNet-18 for small images: a 3×3 stem and no first pool"),
    "resnet18-gn": ("resnets.resnet18_gn", "resnet18 with GroupNorm"),
    "vgg11": ("convnets.vgg11", "VGG-11 with BatchNorm and one dense layer"),
    "vgg16": ("convnets.vgg16", "VGG-16 with BatchNorm and one dense layer"),
    "wrn28-10": ("resnets.wrn28_10", "Wide ResNet of depth 28 and width 10"),
    "vit": ("attention.vit", "a small vision transformer: 6 blocks of width 128 on 8×8 patches"),
    "unet": ("unet.UNet", "a small U-Net with GroupNorm, for segmentation"),
    "gpt": ("attention.GPT", "nanoGPT's small model for text: 4 blocks of width 128"),
    "lstm": ("recurrent.LSTM", "two LSTM layers of 256, as in LEAF; for text or series"),
}
MODELS = {name: summary for name, (_, summary) in _BUILT_IN.items()}
TEXT_MODELS = ("gpt", "lstm")
IMAGE_MODELS = [name for name in MODELS if name not in (*TEXT_MODELS, "unet")]
"""Those that classify images."""
SIZED = {
    "gpt": ("layers", "width", "heads", "dropout"),
    "vit": ("layers", "width", "heads", "dropout"),
    "lstm": ("layers", "width", "dropout"),
}
"""The models that have a size, and which of the --model-* flags set it."""
_SHORT = {"res": "resnet18"}
_DEFAULT_SIZE = SizeSettings()
_AS_IT_IS = PretrainedSettings()


def resolve(spec: Any) -> Any:
    """The spelling of `spec` that works from any folder. A function is returned as it is."""
    if not isinstance(spec, str):
        require(callable(spec), "--model takes a name, file.py:name, or a function or class")
        return spec
    if usercode.is_reference(spec):
        return usercode.describe(spec)
    if hub.is_pretrained(spec):
        return hub.resolve(spec)
    return _SHORT.get(normalise_name(spec)) or choose("model", spec, MODELS)


def check_size(spec: Any, size: SizeSettings, pretrained: PretrainedSettings = _AS_IT_IS) -> None:
    """Refuse a size that this model would ignore."""
    for name in size.given:
        takers = [model for model, names in SIZED.items() if name in names]
        require(spec in takers, f"--model-{name} is only for --model {' or '.join(takers)}")
    require(
        hub.is_pretrained(spec) or not pretrained.model_image_size,
        "--model-image-size is only for hf: and timm: models; --image-size resizes image files",
    )


def wants_tokens(spec: Any) -> bool:
    return isinstance(spec, str) and (spec in TEXT_MODELS or spec.startswith(hub.HF))


def build(spec: Any, input_shape: tuple[int, ...], classes: int, seed: int) -> "nn.Module":
    """A classifier of the default size."""
    return build_for(spec, Samples(tuple(input_shape), classes), seed)


def build_for(
    spec: Any,
    samples: Samples,
    seed: int,
    size: SizeSettings = _DEFAULT_SIZE,
    pretrained: PretrainedSettings = _AS_IT_IS,
) -> "nn.Module":
    """The model with its initial weights, which depend on `seed` alone."""
    from fedsim.models import lora, own
    from fedsim.models.pretrained import load
    from fedsim.util.seeding import derive, seeded

    spec = resolve(spec)
    if usercode.is_reference(spec):
        model = own.build(spec, samples, seed)
        is_adapted = pretrained.lora or lora.has_adapter(model)
        new = own.random_weights(model, own.build(spec, samples, seed + 1)) if is_adapted else set()
    elif hub.is_pretrained(spec):
        with seeded(derive(seed, "model")):
            model, new = load(spec, samples, pretrained.model_image_size)
    else:
        _require_suitable(spec, samples)
        with seeded(derive(seed, "model")):
            model = _built_in(spec, samples, size)
        new = set(dict(model.named_parameters()))

    if pretrained.lora:
        with seeded(derive(seed, "lora")):
            lora.adapt(model, pretrained, new, samples.is_language)
    elif lora.has_adapter(model):
        lora.mark_own_base(model, new)
    require(
        any(weight.requires_grad for weight in model.parameters()),
        f"the model from {usercode.describe(spec)} has no trainable weights; unfreeze some, and keep layers "
        "in an nn.ModuleList, not a list",
    )
    return model


def _require_suitable(name: str, samples: Samples) -> None:
    shape = samples.shape
    own = "your own file.py:function"
    if samples.vocabulary and len(shape) == 1 and name in TEXT_MODELS:
        return
    require(not samples.is_language, f"{name} is no language model; use --model gpt, lstm, hf:NAME or {own}")
    if samples.task != "custom":
        is_segmentation = samples.task == "segmentation"
        require(
            name == "unet" or not is_segmentation, f"{name} does not score pixels; use --model unet or {own}"
        )
        require(name != "unet" or is_segmentation, "unet scores each pixel, and is for --task segmentation")
    require(name != "gpt", f"gpt takes a row of token ids, such as text gives; use --model mlp, vit or {own}")
    if name == "lstm":
        require(
            len(shape) in (1, 2) and not samples.vocabulary,
            f"lstm takes tokens or a series of [time, feature], but a sample of this data has shape {shape}",
        )
    elif name not in ("mlp", "linear"):
        require(
            len(shape) in (2, 3),
            f"{name} takes images, but a sample of this data has shape {shape}; "
            f"use --model mlp, --model linear or {own}",
        )


def _built_in(name: str, samples: Samples, size: SizeSettings) -> "nn.Module":
    from fedsim.models import layers

    module, function = _BUILT_IN[name][0].split(".")
    make = getattr(importlib.import_module(f"fedsim.models.{module}"), function)
    if name in SIZED:
        return make(samples, **size.given)
    if module == "dense":
        return make(samples.shape, samples.outputs)
    return layers.on_images(make, samples.shape, samples.outputs)
