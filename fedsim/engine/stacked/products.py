"""The rules for dense layers, matrix products and embeddings."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import kernels, low_rank, tokens
from fedsim.engine.stacked.tensor import (
    Operand,
    Stacked,
    aligned,
    product_dtype,
    rows_of,
    rule,
    shared,
    shares_memory,
)


@rule(F.linear)
def _linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Stacked | None:
    if not isinstance(input, Stacked) or weight.ndim != 2:
        return None
    rows = input.rows
    if isinstance(weight, low_rank.Withheld):
        offset = None if bias is None else rows_of(bias, len(rows))
        return Stacked(weight.layer.linear(rows, weight.raw, offset))
    if not isinstance(weight, Stacked) or input.ndim != 2 or shared(weight) is not None:
        return _dense(input, weight, bias)
    matrix = weight.rows
    offset = None if bias is None else rows_of(bias, len(rows))
    # An input that is itself a weight may have taken its step by the time the factors are multiplied.
    factors = None if shares_memory(rows, matrix) else weight.factors
    return Stacked(kernels.dense(rows, matrix, offset, factors))


def _dense(input: Stacked, weight: Operand, bias: Operand | None, transposed: bool = False) -> Stacked:
    """A dense layer on any number of vectors. Its weight is [out, in], or [in, out] if `transposed`.

    It leaves no factors: with a vector for each token, they would be larger than the gradient.
    """
    inputs = input.rows_in(product_dtype(input))
    clients = len(inputs)
    matrix = shared(weight)
    if matrix is None:
        matrices = rows_of(weight, clients).to(product_dtype(weight))
        offsets = None if bias is None else rows_of(bias, clients).to(matrices.dtype)
        return Stacked(tokens.dense(inputs, matrices.mT if transposed else matrices, offsets))
    matrix = matrix.to(product_dtype(matrix))
    offset = None if bias is None else shared(bias)
    offset = None if offset is None else offset.to(matrix.dtype)
    output = tokens.shared_dense(inputs, matrix.T if transposed else matrix, offset)
    if bias is not None and offset is None:
        output = output + aligned(bias, input.ndim).to(output.dtype)
    return Stacked(output)


@rule(torch.addmm)
def _addmm(input: Operand, mat1: Operand, mat2: Operand, **scales: Any) -> Stacked | None:
    """GPT-2's dense layers are written so."""
    if scales or not isinstance(mat1, Stacked) or input.shape != mat2.shape[1:]:
        return None
    return _dense(mat1, mat2, input, transposed=True)


@rule(torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__)
def _matmul(input: Operand, other: Operand, **others: Any) -> Stacked | None:
    if others or min(input.ndim, other.ndim) < 2:
        return None
    if isinstance(input, Stacked) and other.ndim == 2 and (input.ndim > 2 or shared(other) is not None):
        return _dense(input, other, None, transposed=True)
    ndim = max(input.ndim, other.ndim)
    return Stacked(aligned(input, ndim) @ aligned(other, ndim))


@rule(F.embedding)
def _embedding(
    input: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Stacked:
    """`vmap` joins the tables too, but then pads only the first client's and reads past each one's end."""
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("an embedding with max_norm or scale_grad_by_freq")
    table = shared(weight)
    if table is not None and isinstance(input, Stacked):
        return Stacked(F.embedding(input.rows, table, padding_idx))
    assert isinstance(weight, Stacked)
    clients, size = weight.rows.shape[:2]
    ids = rows_of(input, clients)
    starts = size * torch.arange(clients, device=ids.device).view(-1, *[1] * (ids.ndim - 1))
    output = F.embedding((ids + starts).where((ids >= 0) & (ids < size), -1), weight.rows.flatten(0, 1))
    if padding_idx is not None:
        output = output.where((ids != padding_idx % size)[..., None], output.detach())
    return Stacked(output)


@rule(F.embedding_bag)
def _embedding_bag(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("an embedding bag")
