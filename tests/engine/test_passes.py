"""Whole models after the passes that run on loading, against torch's own answers."""

import corpus
import jitney
import pytest
import torch
from corpus.reference import Original, assert_same
from engine.plans import (
    CONVOLUTION_KERNELS,
    assert_rewritten,
    compiled_kernels,
    frozen,
    kernels,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import JITNEY, Accumulator, run
from torch import Tensor, nn
from torch.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def counts(model):
    counted = (step.partition(": ") for step in model.info.optimizations)
    return {what: int(count) for what, _, count in counted if count.isdecimal()}


@pytest.mark.parametrize("entry", corpus.ENTRIES, ids=lambda entry: entry.name)
def test_the_corpus_keeps_its_answers(entry, tmp_path):
    for traced in (False, True) if entry.traceable else (False,):
        entry.save(tmp_path / "m.pt", traced)
        model = jitney.load(tmp_path / "m.pt")
        for sizes in [(2, 6), (2, 6), (3, 9), (1, 7)]:
            original, inputs = Original(tmp_path / "m.pt"), entry.inputs(*sizes)
            assert_same(model.stream()(*inputs), original(*inputs))
        assert_rewritten(model)
        if "layers given to the engine" in counts(model) and entry.name != "Projected":
            assert kernels(model, *entry.inputs(2, 6))  # But not an LSTM with projections.


@pytest.mark.parametrize("shape", [(700,), (1, 700), (3, 7, 700), (200, 700), (0, 700)])
@pytest.mark.parametrize(
    "after",
    [
        nn.ReLU(True),
        nn.ReLU6(),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.SiLU(),
        nn.Hardswish(),
        nn.LeakyReLU(2.0),
    ],
    ids=str,
)
def test_a_linear_layer_and_its_activation(shape, after, bare):
    module = frozen(nn.Sequential(nn.Linear(700, 333), after))
    x, path = 9 * torch.randn(*shape, 2)[..., 0], bare(module)
    model = jitney.load(path)
    assert kernels(model, x) == (["linear"] if x.numel() else [])
    assert_same(model(x), module(x))
    assert torch.equal(jitney.load(path, optimize=False)(x), module(x))


def test_what_the_kernels_do_not_take_goes_to_torch(loaded):
    layer = frozen(nn.Linear(7, 33))
    model, x = loaded(layer), torch.randn(2, 7)
    assert compiled_kernels(model, x) == ["linear"]
    with pytest.raises(jitney.InputError, match="cannot be multiplied"):
        model(torch.ones(2, 6))
    with pytest.raises(jitney.InputError, match="same dtype"):
        model(x.double())
    with torch.autocast("cpu"):
        assert_same(model(x), layer(x))
    convolution = loaded(nn.Conv2d(3, 8, 3))
    assert compiled_kernels(convolution, torch.randn(1, 3, 5, 5)) == ["convolution"]
    with pytest.raises(jitney.InputError, match="to have 3 channels"):
        convolution(torch.ones(1, 4, 5, 5))
    with pytest.raises(jitney.InputError, match="Kernel size can't be greater"):
        convolution(torch.ones(1, 3, 2, 5))


@settings(max_examples=120)
@given(st.data())
def test_any_convolution(tmp_path_factory, data):
    def draw(least, most):
        return data.draw(st.integers(least, most))

    directions, usual = draw(1, 2), draw(0, 1)
    groups, channels, outputs = data.draw(
        st.tuples(st.just(1), st.integers(1, 40), st.integers(4, 70))
        | st.tuples(st.integers(4, 70), st.just(1), st.just(1))
        | st.tuples(st.integers(2, 5), st.integers(1, 9), st.integers(4, 35))
    )
    channels, outputs = groups * channels, groups * outputs
    kernel, stride, dilation = (
        [fixed if usual else draw(1, most) for _ in range(directions)]
        for fixed, most in [(3, 4), (1, 3), (1, 2)]
    )
    padding = [draw(0, 2) for _ in kernel] if max(stride) > 1 or draw(0, 1) else "same"
    kind = [nn.Conv1d, nn.Conv2d][directions - 1]
    module = frozen(kind(channels, outputs, kernel, stride, padding, dilation, groups, draw(0, 1)))
    x = torch.randn(*[draw(0, 3)] * draw(0, 1), channels, *(draw(7, 20) for _ in kernel))
    path = tmp_path_factory.mktemp("convolution") / "m.pt"
    (torch.jit.trace(module, x) if draw(0, 1) else torch.jit.script(module)).save(str(path))
    model = jitney.load(path)
    result = model(x)
    assert_same(result, module(x))
    assert result.is_contiguous()
    if x.numel():
        (kernel,) = compiled_kernels(model, x)
        assert kernel in CONVOLUTION_KERNELS


@pytest.mark.parametrize("groups", [1, 3, 12])
def test_a_convolution_gives_its_weights_back_to_torch(groups, loaded):
    module, x = frozen(nn.Conv2d(12, 12, (3, 2), groups=groups)), torch.randn(2, 12, 5, 5)
    model = loaded(module)
    assert CONVOLUTION_KERNELS.issuperset(compiled_kernels(model, x))
    with torch.autocast("cpu"):
        assert_same(model(x), module(x))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    "window", [(3, 2, 0), (3, 2, 1), (2, 2, 1), (2, 3, 0), (1, 2, 0), (4, 3, 2)]
)
def test_pooling_at_every_remainder(window, ceil_mode, loaded):
    module = frozen(nn.Sequential(nn.Conv2d(4, 9, 1), nn.MaxPool2d(*window, ceil_mode=ceil_mode)))
    model = loaded(module)
    for size in range(2, 9):
        x = torch.randn(2, 4, size + 1, 12 - size)
        assert_same(model(x), module(x))
        assert compiled_kernels(model, x) == ["convolution", "resample"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(True))
        self.second = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16))

    def forward(self, x):
        y = self.second(self.first(x))
        y += x
        return F.relu(y, inplace=True)


