"""jitney's operators, and torch's quantized ones, in standard ONNX."""

import copy

import jitney
import onnx
import onnxruntime
import pytest
import torch
from corpus.reference import assert_same
from torch import nn

MATRICES = torch.tensor(
    [
        [[0.9, 0.2, 1.3], [-0.1, 1.1, -2.4], [1e-3, 2e-3, 1]],
        [[1.0, 0, 0], [0, 1, 0], [1, 0, 1]],  # Its inverse has w = 0 in the column x = 1.
        [[1.0, 2, 3], [2, 4, 6], [0, 0, 1]],  # Singular.
        [[1.0, 0, 40], [0, 1, -30], [0, 0, 1]],
        [[float("nan"), 0, 0], [0, 1, 0], [0, 0, 1]],
    ]
)


def stock(path, *inputs):
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path)
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(array) for array in session.run(None, feed)]


def relative_error(actual, expected):
    (a,), (e,) = actual, expected
    assert (a.dtype, a.shape) == (e.dtype, e.shape)
    return (a - e).norm() / e.norm()


def domains(path):
    return {name.partition("::")[0] for name in jitney.load(path).info.operators}


@pytest.mark.parametrize("border", ["constant", "replicate", "reflect", "reflect_101", "wrap"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_the_warp_with_every_edge_rule(mode, border, export):
    warp = jitney.nn.WarpPerspective((9, 8), mode, border, fill=0.25)
    exported = export(warp, torch.rand(2, 3, 7, 6), MATRICES[[0, 3]])
    images = torch.rand(5, 2, 11, 13)
    assert_same(stock(exported.path, images, MATRICES), [exported.original(images, MATRICES)])
    assert domains(exported.path) == {"onnx"}


def test_an_integer_warp_is_within_one_level(export):
    warp, image = jitney.nn.WarpPerspective(None), torch.randint(256, (20, 30), dtype=torch.uint8)
    exported = export(warp, image[:9, :9], MATRICES[0])
    (actual,) = stock(exported.path, image, MATRICES[0])
    assert (actual.int() - warp(image, MATRICES[0]).int()).abs().max() <= 1


def test_the_lltm(export):
    layers = jitney.nn.LLTM(4, 6, num_layers=2, bidirectional=True)
    export(layers, torch.randn(3, 2, 4)).agrees(torch.randn(9, 1, 4))
    export(jitney.nn.LLTMCell(4, 6), torch.randn(2, 4)).agrees(torch.randn(5, 4))


@pytest.mark.parametrize("bits", ["ternary", 3, 4, 7, 8])
def test_quantized_weights_stay_packed(bits, export):
    packed = jitney.quantize(nn.Sequential(nn.Linear(600, 250)), bits)
    exported, x = export(packed, torch.randn(2, 600), store_example=False), torch.randn(3, 600)
    assert relative_error(stock(exported.path, x), [exported.original(x)]) < 1e-5
    assert domains(exported.path) == {"onnx"}
    assert exported.path.stat().st_size < jitney.load(exported.source).info.weight_bytes + 8000


@pytest.mark.parametrize(
    "settings",
    [(3, 8, 3, 2, 1), (64, 20, 3, 1, 2, 2), (64, 32, 1, 1, 0, 1, 2), (8, 8, 3, 1, 1, 1, 8)],
)
def test_quantized_convolutions(settings, export):
    packed = jitney.quantize(nn.Sequential(nn.Conv2d(*settings)), 8)
    exported, x = (
        export(packed, torch.randn(1, settings[0], 6, 6)),
        torch.randn(2, settings[0], 9, 7),
    )
    assert any("jitney::quantized_conv2d" in names for names in exported.report.routes.values())
    assert relative_error(stock(exported.path, x), [exported.original(x)]) < 1e-5


@pytest.mark.parametrize("bits", ["ternary", 4, 8])
def test_the_onnxruntime_target_uses_its_own_kernel(bits, export):
    packed, x = jitney.quantize(nn.Sequential(nn.Linear(200, 70)), bits), torch.randn(4, 200)
    exported = export(packed, x[:2], target="onnxruntime")
    assert "com.microsoft::MatMulNBits" in exported.model.info.operators
    assert relative_error([exported.model(x)], [exported.original(x)]) < 0.02


class AllFive(nn.Module):
    def __init__(self):
        super().__init__()
        self.warp = jitney.nn.WarpPerspective((6, 6))
        self.layers = jitney.quantize(nn.Sequential(nn.Conv2d(3, 32, 3), nn.Linear(4, 4)), 8)
        self.sequence, self.cell = jitney.nn.LLTM(16, 5), jitney.nn.LLTMCell(5, 5)

    def forward(self, image, matrix):
        features = self.layers(self.warp(image, matrix)).flatten(2).transpose(0, 1)
        return self.cell(self.sequence(features)[0][-1])[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_the_lowerings_work_in_torchs_own_export(dynamo, tmp_path):
    model, path = AllFive().eval(), tmp_path / "m.onnx"
    if dynamo:
        shapes = {"image": {0: torch.export.Dim.DYNAMIC}, "matrix": None}
        table = jitney.export.translation_table()
        options = {"custom_translation_table": table, "dynamic_shapes": shapes, "verbose": False}
    else:
        jitney.export.register_symbolics()
        options = {
            "input_names": ["image", "m"],
            "dynamic_axes": {"image": [0]},
            "opset_version": 18,
        }
    torch.onnx.export(model, (torch.rand(2, 3, 8, 8), MATRICES[0]), path, dynamo=dynamo, **options)
    images = torch.rand(3, 3, 8, 8)
    with torch.no_grad():
        assert relative_error(stock(path, images, MATRICES[0]), [model(images, MATRICES[0])]) < 0.01


@pytest.mark.filterwarnings("ignore")
def test_torchs_statically_quantized_layers(export):
    quantization = torch.ao.quantization
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = quantization.QuantWrapper(nn.Sequential(*layers, nn.Linear(8, 40))).eval()
    model.qconfig = quantization.get_default_qconfig()
    observed = quantization.prepare(copy.deepcopy(model))
    observed(torch.randn(8, 3, 12, 12))
    x = torch.randn(5, 3, 10, 14)
    exported = export(torch.jit.trace(quantization.convert(observed), x), x[:2])
    assert relative_error(stock(exported.path, x), [exported.original(x)]) < 0.03


@pytest.mark.filterwarnings("ignore")
def test_torchs_dynamically_quantized_layers_round_as_torch_does(export):
    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    exported = export(torch.ao.quantization.quantize_dynamic(layers), torch.randn(1, 5, 64))
    x = torch.randn(2, 3, 64)
    exported.agrees(x)
    # torch turns a NaN into an arbitrary number, so the exported file refuses NaN.
    x[0, 0, 0] = torch.nan
    with pytest.raises(jitney.InputError, match="holds a NaN"):
        exported.model(x)


def saturated(x):
    return nn.functional.glu(x)


def ordered(x):
    return x.cummax(1), x.cummin(0), torch.take_along_dim(x, x.argsort(1), 1), x.kthvalue(2)


def contracted(x):
    return torch.tensordot(x, x[None], ([1], [2])), torch.hypot(x, x[:1]), torch.fmax(x, -x)


def in_doubles(x):
    y = x.double()
    return y.T @ y, y.expand(2, -1, -1) @ y.T, y @ y[0], y[:, 0] @ y


def counted(x):
    edges, bins = torch.tensor([-1.0, 0, 1]), (x.sigmoid() * 3.9).long().flatten()
    return torch.bucketize(x, edges), bins.bincount(minlength=4), torch.isin(bins, bins[:2])


def pooled(x):
    image = x[None, None]
    best, places = nn.functional.max_pool2d(image, 2, return_indices=True)
    sums = nn.functional.avg_pool2d(image, 2, divisor_override=1)
    return torch.ops.aten.max_unpool2d(best, places, [20, 20]), sums, torch.copysign(x, x.flip(0))


def there_and_back(x):
    window = torch.hann_window(8)
    spectrum = torch.stft(x.flatten(), 8, 2, window=window, return_complex=True)
    return torch.istft(spectrum, 8, 2, window=window), torch.atan2(x, x.roll(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "function", [saturated, ordered, contracted, in_doubles, counted, pooled, there_and_back]
)
def test_operators_that_the_corpus_lacks(function, export_trace):
    export_trace(function, torch.randn(4, 6)).agrees(torch.randn(6, 8))
