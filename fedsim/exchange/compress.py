"""Compressors. Each returns what the server would decode, and knows the size of what would be sent."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.settings.stages import parse
from fedsim.state.layout import Slot

BUCKET = 512
"""Values that share one scale under quantisation."""
_STRIDE = 61
"""Top-k samples one value in so many. A prime does not fall into step with a layer's rows."""


@dataclass(frozen=True)
class Compressor(ABC):
    """The encoding of one entry of a message. It has no state: each client carries its own `memory`."""

    length: int
    """Values in one client's message."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The encoded size of one client's message."""

    @abstractmethod
    def apply(self, rows: Tensor, memory: Tensor | None, seeds: Iterator[int]) -> Tensor:
        """Encode and decode [n, length] rows, leaving them as they are. `seeds` has one for each row."""

    def memory(self) -> Tensor | None:
        """One row that each client carries from one message to the next."""
        return None


@dataclass(frozen=True)
class Bfloat16(Compressor):
    """Round to the nearest bfloat16."""

    @property
    def nbytes(self) -> int:
        return 2 * self.length

    def apply(self, rows: Tensor, memory: Tensor | None, seeds: Iterator[int]) -> Tensor:
        return rows.bfloat16().to(rows.dtype)


@dataclass(frozen=True)
class Quantize(Compressor):
    """Round at random, without bias, to 2^bits even levels that span each bucket's largest magnitude."""

    bits: int
    shrink: bool
    """Rescale each bucket to the least error. Error feedback diverges unless the error is below the input."""

    @property
    def nbytes(self) -> int:
        return math.ceil(self.length * self.bits / 8) + 4 * math.ceil(self.length / BUCKET)

    def apply(self, rows: Tensor, memory: Tensor | None, seeds: Iterator[int]) -> Tensor:
        buckets = F.pad(rows, (0, -self.length % BUCKET)).view(len(rows), -1, BUCKET)
        middle = (2**self.bits - 1) / 2
        largest = torch.maximum(buckets.amax(2, keepdim=True), -buckets.amin(2, keepdim=True))
        spacing = largest / middle
        levels = torch.empty_like(buckets)
        for row, seed in zip(levels, seeds, strict=True):
            _fill_uniformly(row, middle, seed)
        levels.addcdiv_(buckets, spacing.clamp(min=torch.finfo(rows.dtype).tiny))
        levels.floor_().clamp_(0, 2 * middle).sub_(middle)
        if self.shrink:
            levels.view(len(rows), -1)[:, self.length :] = 0
            spacing = (torch.linalg.vecdot(levels, buckets) / levels.norm(dim=2).square())[..., None]
        return levels.mul_(spacing).flatten(1)[:, : self.length]


@dataclass(frozen=True)
class TopK(Compressor):
    """Keep the `count` values of largest magnitude."""

    count: int

    @property
    def nbytes(self) -> int:
        """A float and a packed index for each value; or a bit mask for the places, if that is smaller."""
        places = min(self.count * (self.length - 1).bit_length(), self.length)
        return 4 * self.count + (math.ceil(places / 8) if self.count < self.length else 0)

    def apply(self, rows: Tensor, memory: Tensor | None, seeds: Iterator[int]) -> Tensor:
        sizes = rows.abs()
        if rows.is_cpu:
            places = torch.from_numpy(np.stack([_largest(row, self.count) for row in sizes.numpy()]))
        else:
            places = sizes.topk(self.count, sorted=False).indices
        return sizes.zero_().scatter_(1, places, rows.gather(1, places))


@dataclass(frozen=True)
class LowRank(Compressor):
    """PowerSGD (Vogels et al., 2019): a power iteration on each weight matrix, started from the last one."""

    rank: int
    matrices: list[tuple[slice, int, int]]
    """The span, height and width of those that the factors are smaller than. The rest is sent whole."""

    @property
    def nbytes(self) -> int:
        saved = sum(height * width - self.rank * (height + width) for _, height, width in self.matrices)
        return 4 * (self.length - saved)

    def memory(self) -> Tensor:
        size = sum(self.rank * width for _, _, width in self.matrices)
        return torch.randn(1, size, generator=torch.Generator().manual_seed(0))

    def apply(self, rows: Tensor, memory: Tensor | None, seeds: Iterator[int]) -> Tensor:
        assert memory is not None
        decoded = rows.clone()
        rights = memory.split([self.rank * width for _, _, width in self.matrices], 1)
        for (span, height, width), flat in zip(self.matrices, rights, strict=True):
            matrix = rows[:, span].unflatten(1, (height, width))
            right = flat.unflatten(1, (self.rank, width))
            left = torch.linalg.qr(matrix @ right.mT).Q
            right.copy_(left.mT @ matrix)
            decoded[:, span].unflatten(1, (height, width)).baddbmm_(left, right, beta=0)
        return decoded


def choose(method: str, shape: torch.Size, slots: list[Slot], error_feedback: bool) -> Compressor:
    """The compressor for one message. `slots` are the weights that a message as long as `x` stands for."""
    kind, number = parse(method)
    length = shape.numel()
    if kind == "bf16":
        return Bfloat16(length)
    if kind == "quantize":
        return Quantize(length, int(number), error_feedback)
    if kind == "topk":
        return TopK(length, max(1, round(number * length)))
    like_weights = bool(slots) and length == slots[-1].span.stop
    tensors = [(slot.span, slot.shape) for slot in slots] if like_weights else [(slice(0, length), shape)]
    rank = int(number)
    matrices = []
    for span, size in tensors:
        if len(size) > 1:
            height = size[0]
            width = size[1:].numel()
            if rank * (height + width) < height * width:
                matrices.append((span, height, width))
    return LowRank(length, rank, matrices)


def _fill_uniformly(values: Tensor, low: float, seed: int) -> None:
    """Between `low` and `low + 1`."""
    if values.is_cpu:
        # Stored runs resume to the same result only with these very draws, of 16 bits each. `uniform_` would
        # also add 9% to a round of the device workload. A bucket takes a whole number of 64-bit words.
        bits = np.random.SFC64(seed).random_raw(values.numel() // 4).view(np.int16)
        values.copy_(torch.from_numpy(bits).view(values.shape))
        torch.add(values.new_tensor(low + 0.5 + 2**-17), values, alpha=2**-16, out=values)
    else:
        values.uniform_(low, low + 1, generator=torch.Generator(values.device).manual_seed(seed))


def _largest(sizes: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest, NaN first.

    On a CPU, `topk` would add 40% to a round of the device workload. NumPy's `partition` of a whole row
    would more than double the round when most values are 0.
    """
    sample = sizes[::_STRIDE]
    # A sample gives a cut that is nearly always a little low, which leaves few values to partition.
    rank = min(2 * count // _STRIDE + 16, len(sample))
    places = _not_below(sizes, np.partition(sample, -rank)[-rank])
    if len(places) < count:
        places = np.arange(len(sizes))
    candidates = sizes[places]
    cut = np.partition(candidates, -count)[-count]
    kept = _not_below(candidates, cut)
    ties = np.flatnonzero(candidates[kept] == cut)
    kept = np.delete(kept, ties[: len(kept) - count])
    # Several NaNs are no ties, so there may still be too many.
    return places[kept[:count]]


def _not_below(sizes: np.ndarray, cut: np.floating) -> np.ndarray:
    return np.flatnonzero(np.isnan(sizes) if np.isnan(cut) else ~(sizes < cut))
