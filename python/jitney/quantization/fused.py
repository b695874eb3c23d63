"""What torch's fused attention operators compute, in TorchScript with plain linear layers.
The arguments are those of the operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from jitney.quantization.attention import additive, attend


def _padded(x: Tensor) -> tuple[Tensor, Tensor]:
    """A nested tensor as a dense one, and where its padding is."""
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
    # torch takes this route for self-attention only.
    q, k, v = F.linear(query, qkv_weight, qkv_bias).chunk(3, 2)
    if mask is not None:
        # The fused kernel takes any value but zero as "may not attend".
        mask = additive(mask != 0, q)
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
    x = (
        x
        + multi_head_attention(y, y, y, embed_dim, heads, *weights, mask, False, False, mask_type)[
            0
        ]
    )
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
