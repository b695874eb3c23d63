"""Quantizing whole modules and files."""

import itertools
import json
import math

import jitney
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from jitney.quantization import quantize_file, quantize_with_report
from jitney.quantization.packed import PackedLinear
from jitney.quantization.selection import Models, Settings, select_layers
from jitney.quantization.sites import Site
from jitney.verify.comparison import relative_error
from jitney_cli.main import cli
from support import mlp
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*nested.tensor:UserWarning"
)
each_form = pytest.mark.parametrize("form", ["module", "scripted", "traced"])


def in_form(form, module, example):
    with torch.no_grad():  # torch uses its fused operators only here.
        if form == "traced":
            return torch.jit.trace(module, example, check_trace=False)
    return torch.jit.script(module) if form == "scripted" else module


@torch.no_grad()
def error(quantized, original, *inputs):
    """The relative error of the worst output."""
    pairs = zip(*(tree_leaves(model(*inputs)) for model in (quantized, original)), strict=True)
    return max(plain_error(actual, expected) for actual, expected in pairs if expected is not None)


@torch.no_grad()
def plain_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def float_layers(report):
    return {layer.name: layer.reason for layer in report.layers if layer.bits is None}


def correlated(rows, depth):
    """Like real activations, which vary along few directions."""
    mixing = torch.randn(depth // 8, depth, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, depth // 8) @ mixing + 0.1 * torch.randn(rows, depth)


def test_relative_error():
    x = torch.tensor([3.0, 4.0, math.nan])
    assert relative_error([x + torch.tensor([0, 1, 0])], [x]) == pytest.approx(0.2)
    assert relative_error([(x, torch.tensor([1, 2]))], [(x, torch.tensor([1, 3]))]) == 0.5
    assert relative_error([x], [x.nan_to_num()]) == relative_error([x[:1]], [x]) == math.inf


@pytest.mark.parametrize(
    ("bits", "limit"), [("ternary", 0.45), (2, 0.43), (3, 0.2), (4, 0.095), (6, 0.027), (8, 0.009)]
)
def test_gaussian_weights_come_close_to_the_best_uniform_grid(bits, limit):
    layer = nn.Linear(1024, 64)
    nn.init.normal_(layer.weight)
    layer.weight.data[:, ::7] = 0
    packed, report = quantize_with_report(layer, bits)
    actual = (packed.dequantize() - layer.weight).norm() / layer.weight.norm()
    assert report.layers[0].error == pytest.approx(actual.item(), rel=1e-4)
    assert actual < limit
    assert (packed.dequantize()[:, ::7] == 0).all()
    assert packed.packed.nbytes == layer.weight.numel() * packed.bits / 8
    assert [name for name, _ in packed.named_parameters()] == []


@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_calibration_lowers_the_error_on_unseen_inputs(kind):
    layer, shape = (
        (nn.Linear(128, 32), (-1, 128))
        if kind == "linear"
        else (nn.Conv2d(8, 32, 4), (-1, 8, 4, 4))
    )
    layer.weight.data[0, :5] = 0
    samples, unseen = correlated(2000, 128).view(shape), correlated(200, 128).view(shape)
    calibrated, report = quantize_with_report(layer, 3, samples=samples)
    assert error(calibrated, layer, unseen) < 0.5 * error(jitney.quantize(layer, 3), layer, unseen)
    assert report.calibrated
    assert report.error == pytest.approx(error(calibrated, layer, unseen), rel=0.15)
    assert (calibrated.dequantize()[0, :5] == 0).all()


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.major, self.minor = nn.Linear(128, 64), nn.Linear(128, 64)

    def forward(self, x: Tensor):
        return self.major(x) + 0.01 * self.minor(x)


@each_form
def test_max_error_spends_bits_where_they_matter(form):
    module, x = Uneven(), torch.randn(400, 128)
    model = in_form(form, module, x)
    quantized, report = quantize_with_report(model, max_error=0.04, samples=x)
    assert {layer.name: layer.bits for layer in report.layers} == {"major": 6, "minor": 2}
    assert max(report.error, error(quantized, module, torch.randn(99, 128))) <= 0.04
    with pytest.raises(jitney.Error, match=r"within 1e-05: the closest.* is 0\.00\d"):
        jitney.quantize(model, max_error=1e-5, samples=x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(True)
        )
        self.depthwise = nn.Sequential(nn.Conv2d(32, 32, 3, padding="same", groups=32), nn.ReLU6())
        self.mix = nn.Conv2d(32, 32, 1)
        self.up = nn.ConvTranspose2d(32, 8, 2)
        self.head = nn.Linear(8, 5)
        self.stem[1].running_mean.normal_()
        self.stem[1].running_var.uniform_(0.5, 2)

    def forward(self, x: Tensor):
        x = self.stem(x)
        y = self.mix(self.depthwise(x))
        return F.gelu(self.head(self.up(x + y + F.silu(y)).mean((2, 3))))


@each_form
def test_a_convolutional_network(form, bare):
    module, x = Block().eval(), torch.randn(2, 3, 12, 12)
    quantized, report = quantize_with_report(in_form(form, module, x))
    assert list(float_layers(report)) == ["up"]
    assert 0 < error(quantized, module, torch.randn(3, 3, 9, 14)) < 0.02
    operators = set(jitney.load(bare(quantized)).info.operators)
    assert not operators & {"aten::conv2d", "aten::linear"}
    if form != "module":
        assert not operators & {"aten::batch_norm", "aten::relu_", "aten::hardtanh", "aten::gelu"}
        assert "aten::silu" in operators  # Its input is used elsewhere too.


class Translator(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.transformer = nn.Transformer(64, 4, 2, 1, 96, **settings)

    def forward(self, source: Tensor, target: Tensor, padding: Tensor, causal: Tensor):
        encoded = self.transformer.encoder(source, src_key_padding_mask=padding)
        return encoded, self.transformer.decoder(
            target, encoded, causal, memory_key_padding_mask=padding
        )


@each_form
@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_first": True}, {"batch_first": True, "norm_first": True, "activation": "gelu"}],
)
def test_transformers_are_packed_whole_and_once(settings, form, bare):
    module = Translator(**settings).eval()
    padding = torch.arange(6) >= torch.tensor([6, 2, 4, 5, 6, 3]).unsqueeze(1)
    causal = torch.ones(6, 6, dtype=torch.bool).triu(1)
    inputs = torch.randn(6, 6, 64), torch.randn(6, 6, 64), padding, causal
    quantized, report = quantize_with_report(in_form(form, module, inputs))
    assert float_layers(report) == {}
    matrices = sum(p.nbytes for p in module.parameters() if p.dim() == 2)
    assert sum(layer.float_bytes for layer in report.layers) == matrices
    loaded = jitney.load(bare(quantized))
    assert 0.001 < error(loaded, module, *inputs) < 0.02
    assert matrices / 4 < loaded.info.weight_bytes < matrices / 4 * 1.3


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        *itertools.product(
            ["module", "scripted"],
            [{"batch_first": True}, {"add_bias_kv": True, "add_zero_attn": True}],
        ),
        ("module", {"kdim": 8, "vdim": 40, "bias": False}),  # torch cannot script this one.
    ],
)
def test_multi_head_attention(settings, form):
    module = nn.MultiheadAttention(32, 4, **settings).eval()
    quantized = jitney.quantize(in_form(form, module, None))
    q = torch.randn(5, 5, 32)
    k, v = (
        (q, q)
        if module.batch_first
        else (torch.randn(5, 5, module.kdim), torch.randn(5, 5, module.vdim))
    )
    padding, mask = torch.arange(5).expand(5, 5) > 3, torch.rand(20, 5, 5) > 0.5
    mask[..., 0] = False
    for rest in [(), (padding, False), (padding, True, mask, False), (None, True, mask[0])]:
        assert 0 < error(quantized, module, q, k, v, *rest) < 0.02
    assert error(torch.jit.script(quantized), module, q[0], k[0], v[0]) < 0.02


