"""Whole pretrained models at 8 bits, beside float and beside ONNX Runtime's own 8 bits."""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import jitney
import onnx
import onnxruntime
import pretrained
import torch
from harness import Row, Work, measure, onnx_session
from jitney.quantization import quantize_file
from onnxruntime import quantization
from onnxruntime.transformers import optimizer
from torch import Tensor, nn


def _feed(session: onnxruntime.InferenceSession, inputs: list[Tensor]) -> dict[str, object]:
    return {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}


def _by_onnxruntime(
    path: Path, inputs: tuple[Tensor, ...], static: bool
) -> onnxruntime.InferenceSession:
    """As its manual advises: fixed scales for convolutions, and scales per call for attention.

    Without the steps before the quantizer, its result takes twice as long.
    """
    exported, packed = path.with_suffix(".onnx"), path.with_name("packed.onnx")
    jitney.export_onnx(path, exported, inputs)
    logging.disable(logging.WARNING)
    if static:
        quantization.quant_pre_process(exported, exported, skip_symbolic_shape=True)
        feeds = iter([_feed(onnx_session(exported), list(inputs))])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            exported, packed, reader, per_channel=True, activation_type=unsigned
        )
    else:
        with contextlib.redirect_stdout(None):
            optimizer.optimize_model(str(exported)).save_model_to_file(str(exported))
        types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(exported, packed, extra_options=types)
    return onnx_session(packed)


def _rows_for(
    name: str, make: Callable[[], nn.Module], inputs: tuple[Tensor, ...], static: bool
) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = pretrained.trace(make, inputs, Path(folder) / "model.pt")
        frozen, floats = torch.jit.freeze(torch.jit.load(path)), jitney.load(path)
        session = _by_onnxruntime(path, inputs, static)
        quantize_file(path, path, 8)
        packed = jitney.load(path)
    targets = {
        "frozen float": 2.0 if jitney.cpu_capability() == "avx512_vnni" else 1.2,
        "jitney's float": 1.0,
        "ORT 8-bit": 1.0,
    }
    for batch in (1, len(inputs[0])):
        given = [tensor[:batch] for tensor in inputs]
        work: dict[str, Work] = {
            "ours": functools.partial(packed, *given),
            "frozen float": functools.partial(frozen, *given),
            "jitney's float": functools.partial(floats, *given),
            "ORT 8-bit": functools.partial(session.run, None, _feed(session, given)),
        }
        with torch.no_grad():
            times = measure(work)
        for peer, target in targets.items():
            yield Row(f"{name}, batch {batch}", times["ours"], times[peer], None, peer, target)


def rows() -> Iterator[Row]:
    yield from _rows_for("ResNet-18", pretrained.ResNet18, (pretrained.crops(4),), static=True)
    texts = pretrained.sentences(pretrained.paragraphs()[:8])
    yield from _rows_for("MiniLM, 64 tokens", pretrained.MiniLM, texts, static=False)
