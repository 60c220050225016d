"""BatchNorm that leaves out the filler in a batch, so that clients with unequal batches can share a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

NARROWEST = 3
"""In a batch of two the filler does count: it is there for a layer that would refuse a lone sample."""


class _Counts(NamedTuple):
    samples: Tensor
    """[client, 1] how many are real. It is 1 for a client with none, which so stays finite."""
    share: Tensor
    """[batch, client, 1] each sample's weight in its client's mean."""
    shrink: Tensor
    """[client, 1] the square root of the real part of the batch."""
    stretch: Tensor
    """[batch, client, 1, 1] `1 / shrink` for a real sample, and 0 for filler."""
    minus_stretch: Tensor


class Filler:
    """One step's [client, batch] mask of real samples, and BatchNorm under it.

    Torch's own kernel does the normalising. It is given the real samples minus their mean, with zeros for
    filler, and stretched so that the whole batch has the variance of the real samples. The layer's weight
    is shrunk by as much. So the real samples come out as from a batch of their own.
    """

    def __init__(self, real: Tensor, dtype: torch.dtype) -> None:
        self._real = real
        self._dtype = dtype

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """`F.batch_norm` on [batch, client * channel, ...]."""
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        clients, width = self._real.shape
        if len(input) != width:
            raise NotImplementedError("BatchNorm on something other than the batch cannot leave out filler")
        counts = self._counts
        values = input.reshape(width, clients, input.shape[1] // clients, -1)
        mean = self.mean(values.detach())
        centred = _Centre.apply(values, mean, self).reshape(input.shape)
        scale = counts.shrink.expand_as(mean) if weight is None else counts.shrink * weight.view_as(mean)
        # At a momentum of 1, these come back as the statistics of this batch.
        unused_mean, variance = mean.new_zeros(2, mean.numel())
        output = F.batch_norm(
            centred, unused_mean, variance, scale.flatten().contiguous(), bias, True, 1.0, eps
        )
        with torch.no_grad():
            if running_mean is not None:
                running_mean.lerp_(mean.flatten(), momentum)
            if running_var is not None:
                unbiased = self._unbiased(variance.view_as(mean), pixels=values.shape[3])
                running_var.lerp_(unbiased.flatten(), momentum)
        return output

    def mean(self, values: Tensor) -> Tensor:
        """[client, channel] means over the real samples of [batch, client, channel, pixel] values."""
        of_each_sample = values.mean(3, dtype=self._dtype)
        return of_each_sample.mul_(self._counts.share).sum(0)

    def centre(self, values: Tensor, mean: Tensor) -> Tensor:
        """`(values - mean) * stretch`, in one pass and in the values' own dtype."""
        stretch = self._counts.stretch
        offset = mean[..., None] * self._counts.minus_stretch
        return torch.addcmul(offset, values, stretch, out=torch.empty_like(values))

    def _unbiased(self, variance: Tensor, pixels: int) -> Tensor:
        """The kernel has corrected the variance for the whole batch's count. Use each client's own."""
        whole = self._real.shape[1] * pixels
        own = self._counts.samples * pixels
        return variance * ((whole - 1) / whole * own / (own - 1).clamp_(min=1))

    @cached_property
    def _counts(self) -> _Counts:
        """Made at the first BatchNorm, so that other models pay nothing."""
        real = self._real.T.to(self._dtype)[..., None]
        samples = real.sum(0).clamp_(min=1)
        shrink = (samples / len(real)).sqrt_()
        stretch = (real / shrink)[..., None]
        return _Counts(samples, real / samples, shrink, stretch, -stretch)


class _Centre(torch.autograd.Function):
    """Centring is a symmetric linear map, so its backward pass centres the gradient, and saves nothing."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, mean: Tensor, filler: Filler) -> Tensor:
        ctx.filler = filler
        return filler.centre(values, mean)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.filler.centre(grad, ctx.filler.mean(grad)), None, None


_CURRENT: ContextVar[Filler | None] = ContextVar("filler", default=None)


def current() -> Filler | None:
    """The filler of the step that is running, or None if all of its samples count."""
    return _CURRENT.get()


@contextmanager
def left_out(real: Tensor | None, dtype: torch.dtype) -> Iterator[None]:
    """In this scope, the tuned engine's BatchNorm sees only the `real` samples."""
    filler = None if real is None or real.shape[1] < NARROWEST else Filler(real, dtype)
    token = _CURRENT.set(filler)
    try:
        yield
    finally:
        _CURRENT.reset(token)
