"""An exported file refuses the inputs that it cannot answer, whichever runtime runs it."""

import subprocess
import sys
from importlib.util import find_spec

import jitney
import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from torch import nn
from torch.nn import functional as F

TABLE = torch.randn(5, 2)
LOOKUPS = {
    "embedding": lambda index: F.embedding(index, TABLE),
    "index": lambda index: TABLE[index],
    "index_select": lambda index: TABLE.index_select(0, index),
    "gather": lambda index: TABLE[:, 0].gather(0, index),
    "scatter": lambda index: torch.zeros(5).scatter(0, index, 1.0),
    "index_put": lambda index: torch.zeros(5).index_put((index,), torch.tensor(1.0)),
    "one_hot": lambda index: F.one_hot(index, 5),
}


def lenient_runtime(path):
    """ONNX's reference runtime, with a Gather that takes any index, as OpenVINO's and CUDA's do."""

    class Gather(onnx.reference.op_run.OpRun):
        def _run(self, x, indices, axis=0):
            return (np.asarray(np.take(x, indices, axis, mode="wrap")),)

    return onnx.reference.ReferenceEvaluator(onnx.load(path), new_ops=[Gather])


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_is_refused_and_batching_stays(name, export_trace):
    exported = export_trace(LOOKUPS[name], torch.tensor([1, 2]))
    exported.agrees(torch.tensor([4, 0, 3]))
    assert not exported.model.info.data_branch
    for index in (5, -6 if name in ("index", "index_put") else -1):
        with pytest.raises(jitney.InputError, match="an index is out of range"):
            exported.model(torch.tensor([0, index]))


class Guarded(nn.Module):
    def __init__(self, rank=2):
        super().__init__()
        self.table, self.rank = nn.Embedding(5, 2), rank

    def forward(self, tokens):
        assert tokens.size(0) < 4, "too long"
        rows = self.table(tokens)
        return rows if self.rank == 2 else rows.sum(0) if self.rank == 1 else rows.sum()


def test_a_refusal_does_not_need_gather_to_fail(export):
    exported = export(Guarded(), torch.tensor([1, 2]))
    runtime, tokens = lenient_runtime(exported.path), torch.tensor([4, 0])
    (answer,) = runtime.run(None, {"tokens": tokens.numpy()})
    torch.testing.assert_close(torch.from_numpy(answer), exported.original(tokens))
    for refused in ([7], [-1], [0, 0, 0, 0]):
        with pytest.raises(ValueError, match="cannot reshape"):
            runtime.run(None, {"tokens": np.array(refused)})


IN_OPENVINO = """
import sys
sys.modules["openvino_telemetry"] = None  # OpenVINO then takes a stub that sends nothing.
import numpy, openvino
model = openvino.Core().compile_model(sys.argv[1], "CPU")
for tokens in ([7], [7], [4, 0], [7], [-1], [7], [7], [0, 0, 0, 0], [0, 0, 0, 0], [1]):
    try:
        result = model.create_infer_request().infer([numpy.array(tokens)])[0]
        print("invalid" if result.size == 0 or numpy.isnan(result).all() else "answered")
    except RuntimeError:
        print("invalid")
"""


@pytest.mark.full
@pytest.mark.skipif(not find_spec("openvino"), reason="needs `pip install openvino`")
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_openvino_refuses_too(rank, export):
    path = export(Guarded(rank), torch.tensor([1, 2])).path
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", IN_OPENVINO, path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines == [*["invalid"] * 2, "answered", *["invalid"] * 6, "answered"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_refuses_an_empty_input(kind, export_trace):
    exported = export_trace(kind(4, 3).requires_grad_(False), torch.randn(5, 2, 4))
    for shape in [(5, 0, 4), (0, 2, 4)]:
        with pytest.raises(jitney.InputError, match="an empty batch or no steps"):
            exported.model(torch.randn(shape))


@pytest.mark.parametrize("pool", [nn.MaxPool2d((5, 2), 4, (1, 0), 2), nn.AvgPool2d((7, 3))])
def test_an_image_smaller_than_a_pooling_window_is_refused(pool, export_trace):
    module = nn.Sequential(pool, nn.Conv2d(8, 16, 1, groups=8)).requires_grad_(False)
    exported = export_trace(module, torch.randn(2, 8, 13, 18))
    exported.agrees(torch.randn(1, 8, 7, 3))
    for sizes in [(6, 9), (9, 2), (1, 1)]:
        with pytest.raises(jitney.InputError, match="smaller than its window"):
            exported.model(torch.randn(1, 8, *sizes))


@pytest.mark.parametrize("function", [torch.amax, torch.argmin])
def test_an_empty_dimension_has_no_extreme(function, export_trace):
    exported = export_trace(lambda x: function(x, 1), torch.randn(2, 3))
    exported.agrees(torch.randn(0, 3))
    with pytest.raises(jitney.InputError, match="an empty dimension"):
        exported.model(torch.randn(2, 0))


def test_sizes_at_which_a_write_reaches_another_tensor_are_refused(export):
    def forward(self, x):
        y = x + 1
        y.permute(2, 1, 0).reshape(-1).zero_()  # A copy, unless two of the sizes are 1.
        return y

    exported = export(forward, torch.rand(3, 4, 5))
    exported.agrees(torch.rand(1, 2, 6))
    for shape in [(1, 1, 6), (1, 6, 1), (6, 1, 1)]:
        with pytest.raises(jitney.InputError, match="depends on its strides"):
            exported.model(torch.rand(shape))


@pytest.mark.filterwarnings("ignore")
def test_a_trace_under_autocast_exports_or_names_bfloat16(export_trace):
    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8)
    autocast = torch.autocast("cpu", cache_enabled=False)
    with pytest.raises(jitney.ExportError, match=r"'output' is bfloat16.*\.float\(\)"):
        export_trace(autocast(layer), x)
    exported = export_trace(autocast(lambda x: layer(x).float()), x)
    # bfloat16 keeps 8 bits, and the results are near 1.
    torch.testing.assert_close(exported.model(x), exported.original(x), rtol=2**-7, atol=2**-7)


LIBRARY = torch.library.Library("refusal_test", "DEF")
LIBRARY.define("kron(Tensor x) -> Tensor")
# On free sizes, torch.kron raises an error that holds a C++ stack trace.
LIBRARY.impl("kron", lambda x: torch.kron(x, x).erfinv(), "CompositeImplicitAutograd")


def test_no_stack_trace_comes_before_the_advice(export):
    def forward(self, x):
        return torch.ops.refusal_test.kron(x)

    with pytest.raises(jitney.ExportError) as raised:
        export(forward, torch.rand(2, 2))
    _, cause, place, advice = str(raised.value).splitlines()
    assert cause.startswith("  refusal_test::kron: ")
    assert "test_refusals.py" in place
    assert "register_lowering" in advice
