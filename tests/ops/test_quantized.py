import math
import os

import jitney
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jitney.quantization import packing
from jitney.quantization.grid import Grid, Rounded, round_to_grid
from jitney.quantization.packed import PackedLinear
from torch import nn
from torch.nn import functional as F

ALL_BITS = ["ternary", *range(2, 9)]
each_width = pytest.mark.parametrize("bits", ALL_BITS)


def fake_quantize(x, dims):
    """Quantizes activations as the operators do, and dequantizes them. `dims` share a scale."""
    largest = x.abs().amax(dims, keepdim=True).clamp(min=1e-30)
    # `127 / largest` would multiply by a reciprocal, which rounds twice.
    return (x * (torch.tensor(127.0) / largest)).round().double() * (largest / 127)


def assert_product(actual, expected):
    """Integer sums are exact, so only the float32 scaling of each group rounds."""
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5)


@pytest.fixture
def assert_same_in_any_batch(request):
    """Bit-exact on the CPU kernels. Elsewhere the order of float sums depends on the batch size."""
    if os.environ.get("JITNEY_KERNELS") or request.config.getoption("operators_on"):
        return lambda alone, together: assert_product(alone, together.double())
    return lambda alone, together: torch.testing.assert_close(alone, together, rtol=0, atol=0)


@given(
    st.sampled_from(ALL_BITS),
    st.integers(1, 70),
    st.integers(1, 300),
    st.integers(1, 150),
    st.sampled_from([None, 32, 96, 128]),
    st.sampled_from([None, 32, 128]),
)
@settings(max_examples=120)
def test_linear_matches_dequantized_matmul(bits, rows, inputs, outputs, group, activation_group):
    torch.manual_seed(0)
    layer = nn.Linear(inputs, outputs, bias=rows % 2 == 0)
    packed = jitney.quantize(layer, bits, group_size=group, activation_group=activation_group)
    x = torch.randn(inputs, rows).T
    parts = torch.cat(
        [fake_quantize(part, 1) for part in x.split(activation_group or inputs, 1)], 1
    )
    expected = parts @ packed.dequantize().double().T + (0 if layer.bias is None else layer.bias)
    assert_product(packed(x), expected)


@pytest.mark.parametrize("rows", [1, 3, 9, 140])
@pytest.mark.parametrize(("bits", "activation_group"), [(3, 96), (4, 1056), (8, None)])
def test_layers_with_many_inputs_match_dequantized_matmul(bits, activation_group, rows):
    layer = nn.Linear(2500, 37)
    packed = jitney.quantize(layer, bits, activation_group=activation_group)
    x = torch.randn(rows, 2500)
    parts = torch.cat([fake_quantize(part, 1) for part in x.split(activation_group or 2500, 1)], 1)
    assert_product(packed(x), parts @ packed.dequantize().double().T + layer.bias)


@each_width
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "settings",
    [
        {"in_channels": 3, "out_channels": 20, "kernel_size": 7, "stride": 2, "padding": 3},
        {"in_channels": 64, "out_channels": 70, "kernel_size": 3, "padding": 1},
        {"in_channels": 128, "out_channels": 9, "kernel_size": 1, "bias": False},
        {"in_channels": 64, "out_channels": 6, "kernel_size": (1, 3), "groups": 2, "dilation": 2},
        {"in_channels": 6, "out_channels": 12, "kernel_size": 3, "groups": 6, "stride": (1, 2)},
        {"in_channels": 37, "out_channels": 37, "kernel_size": 5, "groups": 37, "padding": (2, 0)},
        {"in_channels": 5, "out_channels": 4, "kernel_size": 4, "padding": "same"},
        {
            "in_channels": 5,
            "out_channels": 4,
            "kernel_size": 3,
            "padding": 1,
            "padding_mode": "reflect",
        },
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution_matches_dequantized_convolution(
    settings, memory_format, bits, assert_same_in_any_batch
):
    layer = nn.Conv2d(**settings)
    packed = jitney.quantize(layer, bits)
    x = torch.randn(2, layer.in_channels, 13, 19).contiguous(memory_format=memory_format)
    inputs = layer.in_channels // layer.groups
    if layer.groups == layer.in_channels == layer.out_channels:
        parts = fake_quantize(x, (2, 3))
    elif inputs % 32 == 0:
        parts = torch.cat([fake_quantize(part, 1) for part in x.split(inputs, 1)], 1)
    else:
        parts = fake_quantize(x, (1, 2, 3))
    layer.weight.data = packed.dequantize()
    output = packed(x)
    assert_product(output, layer.double()(parts))
    assert output.is_contiguous(memory_format=memory_format)
    assert_same_in_any_batch(packed(x[1]), output[1])


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("relu", F.relu),
        ("relu6", F.relu6),
        ("gelu", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
        ("silu", F.silu),
    ],
)
def test_fused_activations(name, function):
    weights, x = round_to_grid(torch.randn(50, 40), Grid(8, None)), torch.randn(9, 40)
    x[3, 0] = math.nan
    expected = function(PackedLinear(weights)(x).double())
    actual = PackedLinear(weights, activation=name)(x)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@each_width
