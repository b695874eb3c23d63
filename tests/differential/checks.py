"""What must hold for loading, export and quantization. Each check yields a call's label, a verdict
and what was seen. A verdict that begins with WRONG is a mismatch."""

import os
import warnings
from unittest import mock

import jitney
import torch
from corpus.reference import LOSSY_TOLERANCE, relative_error

from differential.judging import answers, call, compare, judge


def check_load(path, example, calls):
    model = jitney.load(path)
    # The second call reveals any state that the first left behind.
    for label, verdict, seen in compare(model, path, calls, 2):
        yield label, "WRONG_REFUSAL" if verdict == "refused" else verdict, seen
    # Count the passes, so that the test fails if every model falls back to torch.
    for line in model.info.optimizations:
        yield "", "pass:" + line.split(":")[0].split(",")[0].replace(" ", "_"), line


def check_onnx(path, example, calls):
    try:
        jitney.export_onnx(path, path + ".onnx", example)
    except jitney.Error as error:
        yield "", "export_refused", str(error)[:300]
        return
    model = jitney.load(path + ".onnx")
    yield from compare(model, path, _without_torchs_modes(calls), 2 if model.stateful else 1)


def check_compile(path, example, calls):
    try:
        jitney.compile(path, path + ".jitney", example)
    except jitney.Error as error:
        yield "", "compile_refused", str(error)[:300]
        return
    model = jitney.load(path + ".jitney")
    yield from compare(model, path, _without_torchs_modes(calls), 2)


def _without_torchs_modes(calls):
    """ONNX and .jitney files have no strides, and no autocast."""
    return [c for c in calls if c[0] not in ("caller_autocast", "channels_last", "strided")]


def check_bfloat16(path, example, calls):
    """The result must be about as near to the original as the model says."""
    with mock.patch.dict(os.environ, JITNEY_EMULATE_BFLOAT16="1"), warnings.catch_warnings():
        warnings.simplefilter("ignore", jitney.ModelWarning)
        model = jitney.load(path, precision="bfloat16")
    yield from _near_the_original(model, path, calls, lambda: model.info.precision_error or 0)
    if model.info.precision_error:
        yield "", "lossy", ""


def check_static(path, example, calls):
    """As check_quantize, on the inputs that the scales were fixed for."""
    return check_quantize(path, example, calls, static=True)


def check_quantize(path, example, calls, static=False):
    """At 8 bits the result must be near the original, about as near as the report says, and the
    same in jitney.load as in torch.jit.load."""
    small = path + ".8.pt"
    try:
        samples = [example, example] if static else [example]
        report = jitney.quantization.quantize_file(
            path, small, 8, samples=samples, calibrate=static, static=static
        )
    except jitney.Error as error:
        yield "", "quantize_refused", str(error)[:300]
        return
    model = jitney.load(small)
    near = [call for call in calls if call[0] == "example" or not static]
    yield from _near_the_original(model, path, near, lambda: report.error)
    calls = [call for call in calls if call[0] != "caller_autocast"]
    for label, verdict, seen in compare(model, small, calls, 2, LOSSY_TOLERANCE):
        yield (
            label,
            "WRONG_REFUSAL" if verdict == "refused" else verdict,
            seen and "against itself: " + seen,
        )


def _near_the_original(model, path, calls, reported):
    for label, make in calls:
        if not label.startswith(("example", "size", "empty", "unbatched", "channels_last")):
            continue
        model.reset()
        actual, expected = call(model, label, make), answers(path, label, make, 1)[0]
        verdict, seen = judge(actual, expected, list, torch.inf)
        if verdict == "refused":
            verdict = "WRONG_REFUSAL"
        elif verdict != "WRONG_FORM" and isinstance(expected, list):
            error = max(map(relative_error, actual, expected))
            far = error > (0.02 + 2 * reported() if label == "example" else 0.3 + 10 * reported())
            verdict, seen = (
                "WRONG" if far else "near",
                f"error {error:.3g}, reported {reported():.3g}",
            )
        yield label, verdict, seen


CHECKS = {
    "load": check_load,
    "onnx": check_onnx,
    "compile": check_compile,
    "quantize": check_quantize,
    "static": check_static,
    "bfloat16": check_bfloat16,
}