def test_traced_self_attention_keeps_its_weights_output():
    class SelfAttention(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(32, 4, batch_first=True)

        def forward(self, x):
            mixed, weights = self.attention(x, x, x)
            return mixed, weights * 2

    module, x = SelfAttention().eval(), torch.randn(2, 5, 32)
    quantized, report = quantize_with_report(in_form("traced", module, x))
    assert float_layers(report) == {}
    assert 0 < error(quantized, module, x) < 0.02


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.nf = 32
        self.weight, self.bias = (
            nn.Parameter(torch.randn(32, 32) / 6),
            nn.Parameter(torch.randn(32)),
        )

    def forward(self, x: Tensor):
        return torch.addmm(self.bias, x, self.weight)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(50, 32), Conv1D(), nn.Linear(32, 50)
        self.head.weight = self.embed.weight

    def forward(self, ids: Tensor):
        return self.head(self.body(self.embed(ids)))


@each_form
def test_embeddings_and_layers_tied_to_them_stay_float(form):
    module, ids = Language(), torch.arange(9)
    quantized, report = quantize_with_report(in_form(form, module, ids))
    assert [layer.name for layer in report.layers if layer.bits] == ["body"]
    assert "tied" in " ".join(float_layers(report).values())
    assert 0 < error(quantized, module, ids) < 0.02


def test_layers_that_cannot_be_swapped_stay_and_shared_ones_stay_shared():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.hooked, self.twice = (nn.Linear(4, 4) for _ in range(3))
            self.again = self.twice
            self.hooked.register_forward_hook(lambda module, inputs, output: -output)

        def forward(self, x):
            return self.again(self.twice(self.hooked(x @ self.read.weight)))

    module = Awkward()
    quantized, report = quantize_with_report(module)
    assert float_layers(report) == {
        "read": "Awkward reads its weight",
        "hooked": "it has forward hooks",
    }
    assert isinstance(quantized.again, PackedLinear)
    assert quantized.again is quantized.twice
    assert type(module.twice) is nn.Linear
    assert error(quantized, module, torch.randn(9, 4)) < 0.02


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.other = nn.Linear(32, 32), nn.Linear(32, 64)
        self.memory = nn.Buffer(torch.zeros(1, 32))

    def forward(self, x: Tensor):
        self.memory[0].add_(self.step(x).mean(0))
        return self.step(self.memory)

    @torch.jit.export
    def read(self):
        return self.other(self.memory)


def test_a_file_keeps_its_signature_methods_and_state(tmp_path):
    source, target, x = tmp_path / "a.pt", tmp_path / "b.pt", torch.randn(4, 32)
    jitney.save(Recurrent(), source, x)
    report = quantize_file(source, target, 8, samples=[torch.randn(4, 32) for _ in range(4)])
    assert [layer.name for layer in report.layers] == ["step", "other"]
    original, packed = jitney.load(source), jitney.load(target)
    assert packed.signature == original.signature
    assert torch.equal(packed.example["x"], original.example["x"])
    assert packed.info.state == ["memory"]
    for _ in range(3):
        assert 0 < error(packed, original, x) < 0.02
        assert error(packed.read, original.read) < 0.02
    with pytest.raises(jitney.Error, match="no linear or convolution layer with float weights"):
        quantize_file(target, source)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 1}, "bits is 1; use 2 to 8"),
        ({"group_size": 48}, "group_size is 48"),
        ({"max_error": 0.1}, "pass samples"),
        ({"samples": [torch.ones(1, 5)]}, "fails on a sample"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(jitney.Error, match=message):
        jitney.quantize(mlp(), **options)


def test_weights_that_are_not_finite_are_refused():
    module = mlp()
    module[2].weight.data[0, 0] = math.inf
    with pytest.raises(jitney.Error, match="cannot quantize '2': its weights hold NaN or infinity"):
        jitney.quantize(module)


class WritesThroughAnAlias(nn.Module):
    def __init__(self, alias):
        super().__init__()
        self.layer, self.alias = nn.Linear(32, 32), alias

    def forward(self, x: Tensor):
        w = torch.ones(32)
        self.alias(w).add_(x.mean())
        F.dropout(x, 0.5, False).clamp_(max=3)
        return self.layer(x + w)


class SameType(nn.Module):
    def forward(self, x: Tensor):
        return torch.atleast_1d(x.type_as(x))


@pytest.mark.parametrize("form", ["scripted", "traced"])
@pytest.mark.parametrize("alias", [nn.Dropout(), nn.AlphaDropout(), nn.Dropout1d(), SameType()])
def test_a_write_through_a_hidden_alias_is_kept_or_refused(alias, form, bare, tmp_path):
    module, x = WritesThroughAnAlias(alias).eval(), torch.randn(4, 32) + 3
    if isinstance(alias, nn.Dropout1d):
        module.alias = nn.Sequential(nn.Unflatten(0, (1, 32)), alias)
    source, target = bare(in_form(form, module, x)), tmp_path / "small.pt"
    if form == "scripted" and isinstance(alias, SameType):
        with pytest.raises(jitney.Error, match="torch would drop the write"):
            quantize_file(source, target)
        return
    quantize_file(source, target)
    with torch.jit.optimized_execution(False):
        quantized = torch.jit.load(target)
        for _ in range(3):
            assert 0 < plain_error(quantized(x.clone()), module(x.clone())) < 0.02


def scaled_down(module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] / 255


def shifted(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] - 0.5,)