@pytest.mark.parametrize("factor", [1e30, 0.0, math.nan, math.inf, -math.inf])
def test_a_sample_never_depends_on_the_rest_of_its_batch(factor, bits, assert_same_in_any_batch):
    for layer, x in [
        (nn.Linear(200, 30), torch.randn(7, 200)),
        (nn.Conv2d(3, 8, 3), torch.randn(3, 3, 6, 6)),
        (nn.Conv2d(32, 8, 3), torch.randn(3, 32, 6, 6)),
        (nn.Conv2d(8, 8, 3, groups=8), torch.randn(3, 8, 6, 6)),
    ]:
        packed = jitney.quantize(layer, bits)
        before = packed(x)
        x[1] *= factor
        output = packed(x)
        assert torch.equal(output[::2], before[::2])
        assert_same_in_any_batch(packed(x[:1]), output[:1])
        assert_same_in_any_batch(packed(x[2:]), output[2:])
        assert output[1].isfinite().all() if math.isfinite(factor) else output[1].isnan().all()


def test_full_range_values_do_not_saturate():
    layer = nn.Linear(64, 16, bias=False)
    nn.init.constant_(layer.weight, 127)
    assert (jitney.quantize(layer, 8)(torch.full((2, 64), 127.0)) == 64 * 127 * 127).all()


def test_leading_dimensions_and_other_float_types(assert_same_in_any_batch):
    packed, x = jitney.quantize(nn.Linear(40, 6)), torch.randn(2, 3, 40)
    assert_same_in_any_batch(packed(x[1, 2]), packed(x)[1, 2])
    assert packed(x[:0]).shape == (0, 3, 6)
    assert torch.equal(packed.half()(x.half()), packed(x.half().float()).half())


def test_the_format_is_the_documented_one():
    codes = torch.zeros(17, 33, dtype=torch.int8)
    codes[2, 13], codes[16, 32] = -3, 3
    weight, scales = packing.pack(Rounded(Grid(3, 32), codes, torch.ones(17, 2)), codes.shape)
    # Zero is stored as 100 in binary: nothing in the two-bit plane, ones in the one-bit plane.
    expected = torch.tensor([0, 0, 255], dtype=torch.uint8).view(1, 3, 1).repeat(4, 1, 64)
    expected[0, 0, 2 * 4 + 1], expected[0, 2, 2 * 4 + 1] = 0b01 << 6, 0b11110111  # 001 in quad 3.
    expected[3, 0, 0] = 0b11  # 111 in quad 0 of the second block's second tile.
    assert torch.equal(weight, expected)
    assert scales.shape == (2, 2, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "packed format 2 .* upgrade jitney"),
        ({"bits": 9}, "bits is 9, expected 2 to 8"),
        ({"bits": 8}, r"weight is uint8 \[2, 4, 64\], expected uint8 \[2, 8, 64\]"),
        ({"shape": [400, 64]}, r"expected uint8 \[50, 4, 64\]"),
        ({"shape": [2**62, 64]}, "each from 1 to"),
        ({"scales": torch.ones(1, 2, 16).half()}, "scales is float16"),
        ({"bias": torch.ones(3)}, r"bias is float32 \[3\], expected float32 \[5\]"),
        ({"group_size": 48}, "group_size is 48"),
        ({"activation_group": 0}, "activation_group is 0"),
        ({"activation": "swish"}, "use one of none, relu"),
        ({"input": torch.ones(2, 63)}, r"input has shape \[2, 63\], expected \[..., 64\]"),
        ({"input": torch.ones(2, 64).long()}, "input has dtype int64"),
    ],
)
def test_bad_linear_arguments_are_named(change, message):
    packed = jitney.quantize(nn.Linear(64, 5), 4)
    good = {"input": torch.ones(2, 64), "weight": packed.packed, "scales": packed.scales}
    good |= {"bias": None, "version": 1, "shape": [5, 64], "bits": 4, "group_size": 32}
    with pytest.raises(RuntimeError, match=message):
        torch.ops.jitney.quantized_linear(**good | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(1, 4, 8, 8)}, r"expected \[N, 3, H, W\]"),
        ({"input": torch.ones(1, 3, 8, 2)}, "needs a width of at least 3"),
        ({"stride": [0, 1]}, r"stride is \[0, 1\]"),
        ({"padding": [-1, 0]}, r"padding is \[-1, 0\]"),
        ({"groups": 3}, "groups is 3"),
    ],
)
def test_bad_convolution_arguments_are_named(change, message):
    packed = jitney.quantize(nn.Conv2d(3, 4, 3), 8)
    good = {"input": torch.ones(1, 3, 8, 8), "weight": packed.packed, "scales": packed.scales}
    good |= {"bias": None, "version": 1, "shape": [4, 3, 3, 3], "bits": 8}
    with pytest.raises(RuntimeError, match=message):
        torch.ops.jitney.quantized_conv2d(**good | change)


def test_a_gradient_is_refused():
    output = jitney.quantize(nn.Linear(4, 4))(torch.ones(4, requires_grad=True))
    with pytest.raises(RuntimeError, match="quantized_linear is not implemented"):
        output.sum().backward()
