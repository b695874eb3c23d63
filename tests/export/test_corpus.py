"""Exports each model of the corpus, and runs it at several sizes in ONNX Runtime and jitney."""

import corpus
import jitney
import onnx
import onnxruntime
import pytest
import torch
from corpus.reference import Original, assert_same
from torch.utils._pytree import tree_leaves


def name_of(file):
    return file[0].name + ("-traced" if file[1] else "")


def test_it_is_as_large_as_the_docs_say():
    assert len(corpus.ENTRIES) >= 40


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", list(corpus.files()), ids=name_of)
def test_it_exports_right_with_free_dimensions(file, tmp_path):
    entry, traced = file
    source, target = tmp_path / "m.pt", tmp_path / "m.onnx"
    report = jitney.export_onnx(source, target, entry.save(source, traced))
    assert not report.fixed_dimensions
    # torch's integer kernels turn NaN into an arbitrary number, which differs between runtimes.
    refused = [label for labels in report.refusals.values() for label in labels]
    assert refused == (["a NaN in input"] if entry.name == "dynamically_quantized" else [])
    onnx.checker.check_model(target)
    exported, session, compared = jitney.load(target), onnxruntime.InferenceSession(target), 0
    for sizes in [(2, 6), (1, 1), (5, 11), (3, 2)]:
        inputs = entry.inputs(*sizes)
        try:
            expected = Original(source)(*inputs)
        except (RuntimeError, torch.jit.Error):  # A trace may have fixed a size.
            continue
        assert_same(exported.stream()(*inputs), expected, report.lossy)
        compared += 1
        if not report.state:
            given = exported.name_inputs(*inputs)
            feed = {
                name: torch.as_tensor(x, dtype=torch.float64 if type(x) is float else None).numpy()
                for name, x in given.items()
            }
            stock = [torch.from_numpy(array) for array in session.run(None, feed)]
            if all(map(torch.is_tensor, tree_leaves(expected))):
                assert_same(stock, tree_leaves(expected), report.lossy)
    assert compared > (not traced)