class Flat(nn.Module):
    def forward(self, x):
        return x.view(x.size(0), -1)


@pytest.mark.parametrize("traced", [False, True])
def test_a_residual_network_is_fused_whole(traced, loaded):
    module = frozen(nn.Sequential(Block(), nn.MaxPool2d(3, 2, 1), Block(), Flat()))
    x = torch.randn(2, 16, 30, 27)
    model = loaded(torch.jit.trace(module, x) if traced else module)
    assert counts(model)["layers given to the engine"] == 4
    plan = compiled_kernels(model, x)
    assert plan.pop(2) == "resample"
    assert [kernel in CONVOLUTION_KERNELS for kernel in plan] == [True] * 4
    assert len({step.layout for step in model.explain(x).steps if step.kernel in plan}) == 1
    for _ in range(3):
        assert_same(model(x), module(x))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("groups", [1, 4, 16])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(value, groups, loaded):
    module, x = frozen(nn.Conv2d(16, 16, 3, padding=1, groups=groups)), torch.randn(2, 16, 16, 16)
    model = loaded(module)
    assert CONVOLUTION_KERNELS.issuperset(compiled_kernels(model, x))
    x[0, 3, 5, 6] = value
    result = model(x)
    assert (~result.isfinite()).sum() == 9 * 16 // groups
    assert_same(result, module(x))


class Convolves(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1)


class WritesThroughAReshape(Convolves):
    def forward(self, x):
        y = self.conv(x)
        y.reshape(-1)[::2] = 0
        return y


class WritesThroughAConversion(Convolves):
    def forward(self, x):
        y = self.conv(x)
        y.to(torch.float32, memory_format=torch.channels_last).zero_()
        return y


class ReadsMemory(Convolves):
    def forward(self, x):
        return self.conv(x).as_strided([5], [2])


class WritesBeforeTheSum(Convolves):
    def forward(self, x):
        y = self.conv(x)
        x.mul_(2)
        return y + x


class SumsInPlace(Convolves):
    def forward(self, x):
        y = self.conv(x)
        y += x.mean(0).double()
        return y.relu()


class UsesTheSumTwice(Convolves):
    def forward(self, x):
        y = self.conv(x)
        return y.relu() - y


OBSERVERS = [
    WritesThroughAReshape,
    WritesThroughAConversion,
    ReadsMemory,
    WritesBeforeTheSum,
    SumsInPlace,
    UsesTheSumTwice,
]


@pytest.mark.parametrize("kind", OBSERVERS)
def test_no_pass_changes_what_a_graph_can_observe(kind, loaded):
    module, x = frozen(kind()), torch.randn(2, 8, 3, 4)
    model = loaded(module)
    assert "convolution" in kernels(model, x.clone())
    assert_same(model(x), module(x.clone()))


@pytest.mark.parametrize("kind", OBSERVERS)
def test_nor_what_it_can_observe_of_a_quantized_layer(kind, loaded):
    module, x = jitney.quantize(frozen(kind())), torch.randn(2, 8, 3, 4)
    model = loaded(module)
    assert "quantized_convolution" in kernels(model, x.clone())
    assert torch.equal(model(x.clone()), module(x))


