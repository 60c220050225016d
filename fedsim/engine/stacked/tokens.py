"""Dense layers on many vectors at once: one for each token, or all clients' under a frozen weight."""

from typing import Any

import torch
from torch import Tensor

_ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
"""Torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it."""
_LARGE_PRODUCT = 2**21
"""In multiplications. A smaller one does not repay oneDNN's cost for a call."""


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """[n, rows, in] times [n, in, out], plus an [n, out] bias. It takes no gradient."""
    is_large = left.shape[1:].numel() * right.shape[2] >= _LARGE_PRODUCT
    if not (is_large and left.is_cpu and left.dtype == right.dtype == torch.float32 and _ONEDNN_IS_FASTER):
        output = torch.bmm(left, right)
        return output if bias is None else output.add_(bias.unsqueeze(1))
    outputs = []
    for client, matrix in enumerate(right):
        weight = matrix.T if matrix.is_contiguous() else matrix.T.contiguous()
        offset = None if bias is None else bias[client].contiguous()
        outputs.append(torch.ops.mkldnn._linear_pointwise(left[client], weight, offset, "none", [], ""))
    return outputs[0][None] if len(outputs) == 1 else torch.stack(outputs)


def dense(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[n, ..., in] times the transpose of [n, out, in]."""
    output = _Dense.apply(inputs.reshape(len(inputs), -1, inputs.shape[-1]), weight, bias)
    return output.view(*inputs.shape[:-1], -1)


def shared_dense(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[client, ..., in] times the transpose of one [out, in] weight, as a single product."""
    return dense(inputs[None], weight[None], None if bias is None else bias[None]).squeeze(0)


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Only the weight's gradient needs the inputs, so a frozen layer lets go of them.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return product(inputs, weight.mT, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs = product(grad, weight) if ctx.needs_input_grad[0] else None
        for_bias = grad.sum(1) if ctx.needs_input_grad[2] else None
        if inputs is None:
            return for_inputs, None, for_bias
        # In the weight's own memory order, since a transposing copy is slow.
        for_weight = product(grad.mT, inputs) if weight.stride(2) == 1 else product(inputs.mT, grad).mT
        return for_inputs, for_weight, for_bias
