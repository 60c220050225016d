"""Finding a model from its name or its place, and building it from a seed."""

import importlib
from typing import TYPE_CHECKING, Any

from fedsim.errors import require
from fedsim.models.synchronised import refuse_synchronised
from fedsim.util import usercode
from fedsim.util.names import choose, normalise_name

if TYPE_CHECKING:
    from torch import nn

__all__ = ["MODELS", "build", "refuse_synchronised", "resolve"]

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
}
MODELS = {name: summary for name, (_, summary) in _BUILT_IN.items()}
_SHORT = {"res": "resnet18"}


def resolve(spec: Any) -> Any:
    """The spelling of `spec` that works from any folder. A function is returned as it is."""
    if not isinstance(spec, str):
        require(callable(spec), "--model takes a name, file.py:name, or a function or class")
        return spec
    if usercode.is_reference(spec):
        return usercode.describe(spec)
    return _SHORT.get(normalise_name(spec)) or choose("model", spec, MODELS)


def build(spec: Any, input_shape: tuple[int, ...], classes: int, seed: int) -> "nn.Module":
    """The model with its initial weights, which depend on `seed` alone."""
    from fedsim.models import own
    from fedsim.util.seeding import derive, seeded

    spec = resolve(spec)
    if usercode.is_reference(spec):
        return own.build(spec, tuple(input_shape), classes, seed)
    with seeded(derive(seed, "model")):
        return _built_in(spec, tuple(input_shape), classes)


def _built_in(name: str, shape: tuple[int, ...], classes: int) -> "nn.Module":
    from fedsim.models import layers

    module, function = _BUILT_IN[name][0].split(".")
    make = getattr(importlib.import_module(f"fedsim.models.{module}"), function)
    if module == "dense":
        return make(shape, classes)
    require(
        len(shape) in (2, 3),
        f"{name} takes images, but a sample of this data has shape {shape}; "
        "use --model mlp, --model linear or your own file.py:function",
    )
    return layers.on_images(make, shape, classes)