class Residual(nn.Module):
    def __init__(self, channels, groups, after):
        super().__init__()
        self.conv, self.after = nn.Conv2d(channels, channels, 3, 1, 1, groups=groups), after

    def forward(self, x):
        return self.after(x + self.conv(x))


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(("channels", "groups"), [(20, 1), (64, 1), (64, 2), (20, 20)])
def test_a_quantized_network_keeps_every_bit(channels, groups, from_file, bare, loaded):
    blocks = [Residual(channels, groups, after) for after in (nn.ReLU(), nn.ReLU6(), nn.Hardtanh())]
    module = frozen(nn.Sequential(blocks[0], nn.MaxPool2d(2), *blocks[1:]))
    module = jitney.quantize(bare(module) if from_file else module)
    model = loaded(module)
    x = 5 * torch.randn(3, channels, 22, 17)
    layer = "quantized_convolution"
    assert compiled_kernels(model, x) == [layer, "resample", layer, layer]
    for images in (x, x.contiguous(memory_format=torch.channels_last), x[0], x[:0], x.half()):
        assert torch.equal(model(images), module(images))


class Attends(nn.Module):
    def forward(self, q, k, v, mask: Tensor | None, causal: bool, scale: float | None):
        return F.scaled_dot_product_attention(
            q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=True
        )


class ReportsStrides(nn.Module):
    def __init__(self):
        super().__init__()
        self.attends = Attends()

    def forward(self, q, k, v, mask: Tensor | None, causal: bool, scale: float | None):
        y = self.attends(q, k, v, mask, causal, scale)
        return y, torch.tensor(y.stride())


@pytest.fixture(scope="module")
def attention_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    torch.jit.script(Attends()).save(str(folder / "plain.pt"))
    torch.jit.script(ReportsStrides()).save(str(folder / "strides.pt"))
    return folder


@pytest.fixture(scope="module")
def reports_strides(attention_files):
    return jitney.load(attention_files / "strides.pt")


@settings(max_examples=100)
@given(data=st.data())
def test_any_attention(attention_files, reports_strides, data):
    def draw(least, most):
        return data.draw(st.integers(least, most))

    def heads(count, rows):
        layouts = [
            torch.randn(batch, count, rows, depth),
            torch.randn(batch, rows, count, depth).transpose(1, 2),
            torch.randn(rows, batch, 3, count, depth)[:, :, 1].permute(1, 2, 0, 3),
            torch.randn(1, count, rows, depth).expand(batch, -1, -1, -1),
        ]
        return layouts[draw(0, 3)]

    batch, count, shared, depth = draw(1, 2), draw(1, 2), draw(1, 2), draw(1, 70)
    queries, keys = draw(7, 110), draw(1, 140)
    sizes = [size if draw(0, 1) else 1 for size in (batch, count * shared, queries)] + [keys]
    noise = torch.randn(sizes[2 * draw(0, 1) :])
    padding = (noise < 0) * torch.finfo().min
    masks = [None, None, noise, noise > -1, padding, noise.mT.contiguous().mT, noise[..., :1]]
    mask = masks[draw(0, 6)]
    q, k, v = heads(count * shared, queries), heads(count, keys), heads(count, keys)
    inputs = q, k, v, mask, mask is None and draw(0, 1) == 1, [None, 0.3][draw(0, 1)]
    # A model checks only so many forms of call, and leaves the later ones to torch.
    attends = jitney.load(attention_files / "plain.pt")
    # A plan is never made for one value of a float argument.
    assert ("attention" in kernels(attends, *inputs)) == (inputs[-1] is None)
    if draw(0, 9) == 9:
        (q, k, v)[draw(0, 2)][0, 0, 0, 0] = [float("nan"), float("inf")][draw(0, 1)]
    expected = ReportsStrides()(*inputs)
    assert_same(attends(*inputs), expected[0])
    assert_same(reports_strides(*inputs), expected)


def test_a_score_that_overflows_before_it_is_scaled_does_not_count_as_masked(attention_files):
    attends = jitney.load(attention_files / "plain.pt")
    q, k, v = torch.randn(3, 1, 1, 1, 16)
    assert compiled_kernels(attends, q, k, v, None, False, None) == ["attention"]
    inputs = torch.full_like(q, 6e18), torch.full_like(k, -6e18), v, None, False, None
    assert_same(attends(*inputs), Attends()(*inputs))


def test_attention_refuses_what_torch_refuses(attention_files):
    attends, x = jitney.load(attention_files / "plain.pt"), torch.randn(1, 2, 9, 4)
    assert compiled_kernels(attends, x, x, x, torch.ones(9, 9), False, None) == ["attention"]
    with pytest.raises(jitney.InputError, match="must match the size"):
        attends(x, x, x, torch.ones(8, 9), False, None)
    with pytest.raises(jitney.InputError, match="same dtype"):
        attends(x, x.double(), x, None, False, None)


