"""Whole pretrained models at 8 bits, beside frozen float TorchScript."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jitney
import pretrained
import torch
from harness import Row, compare
from jitney.quantization import quantize_file
from torch import Tensor, nn


def _rows_for(
    name: str, make: Callable[[], nn.Module], inputs: tuple[Tensor, ...]
) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = pretrained.trace(make, inputs, Path(folder) / "model.pt")
        frozen = torch.jit.freeze(torch.jit.load(path))
        quantize_file(path, path, 8)
        packed = jitney.load(path)
    target = 2.0 if jitney.cpu_capability() == "avx512_vnni" else 1.2
    for batch in (1, len(inputs[0])):
        given = [tensor[:batch] for tensor in inputs]
        with torch.no_grad():
            peers = {"frozen float": functools.partial(frozen, *given)}
            row = compare(
                f"{name}, batch {batch}", functools.partial(packed, *given), peers, target, None
            )
        yield row


def rows() -> Iterator[Row]:
    yield from _rows_for("ResNet-18", pretrained.ResNet18, (pretrained.crops(4),))
    texts = pretrained.sentences(pretrained.paragraphs()[:8])
    yield from _rows_for("MiniLM, 64 tokens", pretrained.MiniLM, texts)
