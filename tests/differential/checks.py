"""What must hold for loading, export and quantization. Each check yields a call's label, a verdict
and what was seen. A verdict that begins with WRONG is a mismatch."""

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
    # ONNX has no strides, and no autocast.
    calls = [c for c in calls if c[0] not in ("caller_autocast", "channels_last", "strided")]
    yield from compare(model, path, calls, 2 if model.stateful else 1)


def check_quantize(path, example, calls):
    """At 8 bits the result must be near the original, about as near as the report says, and the
    same in jitney.load as in torch.jit.load."""
    small = path + ".8.pt"
    try:
        report = jitney.quantization.quantize_file(
            path, small, 8, samples=[example], calibrate=False
        )
    except jitney.Error as error:
        yield "", "quantize_refused", str(error)[:300]
        return
    model = jitney.load(small)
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
            far = error > (
                0.02 + 2 * report.error if label == "example" else 0.3 + 10 * report.error
            )
            verdict, seen = (
                "WRONG" if far else "near",
                f"error {error:.3g}, reported {report.error:.3g}",
            )
        yield label, verdict, seen
    calls = [call for call in calls if call[0] != "caller_autocast"]
    for label, verdict, seen in compare(model, small, calls, 2, LOSSY_TOLERANCE):
        yield (
            label,
            "WRONG_REFUSAL" if verdict == "refused" else verdict,
            seen and "against itself: " + seen,
        )


CHECKS = {"load": check_load, "onnx": check_onnx, "quantize": check_quantize}
