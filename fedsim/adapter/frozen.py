"""Frozen weights, of which a device holds one copy for all clients, in their own type.

A layer may so hold 16-bit weights in a model that otherwise has 32. Autocast takes them as they are. Without
autocast they are widened for the moment of each use.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function_unary

_NARROW = (torch.bfloat16, torch.float16)
_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_IS_BASE = "fedsim_is_base"


def mark_as_base(tensors: Iterable[Tensor]) -> None:
    """These belong to the pretrained model under an adapter. They never change, and need not be saved."""
    for tensor in tensors:
        setattr(tensor, _IS_BASE, True)


def unmark_as_base(values: Iterable[object]) -> None:
    for value in filter(is_base, values):
        delattr(value, _IS_BASE)


def is_base(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, _IS_BASE) and not value.requires_grad


def base_names(model: nn.Module) -> set[str]:
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name for name, tensor in named if is_base(tensor)}


def frozen_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in frozen_weights(model))


def frozen_weights(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if not weight.requires_grad]


def move(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """As `model.to`, except that frozen 16-bit matrices keep their type."""
    layers = [layer for layer in _frozen_layers(model) if _stored(layer).dtype in _NARROW]
    kept = {layer: _stored(layer) for layer in layers} if dtype == torch.float32 else {}
    for layer in kept:
        layer._parameters["weight"] = None
    # Buffers are replaced as they move.
    base = [name for name, buffer in model.named_buffers() if is_base(buffer)]
    model.to(device, dtype)
    mark_as_base(map(model.get_buffer, base))
    for layer, weight in kept.items():
        weight.data = weight.data.to(device)
        layer._parameters["weight"] = weight
        _let_be_narrow(layer)


def round_to_bf16(model: nn.Module, changing: set[Tensor]) -> None:
    """Do once what autocast would do in every step. The model itself changes the `changing` weights."""
    layers = [layer for layer in _frozen_layers(model) if _stored(layer) not in changing]
    for layer in layers:
        if not isinstance(layer, nn.Embedding):
            _stored(layer).data = _stored(layer).data.bfloat16()
    # An embedding may be tied to the head.
    for layer in layers:
        if _stored(layer).dtype in _NARROW:
            _let_be_narrow(layer)


def _frozen_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Only layers of known types, since a subclass may do anything with its weight."""
    for layer in model.modules():
        is_known = type(layer) in (*_PRODUCTS, nn.Embedding) or _is_gpt2s_dense(layer)
        if getattr(layer, "max_norm", None):
            continue  # Such an embedding rescales its own weight.
        weight = layer._parameters.get("weight") if is_known or isinstance(layer, _Narrow) else None
        if type(weight) is nn.Parameter and weight.is_floating_point() and not weight.requires_grad:
            yield layer


def _is_gpt2s_dense(layer: nn.Module) -> bool:
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _stored(layer: Any) -> nn.Parameter:
    return layer._parameters["weight"]


def _let_be_narrow(layer: Any) -> None:
    if not isinstance(layer, _Narrow):
        layer.__class__ = _narrow_kind(layer.__class__)


@cache
def _narrow_kind(kind: Any) -> type[nn.Module]:
    mixin = {nn.Linear: _NarrowLinear, nn.Embedding: _NarrowEmbedding}.get(kind, _Narrow)
    return type(kind.__name__, (mixin, kind), {})


class _Narrow:
    """A layer that stores its weight in 16 bits. Code that reads it gets a type that it can compute in."""

    @property
    def weight(self) -> Tensor:
        return _stored(self).float() if self._needs_widening else _stored(self)

    @property
    def _needs_widening(self) -> bool:
        weight = _stored(self)
        return weight.dtype in _NARROW and not torch.is_autocast_enabled(weight.device.type)


class _NarrowLinear(_Narrow):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if not self._needs_widening:
            return F.linear(input, _stored(self), self.bias)
        output = _widened_linear(input.float(), _stored(self))
        return output if self.bias is None else output + self.bias


class _NarrowEmbedding(_Narrow):
    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, _stored(self)).float()


def _widened_linear(input: Tensor, weight: Tensor) -> Tensor:
    if has_torch_function_unary(input):
        return handle_torch_function(_widened_linear, (input,), input, weight)
    return WidenedLinear.apply(input, weight)


class WidenedLinear(Function):
    """Widens the weight again in the backward pass. Autograd would keep a wide copy of every layer for it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, weight: Tensor) -> Tensor:
        return F.linear(input, weight.float())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.saved_tensors[0].float(), None
