"""Finding a model from its name or its place, and building it from a seed."""

import importlib
from typing import TYPE_CHECKING, Any

from fedsim.errors import require
from fedsim.models.samples import Samples
from fedsim.models.settings import SizeSettings
from fedsim.models.synchronised import refuse_synchronised
from fedsim.util import usercode
from fedsim.util.names import choose, normalise_name

if TYPE_CHECKING:
    from torch import nn

__all__ = ["IMAGE_MODELS", "MODELS", "build", "build_for", "check_size", "refuse_synchronised", "resolve"]

# Each model's maker and summary. Makers are named in text, so that a name can be checked without torch.
_BUILT_IN = {
    "cnn": ("convnets.cnn", "four blocks of convolution, pooling and BatchNorm; quick on a CPU"),
    "cnn-gn": ("convnets.cnn_gn", "cnn with GroupNorm, for small or skewed batches"),
    "lenet": ("convnets.lenet", "LeNet-5, as in NIID-Bench"),
    "cnn2": ("convnets.cnn2", "two convolutions and a dense layer with dropout, as in pfl-research"),
    "mlp": ("dense.mlp", "two hidden layers of 200; takes inputs of any shape"),
    "linear": ("dense.linear", "softmax regression; takes inputs of any shape"),
    "resnet18": ("resnets.resnet18", "ResNet-18 for small images: a 3×3 stem and no first pool"),
    "resnet18-gn": ("resnets.resnet18_gn", "resnet18 with GroupNorm"),
    "vgg11": ("convnets.vgg11", "VGG-11 with BatchNorm and one dense layer"),
    "vgg16": ("convnets.vgg16", "VGG-16 with BatchNorm and one dense layer"),
    "wrn28-10": ("resnets.wrn28_10", "Wide ResNet of depth 28 and width 10"),
    "vit": ("attention.vit", "a small vision transformer: 6 blocks of width 128 on 8×8 patches"),
    "gpt": ("attention.GPT", "nanoGPT's small model for text: 4 blocks of width 128"),
    "lstm": ("recurrent.LSTM", "two LSTM layers of 256, as in LEAF; for text or series"),
}
MODELS = {name: summary for name, (_, summary) in _BUILT_IN.items()}
IMAGE_MODELS = [name for name in MODELS if name not in ("gpt", "lstm")]
"""Those that take images."""
SIZED = {
    "gpt": ("layers", "width", "heads", "dropout"),
    "vit": ("layers", "width", "heads", "dropout"),
    "lstm": ("layers", "width", "dropout"),
}
"""The models that have a size, and which of the --model-* flags set it."""
_SHORT = {"res": "resnet18"}


def resolve(spec: Any) -> Any:
    """The spelling of `spec` that works from any folder. A function is returned as it is."""
    if not isinstance(spec, str):
        require(callable(spec), "--model takes a name, file.py:name, or a function or class")
        return spec
    if usercode.is_reference(spec):
        return usercode.describe(spec)
    return _SHORT.get(normalise_name(spec)) or choose("model", spec, MODELS)


def check_size(spec: Any, size: SizeSettings) -> None:
    """Refuse a size that this model would ignore."""
    for name in size.given:
        takers = [model for model, names in SIZED.items() if name in names]
        require(spec in takers, f"--model-{name} is only for --model {' or '.join(takers)}")


def build(spec: Any, input_shape: tuple[int, ...], classes: int, seed: int) -> "nn.Module":
    """A classifier of the default size."""
    return build_for(spec, Samples(tuple(input_shape), classes), seed)


def build_for(spec: Any, samples: Samples, seed: int, size: SizeSettings | None = None) -> "nn.Module":
    """The model with its initial weights, which depend on `seed` alone."""
    from fedsim.models import own
    from fedsim.util.seeding import derive, seeded

    spec = resolve(spec)
    if usercode.is_reference(spec):
        return own.build(spec, samples.shape, samples.outputs, seed)
    _require_suitable(spec, samples)
    with seeded(derive(seed, "model")):
        return _built_in(spec, samples, size or SizeSettings())


def _require_suitable(name: str, samples: Samples) -> None:
    shape = samples.shape
    own = "your own file.py:function"
    if samples.vocabulary and len(shape) == 1 and name in ("gpt", "lstm"):
        return
    require(not samples.is_language, f"{name} is no language model; use --model gpt, lstm, hf:NAME or {own}")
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
