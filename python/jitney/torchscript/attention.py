"""torch's fused attention operators, written in TorchScript with plain linear layers. Each function
in ``DECOMPOSITIONS`` takes its operator's arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """Multi-head attention on projected ``[batch, length, features]``. ``mask`` is added to the
    scores."""
    q = q.unflatten(2, (heads, -1)).transpose(1, 2)
    k = k.unflatten(2, (heads, -1)).transpose(1, 2)
    v = v.unflatten(2, (heads, -1)).transpose(1, 2)
    if not need_weights:
        attended = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        return attended.transpose(1, 2).flatten(2), None
    scores = q @ k.transpose(2, 3) / math.sqrt(q.size(3))
    weights = F.dropout(
        (scores if mask is None else scores + mask).softmax(3), dropout, dropout > 0
    )
    return (weights @ v).transpose(1, 2).flatten(2), weights.mean(1) if average_weights else weights


def additive_mask(mask: Tensor, like: Tensor) -> Tensor:
    """Converts a mask to floats that are added to the scores. True in a boolean mask means
    "masked"."""
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


def _padded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a nested tensor as a padded one, and the mask of the padding."""
    lengths = x._nested_tensor_size()[:, :1]
    dense = torch.ops.aten.to_padded_tensor(x, 0.0)
    return dense, torch.arange(dense.size(1)) >= lengths


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    # torch uses this operator only for self-attention.
    q, k, v = F.linear(query, qkv_weight, qkv_bias).chunk(3, 2)
    if mask is not None:
        # The fused kernel treats every nonzero value as masked.
        mask = additive_mask(mask != 0, q)
        if mask_type is not None and mask_type == 1:
            mask = mask[:, None, None, :]
    mixed, weights = attend(q, k, v, heads, mask, need_weights, average_weights)
    return F.linear(mixed, proj_weight, proj_bias), weights


def encoder_layer(
    src: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    x = src
    if src.is_nested:
        x, mask = _padded(src)
        mask_type = 1
    y = F.layer_norm(x, [embed_dim], norm_weight_1, norm_bias_1, eps) if norm_first else x
    weights = qkv_weight, qkv_bias, proj_weight, proj_bias
    attended, _ = multi_head_attention(
        y, y, y, embed_dim, heads, *weights, mask, False, False, mask_type
    )
    x = x + attended
    if norm_first:
        y = F.layer_norm(x, [embed_dim], norm_weight_2, norm_bias_2, eps)
    else:
        x = y = F.layer_norm(x, [embed_dim], norm_weight_1, norm_bias_1, eps)
    y = F.linear(y, ffn_weight_1, ffn_bias_1)
    x = x + F.linear(F.gelu(y) if use_gelu else F.relu(y), ffn_weight_2, ffn_bias_2)
    if not norm_first:
        x = F.layer_norm(x, [embed_dim], norm_weight_2, norm_bias_2, eps)
    if src.is_nested and mask is not None:
        return torch._nested_tensor_from_mask(x, mask.logical_not(), False)
    return x


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten::_native_multi_head_attention": multi_head_attention,
    "aten::_transformer_encoder_layer_fwd": encoder_layer,
}
