"""The rules for convolution and pooling. The engine, the shapes and the device choose the kernel."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import cpu, patches
from fedsim.engine.stacked.tensor import (
    Operand,
    Pending,
    Rule,
    Stacked,
    grouped,
    is_batch,
    rows_of,
    rule,
    shared,
    ungrouped,
)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (int(value[0]), int(value[-1]))


def crashes_channels_last(kernel: Tensor, stride: Any) -> bool:
    """On a CPU, torch's backward pass of a strided 1 x 1 convolution of few channels overruns its memory."""
    return kernel.is_cpu and kernel.shape[1] < 16 and kernel.shape[2:] == (1, 1) and _pair(stride) != (1, 1)


@rule(F.conv2d)
def _conv2d(
    input: Stacked,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Stacked | None:
    if not is_batch(input, 4):
        return None
    images, clients = input.rows, len(input.rows)
    if clients > 1 and shared(weight) is not None and (bias is None or shared(bias) is not None):
        offset = None if bias is None else shared(bias)
        return _as_one_client(images, shared(weight), offset, stride, padding, dilation, groups)
    kernel, offset = rows_of(weight, clients), None if bias is None else rows_of(bias, clients)
    height, width = kernel.shape[3:]
    if padding == "same" and height % 2 == width % 2 == 1 and _pair(dilation) == (1, 1):
        padding = height // 2, width // 2
    if patches.serves(kernel) and groups == 1 and not isinstance(padding, str):
        return Stacked(patches.conv2d(images, kernel, offset, _pair(stride), _pair(padding), _pair(dilation)))
    stock = partial(grouped_conv2d, kernel, offset, (stride, padding, dilation), groups)
    simple = _pair(stride) == _pair(dilation) == (1, 1) and groups == 1 and not isinstance(padding, str)
    if not simple or not cpu.serves(kernel):
        return Stacked(stock(images))
    exact = not torch.is_autocast_enabled("cpu")
    return Stacked(
        Pending(*cpu.conv2d(images, kernel, offset, _pair(padding), partial(stock, images), exact))
    )


def _as_one_client(images: Tensor, *others: Any) -> Stacked:
    """Under a kernel that they share, all clients' images are one batch."""
    batch = images.permute(0, 1, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)
    output = _conv2d(Stacked(batch[None]), *others)

    def apart(rows: Tensor) -> Tensor:
        return rows.squeeze(0).unflatten(0, images.shape[:2])

    pending = output.pending
    if pending is None:
        return Stacked(apart(output.rows))
    return Stacked(Pending(lambda: apart(pending.alone()), lambda _: apart(pending.pooled())))


def grouped_conv2d(kernel: Tensor, bias: Tensor | None, steps: Any, groups: int, images: Tensor) -> Tensor:
    joined = kernel.permute(0, 1, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)
    stride, padding, dilation = steps
    bias = None if bias is None else bias.flatten().contiguous()
    batch = grouped(images)
    if crashes_channels_last(joined, stride):
        batch, joined = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (batch, joined))
    output = F.conv2d(batch, joined, bias, stride, padding, dilation, groups * len(images))
    return ungrouped(output, len(images))


@rule(F.max_pool2d)
def _max_pool2d(
    input: Stacked,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Stacked | None:
    window = tuple(map(_pair, (kernel_size, stride or kernel_size, padding, dilation)))
    if input.pending and window == ((2, 2), (2, 2), (0, 0), (1, 1)) and not ceil_mode:
        return Stacked(input.pending.pooled(), input.owes_relu)
    if input.ndim != 4:
        return None
    output = F.max_pool2d(grouped(input.raw), kernel_size, stride, padding, dilation, ceil_mode)
    return Stacked(ungrouped(output, len(input.raw)), input.owes_relu)


def _by_channel(function: Rule, input: Stacked, *args: Any, **kwargs: Any) -> Stacked | None:
    if input.ndim != 4:
        return None
    return Stacked(ungrouped(function(grouped(input.rows), *args, **kwargs), len(input.raw)))


for _function in (F.avg_pool2d, F.adaptive_avg_pool2d):
    rule(_function)(partial(_by_channel, _function))
