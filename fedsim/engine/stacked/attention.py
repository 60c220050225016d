"""The rules for attention, in which clients are simply more samples."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import kernels, tokens
from fedsim.engine.stacked.tensor import Operand, Stacked, aligned, clients_of, product_dtype, rows_of, rule

_MOST_KEYS = 512
"""With more, the scores take too much memory, and torch's fused kernel is used, which never stores them."""
_BF16_VECTOR = 32


@rule(F.scaled_dot_product_attention)
def _scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Stacked:
    clients = clients_of(query, key, value, attn_mask)
    ndim = max(query.ndim, key.ndim, value.ndim)
    dtype = product_dtype(query)
    parts = [aligned(Stacked(rows_of(part, clients)), ndim).to(dtype) for part in (query, key, value)]
    if enable_gqa:
        heads = query.shape[-3]
        parts[1:] = [part.repeat_interleave(heads // part.shape[-3], -3) for part in parts[1:]]
    leading = [max(sizes) for sizes in zip(*(part.shape[:-2] for part in parts), strict=True)]
    queries, keys, values = (part.expand(*leading, -1, -1) for part in parts)
    mask = None if attn_mask is None else aligned(attn_mask, ndim)
    if keys.shape[-2] > _MOST_KEYS and ndim > 2:
        return Stacked(_fused(queries, keys, values, mask, dropout_p, is_causal, scale))
    scores = tokens.dense(queries.flatten(0, -3), keys.flatten(0, -3), None).unflatten(0, leading)
    # A CPU's dropout is slow in bf16, and so is its softmax unless the keys fill whole vectors.
    if scores.is_cpu and dtype == torch.bfloat16 and (dropout_p or keys.shape[-2] % _BF16_VECTOR):
        scores = scores.float()
    weights = _weights(scores, mask, is_causal, queries.shape[-1] ** -0.5 if scale is None else scale)
    if dropout_p:
        weights = kernels.dropout(weights, dropout_p)
    return Stacked(weights.to(dtype) @ values)


def _weights(scores: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    """[..., query, key] how much each query attends to each key."""
    bias = None if mask is None else _additive(mask, scores)
    if is_causal:
        future = scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
        bias = future if bias is None else bias + future
    if bias is None:
        return _softmax(scores * scale)
    # A query that may see no key gets zeros, as in torch, where the softmax would give NaN.
    blind = None if mask is None else bias.detach().amax(-1, keepdim=True).isneginf()
    if blind is None or (blind.is_cpu and not blind.any()):
        return _softmax(torch.add(bias, scores, alpha=scale))
    return _softmax(torch.add(bias.masked_fill(blind, 0), scores, alpha=scale)).masked_fill(blind, 0)


def _softmax(scores: Tensor) -> Tensor:
    """It sums in fp32 in any case. Without the dtype, a GPU's autocast would also store it so."""
    return scores.softmax(-1, dtype=scores.dtype)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """A mask to add to the scores, from one that may instead say which of them count."""
    # A mask of padding is often one row, expanded over the queries.
    if mask.ndim > 1 and mask.stride(-2) == 0 and not mask.requires_grad:
        mask = mask[..., :1, :]
    if mask.dtype != torch.bool:
        return mask.to(like.dtype)
    return like.new_full(mask.shape, -math.inf).masked_fill_(mask, 0)


def _fused(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """The fused kernels want [batch, head, token, feature], so clients join the batch."""
    if mask is not None and mask.ndim >= queries.ndim - 1:
        mask = mask.expand(*queries.shape[:2], *mask.shape[2 - queries.ndim :]).flatten(0, 1)
    query, key, value = (part.flatten(0, 1) for part in (queries, keys, values))
    output = F.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, scale=scale)
    return output.unflatten(0, queries.shape[:2])


@rule(F.multi_head_attention_forward)
def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Any,
    out_proj_bias: Any,
    training: bool = True,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Any = None,
    static_v: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Any, Any]:
    """`nn.MultiheadAttention` on [token, batch, feature], written for one client in calls that have rules."""
    if (
        add_zero_attn
        or query.ndim != 3
        or any(extra is not None for extra in (bias_k, bias_v, static_k, static_v))
    ):
        raise NotImplementedError("attention with extra keys, or without a batch")
    if query is key is value and not use_separate_proj_weight:
        projected = F.linear(query.transpose(0, 1), in_proj_weight, in_proj_bias).chunk(3, -1)
    else:
        separate = q_proj_weight, k_proj_weight, v_proj_weight
        matrices = separate if use_separate_proj_weight else in_proj_weight.chunk(3, 0)
        biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3, 0)
        layers = zip((query, key, value), matrices, biases, strict=True)
        projected = tuple(F.linear(part.transpose(0, 1), matrix, bias) for part, matrix, bias in layers)
    queries, keys, values = (part.unflatten(-1, (num_heads, -1)).transpose(1, 2) for part in projected)
    # The hint that the mask is causal is taken just where torch takes it.
    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if is_causal else _merged(attn_mask, key_padding_mask, num_heads, queries.dtype)
    p = dropout_p if training else 0.0
    weights = None
    if need_weights:
        scores = queries @ keys.transpose(-2, -1) * queries.shape[-1] ** -0.5
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), p)
        attended = weights @ values
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        attended = F.scaled_dot_product_attention(queries, keys, values, mask, p, is_causal)
    output = F.linear(attended.transpose(1, 2).flatten(2), out_proj_weight, out_proj_bias)
    return output.transpose(0, 1), weights


def _merged(attn_mask: Any, key_padding_mask: Any, heads: int, dtype: torch.dtype) -> Any:
    """Both masks as one, to add to [batch, head, query, key] scores. In these, True hides a key."""
    masks = []
    if attn_mask is not None:
        masks.append(attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (-1, heads)))
    if key_padding_mask is not None:
        masks.append(key_padding_mask[:, None, None])
    masks = [
        torch.where(mask, -math.inf, 0.0).to(dtype) if mask.dtype == torch.bool else mask for mask in masks
    ]
    return sum(masks[1:], masks[0]) if masks else None


@rule(torch._nested_tensor_from_mask_left_aligned)
def _may_nest(*args: Any) -> bool:
    """`nn.TransformerEncoder` asks this in evaluation, and on a no takes its ordinary path."""
    return False