def checked(module, inputs: tuple[Tensor]) -> None:
    assert inputs[0].dim() == 2


def with_input(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return 3 * output + inputs[0][:, :1]


def as_pair(module, inputs: tuple[Tensor], output: Tensor) -> tuple[Tensor, Tensor]:
    return output, -output


def hooked():
    module = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)).eval()
    for hook in (scaled_down, checked, shifted):
        module.register_forward_pre_hook(hook)
    module.register_forward_hook(with_input)
    module[2].register_forward_pre_hook(shifted)
    return module


def test_hooks_of_the_root_and_of_its_layers_are_kept(bare, tmp_path):
    module, x = hooked(), 255 * torch.rand(4, 32)
    report = quantize_file(bare(module), tmp_path / "small.pt")
    assert float_layers(report) == {}
    for quantized in (torch.jit.load(tmp_path / "small.pt"), jitney.quantize(module)):
        assert 0 < plain_error(quantized(x), module(x)) < 0.02
    module.register_forward_hook(as_pair)
    assert 0 < error(jitney.quantize(bare(module)), module, x) < 0.02


class Forks(nn.Module):
    def __init__(self):
        super().__init__()
        self.forked, self.layer = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x: Tensor):
        future = torch.jit.fork(self.forked, x)
        return self.layer(x) + torch.jit.wait(future)


