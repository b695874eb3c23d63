"""Each file in a stock ONNX Runtime and through jitney.load, at other sizes too."""

import functools

import corpus
import jitney
import onnx
import onnxruntime
import pytest
import torch
from jitney._nested import leaves
from jitney.comparison import difference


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
    assert not report.refusals
    onnx.checker.check_model(target)
    original, exported = jitney.load(source), jitney.load(target)
    session = onnxruntime.InferenceSession(target)
    compare, compared = functools.partial(difference, rounds=report.lossy), 0
    for sizes in [(2, 6), (1, 1), (5, 11), (3, 2)]:
        inputs = entry.inputs(*sizes)
        try:
            expected = original.stream()(*inputs)
        except jitney.InputError:  # A trace may have fixed a size.
            continue
        assert compare(exported.stream()(*inputs), expected) is None
        compared += 1
        if not report.state:
            given = original.name_inputs(*inputs)
            feed = {
                name: torch.as_tensor(x, dtype=torch.float64 if type(x) is float else None).numpy()
                for name, x in given.items()
            }
            stock = [torch.from_numpy(array) for array in session.run(None, feed)]
            if all(torch.is_tensor(leaf) for leaf in leaves(expected)):
                assert compare(stock, expected) is None
    assert compared > (not traced)
