"""The operators under torch's compilers and serialisers."""

import sys

import jitney
import pytest
import torch
from support import run
from torch import nn

ops = torch.ops.jitney
MATRIX = torch.tensor([[0.9, 0.1, 1.3], [-0.1, 1.1, 0.2], [0.001, 0, 1]])


class Trainable(nn.Module):
    def __init__(self):
        super().__init__()
        self.warp = jitney.nn.WarpPerspective((6, 8), "bicubic", "reflect")
        self.matrix = nn.Parameter(MATRIX.clone())
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.linear = nn.Linear(24, 7)
        self.layers = jitney.nn.LLTM(7, 5, batch_first=True, bidirectional=True)
        self.cell = jitney.nn.LLTMCell(10, 3)

    def forward(self, image, lengths):
        columns = self.conv(self.warp(image, self.matrix)).flatten(1, 2).transpose(1, 2)
        steps = self.layers(self.linear(columns), None, lengths)[0]
        return self.cell(steps.sum(1))[0]


def inputs(batch):
    return torch.rand(batch, 3, 9, 11), torch.randint(1, 9, (batch,))


@pytest.mark.parametrize("bits", [8, 4, "ternary"])
@pytest.mark.parametrize("how", ["script", "trace"])
def test_scripting_and_tracing_survive_save_and_load(how, bits, bare):
    model = jitney.quantize(Trainable(), bits)
    compiled = torch.jit.script(model) if how == "script" else torch.jit.trace(model, inputs(2))
    path, other = bare(compiled), inputs(5)
    for runner in (compiled, torch.jit.load(path), jitney.load(path)):
        for _ in range(3):
            assert torch.equal(runner(*other), model(*other))
    used = {name for name in jitney.load(path).info.operators if name.startswith("jitney::")}
    assert len(used) == 5


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_matches_eager_with_gradients(dynamic):
    torch.compiler.reset()
    model = Trainable()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for given in (inputs(2), inputs(5)):
        results = [runner(*given) for runner in (compiled, model)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(
            *[torch.autograd.grad(r.sum(), model.parameters()) for r in results]
        )


@pytest.mark.full
def test_inductor_matches_eager_with_gradients():
    def function(image, matrix, weight, bias, h):
        warped = ops.warp_perspective(image, matrix, [4, 5])
        return ops.lltm_sequence(warped, weight, bias, h, h)[0], ops.lltm(
            warped[0], weight, bias, h, h
        )[1]

    given = [torch.rand(9, 9, 3).permute(2, 0, 1), MATRIX.clone()]
    given += [torch.randn(6, 7), torch.randn(1, 6), torch.randn(4, 2)]
    given = [tensor.requires_grad_() for tensor in given]
    results = [run(*given) for run in (torch.compile(function, fullgraph=True), function)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*[torch.autograd.grad(a.sum() + b.sum(), given) for a, b in results])


def test_export_keeps_the_batch_free():
    model, batch = jitney.quantize(Trainable(), 4), torch.export.Dim("batch")
    program = torch.export.export(model, inputs(2), dynamic_shapes=({0: batch}, {0: batch}))
    other = inputs(7)
    assert torch.equal(program.module()(*other), model(*other))
    assert torch.equal(program.run_decompositions().module()(*other), model(*other))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert torch.equal(compiled(*other), model(*other))


def packed_arguments(layer):
    p = jitney.quantize(layer, 4)
    return p.packed, p.scales, p.bias, p.version, p.shape, p.bits, p.group_size


def trainable(*shape):
    return torch.rand(shape, requires_grad=True)


SAMPLES = {
    "warp bytes": lambda: (
        ops.warp_perspective,
        torch.ones(5, 6, 3).byte().permute(2, 0, 1),
        MATRIX,
    ),
    "warp": lambda: (
        ops.warp_perspective,
        trainable(2, 3, 5, 6),
        trainable(2, 3, 3),
        [4, 7],
        "bicubic",
    ),
    "warp matrix only": lambda: (ops.warp_perspective, torch.rand(5, 6), trainable(3, 3)),
    "cell": lambda: (ops.lltm, *map(trainable, (2, 12, 1, 2, 2), (3, 7, 12, 4, 4))),
    "sequence": lambda: (
        ops.lltm_sequence,
        *(trainable(5, 2, 3), trainable(12, 7), trainable(12), trainable(2, 4), torch.rand(2, 4)),
    ),
    "linear": lambda: (
        ops.quantized_linear,
        torch.rand(2, 3, 40),
        *packed_arguments(nn.Linear(40, 5)),
    ),
    "convolution": lambda: (
        ops.quantized_conv2d,
        torch.rand(2, 3, 8, 9).contiguous(memory_format=torch.channels_last),
        *packed_arguments(nn.Conv2d(3, 5, 3)),
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name):
    op, *arguments = SAMPLES[name]()
    assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_a_fresh_process_needs_only_the_import(bare):
    path = bare(jitney.nn.WarpPerspective())
    code = (
        "import sys, torch, jitney; print(torch.jit.load(sys.argv[1])(torch.eye(2), torch.eye(3)))"
    )
    assert run(sys.executable, "-c", code, path).strip() == str(torch.eye(2))
