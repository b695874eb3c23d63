"""Finds out how to call a TorchScript model of token ids."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from jitney.common.files import StrPath
from jitney.errors import Error
from jitney.model.model import Model
from jitney.model.signature import ValueSpec
from jitney.model.text.encoder import Call, Encoder, sample_tokens, tensors_in

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_IDS, _MASK, _TYPES = range(3)
# That of BERT and most of its relatives. A trace does not say what it was trained on.
_USUAL_MAX_TOKENS = 512


def encoder_of_trace(model: Model, source: StrPath, tokenizer: "Tokenizer") -> Encoder:
    """``model`` is ``source`` as jitney has loaded it."""
    specs = [s for s in model.signature.inputs if not s.optional or _role_of(s.name) is not None]
    are_plain = all(spec.type == "Tensor" and "." not in spec.name for spec in specs)
    if model.method_name != "forward" or model.stateful or not are_plain or len(specs) > 3:
        raise Error(
            "a tokenizer needs a forward() without state that takes token ids, and perhaps a mask "
            f"and token types, not {model.signature}; wrap the model, and trace it again"
        )
    module = torch.jit.load(str(source), map_location="cpu").eval()
    problem = "their names do not tell which is which"
    for roles in _possible_roles(specs):
        call = _caller(specs, roles)
        is_named = all(
            _role_of(s.name) == _MASK for s, role in zip(specs, roles, strict=True) if role == _MASK
        )
        try:
            if _MASK not in roles or _takes_mask(module, call, tokenizer, is_named):
                return Encoder(module, call, tokenizer, _USUAL_MAX_TOKENS)
            problem = "none of them is a mask in which 1 keeps a token and 0 hides it"
        except (RuntimeError, torch.jit.Error) as error:
            problem = f"it fails on a text of 8 tokens: {str(error).strip().splitlines()[-1]}"
    raise Error(
        f"cannot give tokens to the inputs {', '.join(spec.name for spec in specs)}, since "
        f"{problem}; trace a forward(input_ids, attention_mask) that takes any length"
    )


def _role_of(name: str) -> int | None:
    if "mask" in name:
        return _MASK
    if "type" in name or "segment" in name:
        return _TYPES
    return _IDS if name in ("input_ids", "ids", "tokens") else None


def _possible_roles(specs: list[ValueSpec]) -> Iterator[tuple[int, ...]]:
    """The role of each input. Tracing often loses names, and the usual order then comes first."""
    for roles in itertools.permutations(range(3), len(specs)):
        fits = all(
            _role_of(spec.name) == role
            or (
                _role_of(spec.name) is None
                and "position" not in spec.name
                and (role != _TYPES or len(specs) == 3)
            )
            for spec, role in zip(specs, roles, strict=True)
        )
        if fits and _IDS in roles:
            yield roles


def _caller(specs: list[ValueSpec], roles: tuple[int, ...]) -> Call:
    def call(module: Any, *tensors: Tensor) -> Any:
        return module(
            **{
                spec.name: tensors[role].to(getattr(torch, spec.dtype or "int64"))
                for spec, role in zip(specs, roles, strict=True)
            }
        )

    return call


def _takes_mask(module: Any, call: Call, tokenizer: "Tokenizer", may_ignore: bool) -> bool:
    """Whether hidden tokens have no effect on the others. A trace of unpadded text may have lost
    its mask altogether, which does no harm, as the runtime then never pads."""
    ids, everything, types = sample_tokens(tokenizer, 8)
    half = everything * (torch.arange(8) < 4)

    def answer(ids: Tensor, mask: Tensor) -> Tensor:
        first = tensors_in(call(module, ids, mask, types))[0]
        return first[:, :4] if first.dim() == 3 else first

    def is_same(a: Tensor, b: Tensor) -> bool:
        return torch.allclose(a, b, rtol=1e-4, atol=1e-5)

    masked = answer(ids, half)
    if is_same(masked, answer(ids, everything)):
        return may_ignore and bool(masked.isfinite().all())
    others = ids.flip(1)
    is_hidden = is_same(masked, answer(ids.where(half == 1, others), half))
    return is_hidden and not is_same(masked, answer(ids.where(half == 0, others), half))
