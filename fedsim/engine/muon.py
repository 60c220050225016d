"""Muon's step on the hidden matrices of many clients at once.

    m <- b * m + (1 - b) * g;  X = orthogonalise((1 - b) * g + b * m);  W <- W - lr * scale * X

The scale is sqrt(max(1, rows / columns)). Jordan et al., "Muon: an optimizer for hidden layers in neural
networks" (2024). https://kellerjordan.github.io/posts/muon/
"""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from fedsim.errors import require
from fedsim.settings.groups import OptimizerSettings
from fedsim.state.layout import Layout, Slot

_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_EPS = 1e-7
_MOST_STACKED = 2**24
"""Matrices of one shape are stacked up to so many weights a client. Larger ones gain nothing from it."""


class Muon:
    """Moves the hidden matrices of a model's rows. A convolution's kernel counts as [outputs, the rest]."""

    def __init__(self, settings: OptimizerSettings, layout: Layout, bf16: bool) -> None:
        self._settings = settings
        self._dtype = torch.bfloat16 if bf16 else layout.dtype
        matrices = hidden_matrices(layout)
        require(
            matrices,
            "--optimizer muon is for the matrices between a model's embeddings and its last layer, "
            "and this model trains none; use --optimizer adamw",
        )
        self.spans = [slot.span for slot in matrices]
        by_shape = defaultdict(list)
        for slot in matrices:
            by_shape[slot.shape[0], slot.shape[1:].numel()].append(slot.span)
        self._stacks: list[tuple[tuple[int, int], list[slice]]] = []
        for shape, spans in by_shape.items():
            count = max(1, _MOST_STACKED // math.prod(shape))
            self._stacks += [(shape, spans[low : low + count]) for low in range(0, len(spans), count)]

    def step(self, x: Tensor, grad: Tensor, momentum: Tensor, lr: Tensor, untouched: list[slice]) -> None:
        """Update those columns of `x` and `momentum`, using up those of `grad`."""
        settings = self._settings
        kept = 1 - lr * settings.weight_decay
        for (rows, columns), all_spans in self._stacks:
            spans = [span for span in all_spans if span not in untouched]
            if not spans:
                continue
            directions = torch.stack([self._direction(grad[:, span], momentum[:, span]) for span in spans])
            updates = orthogonalise(directions.view(-1, rows, columns).to(self._dtype))
            scale = math.sqrt(max(1, rows / columns))
            for span, update in zip(spans, updates.reshape(directions.shape), strict=True):
                x[:, span].mul_(kept).addcmul_(update, lr, value=-scale)

    def _direction(self, grad: Tensor, momentum: Tensor) -> Tensor:
        beta = self._settings.momentum
        momentum.lerp_(grad, 1 - beta)
        return grad.lerp_(momentum, beta) if self._settings.nesterov else momentum


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [n, rows, columns] near 1, by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / (torch.linalg.matrix_norm(wide, keepdim=True) + _EPS)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.baddbmm(wide, polynomial, wide, beta=linear)
    return wide.mT if is_tall else wide


def hidden_matrices(layout: Layout) -> list[Slot]:
    """The trained weights of dense, convolutional and recurrent layers, but for the model's last one."""
    names = []
    others = set()
    for path, module in layout.module.named_modules(remove_duplicate=False):
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for name, weight in module.named_parameters(path, recurse=False, remove_duplicate=False):
            # Learnt positions and class tokens are matrices too, but under names of their own.
            is_weight = "weight" in name.rpartition(".")[2]
            if weight.ndim >= 2 and is_weight and not is_embedding and not isinstance(module, nn.LayerNorm):
                names.append(name)
            else:
                others.add(name)
    others.update(names[-1:])
    return [slot for slot in layout.slots["weights"] if others.isdisjoint(slot.names)]
