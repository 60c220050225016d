"""Skipping the padding in a batch of texts, for a model that is seen not to depend on it.

The batch is cut to its longest text. From the embedding on, each client's real tokens then lie packed in one
row, for as long as the model's calls treat each token alone. Any other call, such as attention, gets the
usual shape back, with zeros for the padding. Shapes so change from step to step, which suits only a CPU.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import pointwise, rules  # noqa: F401  (it registers the rules that are wrapped here)
from fedsim.engine.stacked.tensor import RULES, Operand, Rule, Stacked, aligned, call

MASK = "attention_mask"
_GRAIN = 16
"""Packed rows grow by so many tokens at a time, because each new shape has its kernels compiled."""


def stacked_without_padding(fields: dict[str, Tensor]) -> dict[str, Stacked]:
    """A batch's [client, sample, ...] fields, as the model gets them."""
    real = fields[MASK] != 0
    longest = int((real * torch.arange(1, real.shape[2] + 1)).max().clamp(min=1))
    stacked = {
        name: Stacked(rows[..., :longest] if rows.shape == real.shape and name != "y" else rows)
        for name, rows in fields.items()
    }
    places = _Places(real[..., :longest])
    return stacked | {"x": _Ids(stacked["x"].rows, places)}


class _Places:
    """Where each real token lies in [client, sample, token] rows, and in [client, 1, packed] ones."""

    def __init__(self, real: Tensor) -> None:
        self.shape = real.shape
        real = real.flatten(1)
        clients, tokens = real.shape
        counts = real.sum(1, keepdim=True)
        self.length = min(tokens, max(1, -(-int(counts.max()) // _GRAIN)) * _GRAIN)
        client = torch.arange(clients)[:, None]
        # A client with fewer tokens than the row holds fills it up with some of its padding.
        real_first = real.logical_not().argsort(dim=1, stable=True)[:, : self.length]
        self._sources = (real_first + client * tokens).flatten()
        self._spare = (torch.arange(self.length) >= counts).flatten().nonzero().flatten()
        self._targets = ((real.cumsum(1) - 1).clamp_(min=0) + client * self.length).flatten()
        self._padding = real.logical_not().flatten().nonzero().flatten()

    def pack(self, rows: Tensor) -> Tensor:
        """From [client, sample, token, feature]."""
        packed = _Gather.apply(rows.flatten(0, 2), (self._sources, None), (self._targets, self._padding))
        return packed.view(self.shape[0], 1, self.length, -1)

    def unpack(self, packed: Tensor) -> Tensor:
        rows = _Gather.apply(
            packed.flatten(0, 2), (self._targets, self._padding), (self._sources, self._spare)
        )
        return rows.view(*self.shape, -1)


Picks = tuple[Tensor, Tensor | None]
"""Which vector goes to each place, and the places that get zeros instead."""


class _Gather(torch.autograd.Function):
    """Each real token goes to just one place, so the backward pass is a gather too, and adds nothing up."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, there: Picks, back: Picks) -> Tensor:
        ctx.back = back
        return _picked(vectors, *there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _picked(grad, *ctx.back), None, None


def _picked(vectors: Tensor, picks: Tensor, zeros: Tensor | None) -> Tensor:
    picked = vectors.contiguous().index_select(0, picks)
    if zeros is not None:
        picked[zeros] = 0
    return picked


class _Ids(Stacked):
    """The batch's token ids. Packing starts only from these, since a shape alone could mean anything."""

    __slots__ = ("places",)

    def __init__(self, rows: Tensor, places: _Places) -> None:
        super().__init__(rows)
        self.places = places


class _Packed(Stacked):
    """A [sample, token, feature] tensor that is held as its real tokens until its rows are read."""

    __slots__ = ("_is_unpacked", "places", "tokens")

    def __init__(self, tokens: Stacked, places: _Places) -> None:
        super().__init__(tokens.raw)
        self.tokens = tokens
        self.places = places
        self._is_unpacked = False

    def current(self) -> Stacked:
        if not self._is_unpacked:
            self._is_unpacked = True
            with torch.enable_grad():
                self._value = self.places.unpack(self.tokens.rows)
        return super().current()

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.places.shape[1:], self.tokens.shape[-1]])

    @property
    def ndim(self) -> int:
        return 3

    @property
    def dtype(self) -> torch.dtype:
        return self.tokens.dtype

    @property
    def device(self) -> torch.device:
        return self.tokens.device


def _is_packed(value: Any) -> bool:
    """A change in place reaches only the rows."""
    return type(value) is _Packed and not value.was_written


def _embedding(usual: Rule, input: Operand, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, _Ids):
        return usual(input, *args, **kwargs)
    ids = input.places.pack(input.rows[..., None]).squeeze(3)
    return _Packed(usual(Stacked(ids), *args, **kwargs), input.places)


def _layer(function: Rule, usual: Rule, input: Any, *args: Any, **kwargs: Any) -> Any:
    """For a call whose other arguments are the same for every token."""
    over_tokens = function in (F.layer_norm, F.rms_norm) and len(args[0]) > 1
    on_a_vector = function is F.linear and args and args[0].ndim != 2
    if not _is_packed(input) or over_tokens or on_a_vector or kwargs.get("inplace"):
        return usual(input, *args, **kwargs)
    tokens = call(function, input.tokens, *args, **kwargs)
    return input if tokens is input.tokens else _Packed(tokens, input.places)


def _pointwise(function: Rule, usual: Rule, *args: Any, **kwargs: Any) -> Any:
    packed = next(filter(_is_packed, args), None)
    if (
        packed is None
        or kwargs.get("inplace")
        or any(isinstance(value, Operand) for value in kwargs.values())
    ):
        return usual(*args, **kwargs)
    places = packed.places
    shapes = [value.shape for value in args if isinstance(value, Operand)]
    if any(len(shape) > 3 or not _fits(shape[:-1], places.shape[1:]) for shape in shapes):
        return usual(*args, **kwargs)

    def tokens_of(value: Any) -> Any:
        if _is_packed(value) and value.places is places:
            return value.tokens
        if not isinstance(value, Operand) or value.ndim < 2:
            return value
        return Stacked(places.pack(aligned(value, 3).expand(*places.shape, -1)))

    return _Packed(call(function, *map(tokens_of, args), **kwargs), places)


def _fits(shape: torch.Size, target: torch.Size) -> bool:
    """Whether it broadcasts to the target, and no further."""
    return all(size in (1, wanted) for size, wanted in zip(shape[::-1], target[::-1], strict=False))


_function: Rule
RULES[F.embedding] = partial(_embedding, RULES[F.embedding])
for _function in (F.linear, F.layer_norm, F.rms_norm, F.dropout, F.relu, *pointwise.CASTS):
    RULES[_function] = partial(_layer, _function, RULES[_function])
for _function in (*pointwise.FUNCTIONS, *pointwise.SUMS):
    RULES[_function] = partial(_pointwise, _function, RULES[_function])
