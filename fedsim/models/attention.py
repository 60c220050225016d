"""GPT for tokens and ViT for images, from one kind of block."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.errors import require
from fedsim.models.layers import Shape, last_position, on_images
from fedsim.models.samples import Samples

_MLP_RATIO = 4
_DEVIATION = 0.02
_PATCHES_ALONG_A_SIDE = 8


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, causal: bool, bias: bool) -> None:
        super().__init__()
        require(width % heads == 0, f"a width of {width} cannot be split over {heads} heads (--model-heads)")
        self.heads = heads
        self.dropout = dropout
        self.causal = causal
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.out = nn.Linear(width, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        # Each is [batch, head, position, width / heads].
        query, key, value = (
            self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    """Attention and then a perceptron, each after a LayerNorm and beside a residual path."""

    def __init__(self, width: int, heads: int, dropout: float, causal: bool, bias: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention = Attention(width, heads, dropout, causal, bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.up = nn.Linear(width, _MLP_RATIO * width, bias=bias)
        self.down = nn.Linear(_MLP_RATIO * width, width, bias=bias)
        self.dropout = _dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    """GPT-2's architecture without biases. The default size is that of nanoGPT's example for a CPU.

    For language it scores the next token at every position, with the embedding as its head. For other tasks
    it gives one row of scores, from the last token.
    """

    def __init__(
        self, samples: Samples, layers: int = 4, width: int = 128, heads: int = 4, dropout: float = 0.0
    ) -> None:
        super().__init__()
        assert samples.vocabulary
        self.is_language = samples.is_language
        self.tokens = nn.Embedding(samples.vocabulary, width)
        self.positions = nn.Parameter(_DEVIATION * torch.randn(samples.shape[0], width))
        self.dropout = _dropout(dropout)
        blocks = [Block(width, heads, dropout, causal=True, bias=False) for _ in range(layers)]
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, samples.outputs, bias=False)
        _initialise(self, blocks)
        if self.is_language:
            self.head.weight = self.tokens.weight

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Padding must follow the text, where causal attention keeps it out of every real token."""
        hidden = self.blocks(self.dropout(self.tokens(x) + self.positions[: x.shape[1]]))
        if not self.is_language:
            hidden = last_position(hidden, attention_mask)
        return self.head(self.norm(hidden))


class ViT(nn.Module):
    """A vision transformer on at most 8×8 patches, which classifies their mean."""

    def __init__(
        self, shape: Shape, classes: int, layers: int, width: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        channels, *sides = shape
        self.patch = math.ceil(max(sides) / _PATCHES_ALONG_A_SIDE)
        self.rows, self.columns = (math.ceil(side / self.patch) for side in sides)
        self.padding = (0, self.columns * self.patch - sides[1], 0, self.rows * self.patch - sides[0])
        self.patches = nn.Linear(channels * self.patch**2, width)
        self.positions = nn.Parameter(_DEVIATION * torch.randn(self.rows * self.columns, width))
        self.dropout = _dropout(dropout)
        blocks = [Block(width, heads, dropout, causal=False, bias=True) for _ in range(layers)]
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)
        _initialise(self, blocks)

    def forward(self, x: Tensor) -> Tensor:
        if any(self.padding):
            x = F.pad(x, self.padding)
        batch, channels = x.shape[:2]
        grid = x.reshape(batch, channels, self.rows, self.patch, self.columns, self.patch)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(batch, self.rows * self.columns, -1)
        hidden = self.blocks(self.dropout(self.patches(patches) + self.positions))
        return self.head(self.norm(hidden).mean(1))


def vit(
    samples: Samples, layers: int = 6, width: int = 128, heads: int = 4, dropout: float = 0.0
) -> nn.Module:
    make = partial(ViT, layers=layers, width=width, heads=heads, dropout=dropout)
    return on_images(make, samples.shape, samples.outputs)


def _dropout(chance: float) -> nn.Module:
    return nn.Dropout(chance) if chance else nn.Identity()


def _initialise(model: nn.Module, blocks: list[Block]) -> None:
    """GPT-2's start. Layers that add to the residual path begin smaller, so its scale ignores the depth."""
    residual = {layer for block in blocks for layer in (block.attention.out, block.down)}
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            deviation = _DEVIATION / math.sqrt(len(residual)) if layer in residual else _DEVIATION
            nn.init.normal_(layer.weight, std=deviation)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)
