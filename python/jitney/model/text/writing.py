"""Traces an encoder with its pooling, checks the trace, and saves it with its tokenizer."""

import bisect
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jitney._native import native
from jitney.common.files import StrPath
from jitney.errors import Error, InputError
from jitney.model.formats.archives import save_module
from jitney.model.formats.tokenizer import TextSettings, text_files
from jitney.model.loading import load
from jitney.model.signature import Signature, ValueSpec, with_labels
from jitney.model.text.encoder import INPUT_NAMES, Encoder, TextModule, sample_tokens, tensors_in
from jitney.verify.comparison import difference

# A longer text takes too long to try, and the model's own limit is trusted.
_LONGEST_TRIED = 1024
_ROWS, _LENGTH = "batch", "tokens"


def write_text_model(
    encoder: Encoder,
    target: Path,
    *,
    max_tokens: int | None,
    truncate: bool,
    softmax: bool,
    op_libraries: Sequence[StrPath],
) -> Signature:
    """Returns the signature of the written model, which takes text."""
    module, tokenizer = TextModule(encoder, softmax).eval(), encoder.tokenizer
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer's doubts are settled by the check below.
        limit = _checked_limit(module, encoder, max_tokens)
        # A model may skip a mask that hides nothing, so the trace is made with padding.
        batch = sample_tokens(tokenizer, min(11, limit), 3)
        if not _takes(module, batch):
            batch = sample_tokens(tokenizer, min(11, limit))
        try:
            traced = torch.jit.trace(module, batch, strict=False, check_trace=False)
        except Exception as error:
            raise Error(f"cannot trace the model: {_last_line(error)}") from error
        lengths = min(13, limit - 1), min(limit, 200)
        singles = [sample_tokens(tokenizer, length) for length in (*lengths, 3)]
        if not all(_takes(module, inputs) for inputs in singles):
            raise Error("the model takes only some lengths; trace it so that it takes any")
        answers = [_flat(module(*inputs)) for inputs in singles]
    signature = Signature(
        tuple(ValueSpec(name, dtype="int64", shape=(_ROWS, _LENGTH)) for name in INPUT_NAMES),
        tuple(_output_spec(name, answers[:2], lengths) for name in answers[0]),
    )
    if softmax and (signature.outputs[0].shape or ())[-1:] in ((1,), (_ROWS,)):
        raise Error("a softmax needs two classes or more; leave it out")
    if encoder.labels is not None:
        signature = with_labels(signature, encoder.labels)
    example = dict(zip(INPUT_NAMES, singles[0], strict=True))
    files = native.extra_files("forward", signature, example)
    files |= text_files(tokenizer, TextSettings(limit, truncate, encoder.prompt))
    save_module(traced, target, files)

    written = load(target, op_libraries=op_libraries, optimize=False)
    for inputs, expected in zip(singles, answers, strict=True):
        try:
            actual = written.without_tokenizer().infer(dict(zip(INPUT_NAMES, inputs, strict=True)))
            problem = difference(actual, expected)
        except InputError as error:
            problem = str(error)
        if problem:
            raise Error(
                f"the model's trace is wrong on a text of {inputs[0].size(1)} tokens: {problem}"
            )
    return written.signature


def _flat(result: Any) -> dict[str, Tensor]:
    """Under the names that the runtime gives to a tensor, or to a tuple or dict of them."""
    if isinstance(result, Tensor):
        return {"output": result}
    return result if isinstance(result, dict) else {f"output_{i}": x for i, x in enumerate(result)}


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [repr(error)])[-1]


def _failure(module: TextModule, inputs: Sequence[Tensor]) -> str | None:
    try:
        tensors_in(module(*inputs))
    except Error:
        raise
    except Exception as error:  # A model may raise anything.
        return _last_line(error)
    return None


def _takes(module: TextModule, inputs: Sequence[Tensor]) -> bool:
    return _failure(module, inputs) is None


def _checked_limit(module: TextModule, encoder: Encoder, wanted: int | None) -> int:
    """The most tokens in a text. Also checks that the tokenizer fits the model."""
    tokenizer = encoder.tokenizer
    ids, mask, types = sample_tokens(tokenizer, 8)
    if failure := _failure(module, (ids, mask, types)):
        raise Error(f"the model fails on a text of 8 tokens: {failure}")
    largest = max(tokenizer.get_vocab(with_added_tokens=False).values(), default=0)
    if not _takes(module, (torch.full_like(ids, largest), mask, types)):
        raise Error(
            f"the tokenizer has ids up to {largest}, and the model does not; use the model's own"
        )
    limit = encoder.max_tokens if wanted is None else wanted
    if limit < 8:
        raise Error(f"the limit of {limit} tokens is too small; use 8 or more")

    def fails(length: int) -> bool:
        return not _takes(module, sample_tokens(tokenizer, length))

    if (limit > _LONGEST_TRIED and limit <= encoder.max_tokens) or not fails(min(limit, 4096)):
        return limit
    longest = 7 + bisect.bisect_left(range(8, min(limit, 4096)), True, key=fails)
    if wanted is not None:
        raise Error(f"the model takes at most {longest} tokens, and not {wanted}")
    return longest


def _output_spec(name: str, answers: list[dict[str, Any]], lengths: tuple[int, int]) -> ValueSpec:
    """From the answers to one text at each of two lengths."""
    first, second = (answer[name] for answer in answers)
    sizes = list(zip(first.shape, second.shape, strict=False))
    if sizes[:1] != [(1, 1)] or any(pair != lengths and pair[0] != pair[1] for pair in sizes):
        raise Error(
            f"output '{name}' is {list(first.shape)} for a text of {lengths[0]} tokens; it must "
            "have a row for each text, and other sizes that are fixed or count the tokens"
        )
    shape = (_ROWS, *(_LENGTH if pair == lengths else pair[0] for pair in sizes[1:]))
    return ValueSpec(name, dtype=str(first.dtype).removeprefix("torch."), shape=shape)
