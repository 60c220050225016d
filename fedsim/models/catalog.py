"""Finding a model from its name or its place, and building it from a seed."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from fedsim import usercode
from fedsim.errors import BadInput, require
from fedsim.names import choose, fold

if TYPE_CHECKING:
    from torch import nn

MODELS = {
    "cnn": "four blocks of convolution, pooling and BatchNorm; quick on a CPU",
    "cnn-gn": "cnn with GroupNorm, for small or skewed batches",
    "lenet": "LeNet-5, as in NIID-Bench",
    "cnn2": "two convolutions and a dense layer with dropout, as in pfl-research",
    "mlp": "two hidden layers of 200; takes inputs of any shape",
    "linear": "softmax regression; takes inputs of any shape",
    "resnet18": "ResNet-18 for small images: a 3×3 stem and no first pool",
    "resnet18-gn": "resnet18 with GroupNorm",
    "vgg11": "VGG-11 with BatchNorm and one dense layer",
    "vgg16": "VGG-16 with BatchNorm and one dense layer",
    "wrn28-10": "Wide ResNet of depth 28 and width 10",
}
_SHORT = {"res": "resnet18"}
_SIGNATURE = "function(input_shape, classes)"


def resolve(spec: Any) -> Any:
    """The spelling of `spec` that works from any folder. A function is returned as it is."""
    if not isinstance(spec, str):
        require(callable(spec), f"--model takes a name, file.py:function or a {_SIGNATURE}")
        return spec
    if usercode.is_reference(spec):
        return usercode.describe(spec)
    return _SHORT.get(fold(spec)) or choose("model", spec, MODELS)


def build(spec: Any, input_shape: tuple[int, ...], classes: int, seed: int) -> "nn.Module":
    """The model with its initial weights, which depend on `seed` alone."""
    from fedsim.seeding import derive, seeded

    spec, shape = resolve(spec), tuple(input_shape)
    if not usercode.is_reference(spec):
        with seeded(derive(seed, "model")):
            return _built_in(spec, shape, classes)
    # Loading comes first: a file runs only once, and must not draw from the stream of the first build alone.
    with seeded(derive(seed, "model file")):
        function = usercode.load(spec)
    with seeded(derive(seed, "model")):
        return _users(usercode.describe(spec), function, shape, classes)


def refuse_synchronised(model: "nn.Module") -> None:
    """Refuse parts that communicate at every step, under which local steps would silently not be local."""
    from torch import nn

    for module in model.modules():
        require(
            not isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel),
            f"the model is wrapped in {type(module).__name__}, which averages gradients at every step; "
            "use the bare model, as fedsim does the averaging",
        )
        require(
            not isinstance(module, nn.SyncBatchNorm),
            "the model uses SyncBatchNorm, which mixes the clients' batches at every step; "
            "use BatchNorm or GroupNorm",
        )


def _built_in(name: str, shape: tuple[int, ...], classes: int) -> "nn.Module":
    from fedsim.models import convnets, dense, layers, resnets

    if name in ("mlp", "linear"):
        return dense.Dense(shape, classes, dense.MLP_WIDTHS if name == "mlp" else ())
    makers: dict[str, Callable[[layers.Shape, int], nn.Module]] = {
        "cnn": convnets.cnn,
        "cnn-gn": partial(convnets.cnn, norm=layers.group_norm),
        "lenet": convnets.lenet,
        "cnn2": convnets.cnn2,
        "resnet18": resnets.resnet18,
        "resnet18-gn": partial(resnets.resnet18, norm=layers.group_norm),
        "vgg11": partial(convnets.vgg, depths=(1, 1, 2, 2, 2)),
        "vgg16": partial(convnets.vgg, depths=(2, 2, 3, 3, 3)),
        "wrn28-10": partial(resnets.wide_resnet, depth=28, widen=10),
    }
    require(
        len(shape) in (2, 3),
        f"{name} takes images, but a sample of this data has shape {shape}; "
        "use --model mlp, --model linear or your own file.py:function",
    )
    return layers.on_images(makers[name], shape, classes)


def _users(name: str, function: Any, shape: tuple[int, ...], classes: int) -> "nn.Module":
    from torch import nn

    require(
        callable(function) and not isinstance(function, nn.Module),
        f"{name} is not a {_SIGNATURE}; to use a model that you have, return it from one",
    )
    with usercode.blamed(f"cannot build the model with {name}(input_shape, classes)"):
        model = function(shape, classes)
    if not isinstance(model, nn.Module):
        raise BadInput(f"{name} must return a torch.nn.Module, not {type(model).__name__}")
    refuse_synchronised(model)
    if _has_lazy_layers(model):
        with usercode.blamed(f"cannot size the lazy layers of {name}"):
            _size_lazy_layers(model, shape)
        require(not _has_lazy_layers(model), f"{name} has a lazy layer that its forward never calls")
    require(
        any(weight.requires_grad for weight in model.parameters()),
        f"the model from {name} has no trainable weights; unfreeze some, and keep layers in an "
        "nn.ModuleList, not a list",
    )
    return model


def _has_lazy_layers(model: "nn.Module") -> bool:
    from torch.nn.parameter import is_lazy

    return any(is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers()))


def _size_lazy_layers(model: "nn.Module", shape: tuple[int, ...]) -> None:
    """One pass in evaluation mode, which leaves running statistics as they are."""
    import torch
    from torch import nn

    modes = {module: module.training for module in model.modules()}
    batch = torch.zeros(2, *shape, dtype=next(model.parameters(), torch.empty(0)).dtype)
    with torch.no_grad():
        try:
            model.eval()(batch)
        except RuntimeError:
            if not any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in modes):
                raise
            model(batch.long())
    for module, training in modes.items():
        module.training = training