class Tutorial(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights, self.bias = nn.Parameter(torch.randn(15, 8)), nn.Parameter(torch.randn(15))

    def forward(self, x: Tensor, h: Tensor, c: Tensor):
        gates = F.linear(torch.cat([h, x], dim=1), self.weights, self.bias).chunk(3, dim=1)
        c = c + F.elu(gates[2]) * torch.sigmoid(gates[0])
        return torch.tanh(c) * torch.sigmoid(gates[1]), c


class Respelled(Tutorial):
    def forward(self, x: Tensor, h: Tensor, c: Tensor):
        for _ in range(x.size(0)):
            z = torch.addmm(self.bias[None], torch.cat([h, x], -1), self.weights.t())
            i, o, g = z.chunk(3, -1)
            c = i.sigmoid() * F.elu(g) + c
            h = o.sigmoid() * c.tanh()
        return h, c


class OtherCandidate(Tutorial):
    def forward(self, x: Tensor, h: Tensor, c: Tensor):
        i, o, g = F.linear(torch.cat([h, x], 1), self.weights, self.bias).chunk(3, 1)
        c = c + F.elu(g, 0.5) * i.sigmoid()
        return c.tanh() * o.sigmoid(), c


class SwappedGates(Tutorial):
    def forward(self, x: Tensor, h: Tensor, c: Tensor):
        o, i, g = F.linear(torch.cat([h, x], 1), self.weights, self.bias).chunk(3, 1)
        c = c + F.elu(g) * i.sigmoid()
        return c.tanh() * o.sigmoid(), c


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("kind", "fused"), [(Tutorial, 1), (Respelled, 1), (OtherCandidate, 0), (SwappedGates, 0)]
)
def test_only_a_true_lltm_cell_is_fused(kind, fused, traced, loaded):
    module = frozen(kind())
    x, h, c = torch.randn(2, 3), torch.randn(2, 5), torch.randn(2, 5)
    model = loaded(torch.jit.trace(module, (x, h, c)) if traced else module)
    assert min(counts(model).get("LLTM cells fused", 0), 1) == fused
    assert_same(model(x, h, c), module(x, h, c))
    assert_same(model(x, h, c[:1]), module(x, h, c[:1]))  # The plain form broadcasts.


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.history = nn.Linear(4, 4), nn.Buffer(torch.zeros(2, 4))
        self.latest = self.history[0]

    def forward(self, x):
        self.history[0].add_(self.layer(x))
        return self.latest * 2


class ReturnsAConstant(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Buffer(torch.ones(3))

    def forward(self):
        return self.table * 2


def test_state_is_not_frozen_and_constants_are_not_handed_out(loaded):
    module, x = frozen(Remembers()), torch.randn(4)
    model = loaded(module)
    assert counts(model)["attributes frozen, and constants folded"] == 2
    for _ in range(4):
        assert_same(model(x), module(x))
    assert loaded(Accumulator()).info.optimizations == []
    constant = loaded(ReturnsAConstant())
    constant().zero_()
    assert constant().tolist() == [2, 2, 2]


COUNTER = torch.library.Library("passes_test", "DEF")
COUNTER.define("jitter(Tensor x) -> Tensor")
COUNTER.impl("jitter", lambda x: x + torch.rand(()), "CPU")


class Jittered(ReturnsAConstant):
    def forward(self):
        return torch.ops.passes_test.jitter(self.table)


def test_a_foreign_operator_runs_on_every_call(loaded):
    model = loaded(Jittered())
    assert len({model()[0].item() for _ in range(6)}) == 6


class Sensitive(Block):
    def forward(self, x):
        return torch.sin(self.second(x) * 1e7)


@pytest.mark.parametrize("first", ["the example", "random values", "zeros"])
def test_passes_that_change_the_answer_are_undone(first, tmp_path, bare):
    module, x = frozen(Sensitive()), torch.randn(1, 16, 8, 8)
    module.second[1].bias.zero_()
    module.second[1].running_mean.zero_()
    path = bare(module)
    if first == "the example":
        jitney.save(module, path, x)
    model = jitney.load(path)
    for images in (x * (first != "zeros"), x):
        assert torch.equal(model(images), module(images))
    (only,) = model.info.optimizations
    assert only.startswith("none, since they would change the answer: 'output' is off by")


def test_inspect_shows_what_was_applied(tmp_path):
    jitney.save(frozen(Block()), tmp_path / "m.pt", torch.randn(1, 16, 8, 8))
    shown = run(*JITNEY, "inspect", tmp_path / "m.pt")
    assert "layers given to the engine: 2" in shown
    assert "checked against the original on the example" in shown
