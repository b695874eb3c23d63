"""A model of token ids under one calling convention, and the layers that follow it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitney.errors import Error

if TYPE_CHECKING:
    from tokenizers import Tokenizer

INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")
POOLINGS = ("mean", "cls", "max", "last")

#: Calls a module with ids, a mask and token types, each ``int64[batch, tokens]``.
Call = Callable[[Any, Tensor, Tensor, Tensor], Any]


@dataclass
class Encoder:
    """What a TorchScript file or a Hugging Face folder provides."""

    module: nn.Module
    call: Call
    tokenizer: "Tokenizer"
    max_tokens: int
    pooling: str | None = None
    #: The layers between pooling and normalizing.
    dense: list[nn.Module] = field(default_factory=list)
    normalize: bool = True
    labels: Sequence[str] | None = None
    prompt: str = ""


class TextModule(nn.Module):
    """The module that is traced and saved."""

    def __init__(self, encoder: Encoder, softmax: bool) -> None:
        super().__init__()
        self.model, self.dense = encoder.module, nn.Sequential(*encoder.dense)
        self.call, self.pooling, self.normalize = encoder.call, encoder.pooling, encoder.normalize
        self.softmax = softmax

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Any:
        result = self.call(self.model, input_ids, attention_mask, token_type_ids)
        outputs = tensors_in(result)
        if self.softmax:
            return outputs[0].softmax(-1)
        if self.pooling is None:
            if isinstance(result, Mapping) and len(result) == len(outputs) > 1:
                return dict(zip(result, outputs, strict=True))
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        states = next((x for x in outputs if x.dim() == 3 and x.is_floating_point()), None)
        if states is None:
            raise Error(
                "pooling needs an output of floats shaped [batch, tokens, width], and the model "
                "has none; leave --pooling out"
            )
        pooled = self.dense(_pool(states.float(), attention_mask, self.pooling))
        return F.normalize(pooled) if self.normalize else pooled


def _pool(states: Tensor, mask: Tensor, pooling: str) -> Tensor:
    if pooling == "cls":
        return states[:, 0]
    if pooling == "last":
        last = (mask.sum(1) - 1).view(-1, 1, 1).expand(-1, 1, states.size(2))
        return states.gather(1, last)[:, 0]
    if pooling == "max":
        return states.masked_fill(mask.unsqueeze(2) == 0, -torch.inf).amax(1)
    weights = mask.unsqueeze(2).float()
    return (states * weights).sum(1) / weights.sum(1)


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, Mapping):
        result = list(result.values())
    if not isinstance(result, list | tuple):
        raise Error(f"a model of text must return tensors, and this one returns {type(result)}")
    return [tensor for member in result for tensor in tensors_in(member)]


def sample_tokens(tokenizer: "Tokenizer", *lengths: int) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, mask and types for a padded batch, with a row of each length."""
    words = "A jitney is a small bus that carries its passengers along one route for a low fare. "
    ids = torch.tensor(tokenizer.encode(words).ids or [0])
    width = max(lengths)
    rows = [ids.repeat(width // len(ids) + 2)[row:][:width] for row in range(len(lengths))]
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return torch.stack(rows), mask, torch.zeros_like(mask)
