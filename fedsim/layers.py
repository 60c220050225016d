"""Finding the parts of a model that an algorithm may keep on its clients, such as its head."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


def is_norm(module: nn.Module) -> bool:
    """Whether this is a batch, instance, group, layer or RMS normalisation layer."""
    from torch import nn

    # Batch and instance norms have no public parent class, but they all have this switch.
    if hasattr(module, "track_running_stats"):
        return True
    return isinstance(module, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm)


def dense_layers(model: nn.Module) -> list[nn.Module]:
    """The model's dense and convolutional layers, in the order in which it defines them."""
    from torch import nn

    return [
        layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    ]


def last_layers(model: nn.Module, count: int) -> list[nn.Module]:
    """The last so many `dense_layers`, with all that the model defines after the first of them."""
    modules = list(model.modules())
    dense = dense_layers(model) or [head(model)]
    if count >= len(dense) and count > 1:
        return modules
    return modules[modules.index(dense[-count]) :] if count else []


def head(model: nn.Module) -> nn.Module:
    """The model's last dense or convolutional layer. Without any, its last layer that has weights."""
    with_weights = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    return (dense_layers(model) or with_weights)[-1]
