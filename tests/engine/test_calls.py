"""Many sizes, many threads, a forked process and the portable kernels."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import torch
from corpus.reference import assert_same
from engine.formulas import Formula
from engine.plans import compiled_kernels, kernels
from support import run

# Two segments, which both fold a constant that depends on the sizes.
TWO_SEGMENTS = (
    "F.conv1d((F.conv1d(x, w(8, 6, 3), w(8), 1, 1) + torch.arange(x.size(2))).cumsum(1),"
    " w(4, 8, 1)).mT @ w(4, 3) / x.size(2)"
)
ATTENTION = "F.scaled_dot_product_attention(q @ w(6, 6), k, v) @ w(7, 3)"


def test_more_sizes_than_the_cache_holds(tmp_path):
    formula = Formula(TWO_SEGMENTS, tmp_path)
    for length in [*range(1, 41), *range(1, 41), 40, 9, 1]:
        inputs = formula.inputs((2, length))
        formula.assert_same_answer(inputs)
    assert kernels(formula.model, *inputs).count("convolution") == 2


def test_inputs_of_one_size_with_other_strides_and_offsets(tmp_path):
    formula = Formula("F.conv1d(x, w(4, 6, 2)), x.mT @ w(6, 3), x.softmax(1), x * 2", tmp_path)
    memory, side = torch.randn(400), torch.randn(1, 2)
    for strides in [
        (30, 5, 1),
        (30, 1, 6),
        (1, 2, 12),
        (0, 5, 1),
        (70, 11, 2),
        (1, 1, 1),
        (0, 0, 0),
    ]:
        for offset in (0, 3):
            x = memory.as_strided((2, 6, 5), strides, offset)
            formula.assert_same_answer([x, side])
            assert "convolution" in compiled_kernels(formula.model, x, side)


@pytest.mark.parametrize("expression", [TWO_SEGMENTS, ATTENTION], ids=["segments", "attention"])
def test_many_threads_meet_new_sizes_at_once(expression, tmp_path):
    """In some calls attention is not finite, so torch needs weights that other calls free."""
    formula, threads = Formula(expression, tmp_path), 6
    calls = [formula.inputs((1 + length % 2, length)) for length in range(2, 42)]
    for call in calls[4::5]:
        call[0].view(-1)[3] = torch.nan
    expected = [formula.original(*call) for call in calls]
    start = Barrier(threads)

    def call_all(thread):
        start.wait(60)
        order = range(len(calls))[:: 1 if thread % 2 else -1]
        return {i: formula.model(*calls[i]) for i in order}

    with ThreadPoolExecutor(threads) as pool:
        for results in pool.map(call_all, range(threads)):
            assert_same([results[i] for i in range(len(calls))], expected)
    assert kernels(formula.model, *calls[0]).count("linear") > 1


# One subprocess serves both checks, since importing torch takes most of its time.
IN_A_NEW_PROCESS = """
import os, signal, sys, pathlib, torch, jitney
from engine.formulas import Formula

assert jitney.cpu_capability() == "generic"
torch.manual_seed(0)
torch.set_num_threads(2)
jitney.set_thread_budget(2)
folder = pathlib.Path(sys.argv[1])
for expression in sys.argv[2:]:
    formula = Formula(expression, folder)
    print(*formula.compiled_kernels())
    formula.assert_same_on([torch.nan])

formula = Formula("F.linear(x.mT @ w(6, 256), w(256, 256))", folder)
known, new = formula.inputs((2, 60)), formula.inputs((3, 70))
expected = [formula.original(*inputs)[1].numpy() for inputs in (known, new)]
formula.model(*known)
if (child := os.fork()) == 0:
    signal.alarm(60)
    for inputs, wanted in zip((known, new), expected):
        assert abs(formula.model(*inputs)[1].numpy() - wanted).max() < 1e-3
        assert all(step.kernel for step in formula.model.explain(*inputs).steps)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
formula.assert_same_answer(new)
"""

ONE_FOR_EACH_KERNEL = {
    "linear": "F.gelu(F.linear(matrix, w(37, 6), w(37)))",
    "matmul": "x @ y.mT",
    "convolution": "(F.conv2d(image, w(8, 4, 3, 3), w(8), 1, 1, 1, 2) + image).relu()",
    "depthwise": "F.conv2d(image, w(8, 1, 3, 3), w(8), 2, 1, 1, 8)",
    "transposed_convolution": "F.conv_transpose1d(x, w(6, 5, 4), w(5), 2, 1, 1)",
    "attention": "F.scaled_dot_product_attention(q, k, v, band)",
    "lstm": "torch.lstm_cell(matrix, [matrix, matrix], w(24, 6), w(24, 6))",
    "gru": "torch.gru_cell(matrix, matrix, w(18, 6), w(18, 6))",
    "resample": "F.max_pool2d(image, 3, 2, 1), F.interpolate(x, size=7, mode='linear')",
    "elementwise": "torch.where(mask, x.tanh(), y.exp()) / row, F.silu(x), F.mish(x), x.erf()",
    "reduce": "x.mean(1), y.amax(-1)",
    "softmax": "x.softmax(-1), y.log_softmax(1)",
    "layer_norm": "F.layer_norm(matrix, [6], w(6), w(6))",
    "group_moments": "F.group_norm(image, 2)",
    "embedding": "F.embedding(ids, w(5, 3))",
    "concat": "torch.cat([x, y], 1)",
}


def test_the_portable_kernels_and_a_fork_after_calls(tmp_path):
    environment = os.environ | {
        "JITNEY_CPU": "generic",
        "OMP_NUM_THREADS": "2",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
    }
    expressions = ONE_FOR_EACH_KERNEL.values()
    shown = run(sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path, *expressions, env=environment)
    for kernel, line in zip(ONE_FOR_EACH_KERNEL, shown.splitlines(), strict=True):
        assert kernel in line.split()