def test_a_forked_submodule_keeps_its_float_weights(bare):
    module, x = Forks(), torch.randn(4, 32)
    quantized, report = quantize_with_report(bare(module))
    assert list(float_layers(report)) == ["forked.weight"]
    assert 0 < error(quantized, module, x) < 0.02


def test_the_other_writers_keep_hooks_too(bare, tmp_path):
    module, x = hooked(), 255 * torch.rand(4, 32)
    path = bare(module)
    jitney.prepare(path, tmp_path / "prepared.pt", {"input": x})
    jitney.split(path, tmp_path / "stages", 2, "size", x)
    jitney.optimize(path, tmp_path / "fast", x, skip=["onnx", "aot"])
    for name in ("prepared.pt", "stages", "fast"):
        torch.testing.assert_close(jitney.load(tmp_path / name)(x), module(x))

    convolution, image = nn.Conv2d(3, 4, 3), torch.randint(256, (1, 3, 5, 5), dtype=torch.uint8)
    convolution.register_forward_pre_hook(shifted)
    jitney.prepare(bare(convolution), tmp_path / "pictures.pt", std=[1.0])
    torch.testing.assert_close(
        jitney.load(tmp_path / "pictures.pt")(image), convolution(image / 255)
    )


class Detector(nn.Module):
    """One output holds coordinates near 320, and scores from 0 to 1."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(128, 12)

    def forward(self, x: Tensor):
        y = self.head(4 * x)
        return torch.cat([320 + y[:, :4], y[:, 4:].sigmoid()], 1)


@each_form
def test_large_channels_do_not_hide_small_ones_from_max_error(form):
    module, x = Detector(), torch.randn(400, 128)
    quantized = jitney.quantize(in_form(form, module, x), max_error=0.01, samples=x)
    assert plain_error(quantized(x)[:, 4:], module(x)[:, 4:]) < 0.0105


def test_the_report_is_of_the_written_file_and_names_its_data(tmp_path):
    module, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 50)), torch.randn(200, 64)
    source, target = tmp_path / "a.pt", tmp_path / "b.pt"
    jitney.save(module, source, x)
    report = quantize_file(source, target, 3, samples=x, calibrate=False)
    actual, expected = torch.jit.load(target)(x), module(x)
    assert report.error == pytest.approx(plain_error(actual, expected), rel=1e-3)
    assert (report.measured_on, report.choices) == ("samples", 200)
    assert report.changed_choices == (actual.argmax(1) != expected.argmax(1)).sum() > 0
    assert quantize_file(source, target).measured_on == "stored example"
    report = quantize_file(source, target, samples=x, generated=True)
    assert (report.measured_on, report.calibrated) == ("generated data", False)


def test_max_error_holds_for_the_finished_model_and_not_only_for_its_sites():
    weight, x = torch.randn(16, 128), torch.randn(50, 128)
    site = Site("layer", weight)

    def running(layer):
        return lambda samples: [layer(sample) for sample in samples]

    def finish(layers):  # Four times as far from the original as its site is.
        return running(lambda x: 4 * layers[0](x) - 3 * x @ weight.T)

    models = Models(running(lambda x: x @ weight.T), running(lambda x: site.run(x, None)), finish)
    selection = select_layers([site], models, [x], Settings(max_error=0.06, calibrate=False))
    assert (selection.layers[0].bits, selection.loss.error <= 0.06) == (8, True)
    with pytest.raises(jitney.Error, match=r"no choice of widths keeps the error within 0\.02"):
        select_layers([site], models, [x], Settings(max_error=0.02, calibrate=False))
    with pytest.raises(jitney.Error, match="before any weight is rounded"):
        select_layers(
            [site],
            Models(running(lambda x: -x @ weight.T), models.original, finish),
            [x],
            Settings(),
        )


class Autocasts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x: Tensor):
        with torch.autocast("cpu"):
            return self.layer(x)


def test_an_autocast_block_casts_no_more_than_in_the_original(bare):
    path, x = bare(Autocasts()), torch.randn(4, 32)
    with torch.jit.optimized_execution(False):
        actual, expected = jitney.quantize(path)(x), torch.jit.load(path)(x)
    assert actual.dtype == expected.dtype
    assert 0 < plain_error(actual, expected) < 0.02


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(32, 1)

    def forward(self, x: Tensor):
        return torch.autograd.grad([self.energy(x.requires_grad_(True)).sum()], [x])[0]


class Totals(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(32, 32), torch.zeros(32)

    def forward(self, x: Tensor):
        return self.layer(self.total.add_(x))


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp()


def test_what_cannot_be_frozen_and_packed_is_refused_with_its_cause(bare):
    for module, cause in [
        (Forces(), "it takes gradients"),
        (in_form("traced", Totals(), torch.ones(32)), "register that tensor as a buffer"),
        (Holder(), "is a submodule's method"),
    ]:
        with pytest.raises(jitney.Error, match=cause):
            jitney.quantize(bare(module))


def test_the_command(bare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = Uneven()
    bare(module)
    np.save("x.npy", correlated(400, 128))

    def command(arguments):
        return CliRunner().invoke(
            cli, f"quantize model.pt out.pt {arguments}", catch_exceptions=False
        )

    failed = command("--max-error 1e-6 --input x.npy")
    assert (failed.exit_code, command("").exit_code) == (1, 2)
    assert "the closest" in failed.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "x.npy"]
    assert "was not measured" in command("--bits ternary").stdout
    text = command("--bits 4 --input float32:9,128").stdout
    assert "(not calibrated)\nSpeed-up: " in text
    assert " of 9\nMeasured on generated data, which says little about real inputs" in text
    report = json.loads(command("--bits 4 --input x.npy --input x.npy --json").stdout)
    assert report["calibrated"]
    measured = error(jitney.load("out.pt"), module, torch.from_numpy(np.load("x.npy")))
    assert report["error"] == pytest.approx(measured, rel=1e-3)
