"""torch's attention layers, rewritten so that every projection is an ordinary linear layer.

The originals hand their weights to fused kernels, which would bypass a packed layer.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitney.torchscript.attention import additive_mask, attend


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.size(1), weight.size(0), bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
    return layer


class Attention(nn.Module):
    """Replaces ``nn.MultiheadAttention``."""

    def __init__(self, original: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = original.embed_dim, original.num_heads
        self.batch_first, self.dropout = original.batch_first, float(original.dropout)
        self.add_zero_attn = original.add_zero_attn
        self.bias_k, self.bias_v = original.bias_k, original.bias_v
        separate = original.q_proj_weight, original.k_proj_weight, original.v_proj_weight
        weights = separate if original.in_proj_weight is None else original.in_proj_weight.chunk(3)
        biases = [None] * 3 if original.in_proj_bias is None else original.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(_linear, weights, biases)
        self.out_proj = _linear(original.out_proj.weight, original.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        q = self.q_proj(self._batch_first(query))
        k = self.k_proj(self._batch_first(key))
        v = self.v_proj(self._batch_first(value))
        mask: Tensor | None = None
        if attn_mask is not None:
            mask = additive_mask(attn_mask, q)
            mask = mask.unflatten(0, (-1, self.num_heads)) if mask.dim() == 3 else mask
        elif is_causal:
            raise RuntimeError("is_causal is only a hint; pass the causal mask as attn_mask too")
        if key_padding_mask is not None:
            padding = additive_mask(key_padding_mask, q).reshape(k.size(0), 1, 1, k.size(1))
            mask = padding if mask is None else mask + padding

        given = k.size(1)
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat([k, self.bias_k.expand(k.size(0), 1, -1)], 1)
            v = torch.cat([v, self.bias_v.expand(v.size(0), 1, -1)], 1)
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        if mask is not None and (self.bias_k is not None or self.add_zero_attn):
            mask = F.pad(mask, (0, k.size(1) - given))

        dropout = self.dropout if self.training else 0.0
        mixed, weights = attend(
            q, k, v, self.num_heads, mask, need_weights, average_attn_weights, dropout
        )
        if query.dim() == 2:
            return self.out_proj(mixed[0]), None if weights is None else weights[0]
        return self.out_proj(self._batch_first(mixed)), weights

    def _batch_first(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0) if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)


class EncoderLayer(nn.Module):
    """Replaces ``nn.TransformerEncoderLayer``."""

    def __init__(self, original: nn.TransformerEncoderLayer) -> None:
        super().__init__()
        self.self_attn, self.norm_first = original.self_attn, original.norm_first
        self.linear1, self.linear2 = original.linear1, original.linear2
        self.norm1, self.norm2 = original.norm1, original.norm2
        self.dropout, self.activation = original.dropout, original.activation
        self.dropout1, self.dropout2 = original.dropout1, original.dropout2

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        x = self.norm1(src) if self.norm_first else src
        attended, _ = self.self_attn(
            x, x, x, src_key_padding_mask, False, src_mask, True, is_causal
        )
        x = src + self.dropout1(attended)
        y = self.norm2(x) if self.norm_first else self.norm1(x)
        fed = self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(y)))))
        output: Tensor = x + fed if self.norm_first else self.norm2(y + fed)
        return output


class Encoder(nn.Module):
    """Replaces ``nn.TransformerEncoder``."""

    def __init__(self, original: nn.TransformerEncoder) -> None:
        super().__init__()
        self.layers, self.num_layers, self.norm = (
            original.layers,
            original.num_layers,
            original.norm,
        )
        self.drops_padding = bool(original.use_nested_tensor)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask)
        # In inference, torch skips trailing padding and returns zeros there.
        skips = self.drops_padding and not self.training and src.dim() == 3
        if skips and mask is None and src_key_padding_mask is not None:
            padding = src_key_padding_mask != 0
            trails = (padding[:, 1:] >= padding[:, :-1]).all()
            src = src.masked_fill((padding & trails).unsqueeze(2), 0.0)
        return src if self.norm is None else self.norm(src)
