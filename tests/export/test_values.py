"""The values on which ONNX Runtime's own operators differ from torch's."""

import math

import jitney
import pytest
import torch
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
# Enough of these to fill some windows.
LOWEST = [-math.inf] * 150, [torch.finfo().min] * 150


def pools(x):
    return (
        F.max_pool2d(x, 2),
        F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x.relu(), 2, 1, 1, dilation=2),
        F.max_pool1d(x.flatten(2), 3),
        F.max_pool3d(x[None], 2),
        F.max_pool2d(x, 2, return_indices=True),
        F.adaptive_max_pool2d(x, 2),
    )


def extremes(x):
    return x.amax(1), x.amin((2, 3)), x.max(), x.min(-1), x.argmax(2), x.argmin(), x.norm(math.inf)


def orders(x):
    return x.sort(stable=True), x.topk(2)[0], x.kthvalue(2)[0], x.median(2)[0], x.cummax(3)


def scattered(x):
    index = (torch.arange(x.size(-1)) % 2).expand_as(x)
    return torch.zeros_like(x).scatter_reduce(-1, index, x, "amax")


def elementwise(x):
    return x.sign(), x.sigmoid(), F.elu(x), F.selu(x), F.celu(x, 0.5), x.double().log_softmax(1)


@pytest.mark.parametrize("function", [pools, extremes, orders, scattered, elementwise])
def test_nan_and_infinities_give_torchs_result(function, export_trace):
    exported = export_trace(function, torch.randn(2, 3, 6, 6), dynamic=False)
    for special in ([math.nan], [math.inf, math.nan], [math.inf, -math.inf], *LOWEST):
        for _ in range(4):
            x = torch.randn(2, 3, 6, 6)
            x.view(-1)[torch.randperm(x.numel())[: len(special)]] = torch.tensor(special)
            exported.agrees(x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_nan_spreads_to_the_later_steps_of_its_own_sample(kind, export_trace):
    layer = kind(4, 3, bidirectional=True).requires_grad_(False)
    exported, x = export_trace(layer, torch.randn(5, 2, 4)), torch.randn(6, 3, 4)
    x[2, 1, 3] = math.nan
    assert exported.agrees(x)[0][:, 1, 0].isnan().tolist() == [False] * 2 + [True] * 4


def test_a_nan_survives_pooling_between_convolutions(export):
    layers = [
        nn.Conv2d(16, 16, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 1),
        nn.MaxPool2d(2),
    ]
    exported, x = export(nn.Sequential(*layers), torch.randn(1, 16, 8, 8)), torch.randn(2, 16, 8, 8)
    x[1, 3, 2, 5] = math.nan
    assert exported.agrees(x)[:, 0].isnan().sum() == 1


def test_large_integers_stay_exact(export):
    def forward(self, x):
        sums = x.sum(), x.sum(1, keepdim=True), x.sum(0, dtype=torch.int32), x.cumsum(1)
        powers = x**11, x ** (x % 70 - 3)
        products = x.prod(), x.prod(0), x @ x.t(), torch.einsum("ij,ij->i", x, x)
        return sums, powers, products, x.amax(1), x.relu(), x.floor()

    def listed(self, items: list[int]):
        return sum(items)

    exported = export(forward, torch.tensor([[1, 2, 3], [4, 5, 6]]))
    exported.agrees(torch.tensor([[2**60, 1], [-(2**63), 2**63 - 1], [-1, 3**20]]))
    exported.agrees(torch.randint(-(2**62), 2**62, (5, 9)))
    with pytest.raises(jitney.InputError, match="torch adds up a list in 32 bits"):
        export(listed, [1, 2]).model([2**60, 1])


def test_integers_that_a_float_kernel_would_round_are_refused(export_trace):
    exported = export_trace(lambda x: F.max_pool2d(x, 2), torch.arange(4).view(1, 1, 2, 2))
    exported.agrees(torch.full((1, 1, 2, 2), 2**40 + 1))
    with pytest.raises(jitney.InputError, match="needs integers below 9007199254740992"):
        exported.model(torch.full((1, 1, 2, 2), 2**60 + 1))


def test_results_near_zero_keep_their_digits(export_trace):
    exported = export_trace(lambda x: ((x - 15).sigmoid(), F.elu(x / 1e6)), torch.randn(9))
    assert not exported.report.inconclusive
    x = torch.randn(50)
    torch.testing.assert_close(exported.model(x), exported.original(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_cancellation_inside_an_operator_does_not_prevent_the_export(approximate, export_trace):
    def shifted(x):
        return F.gelu(x - 5, approximate=approximate)

    exported, x = export_trace(shifted, torch.randn(4, 8)), torch.randn(9, 7)
    assert not exported.report.fixed_dimensions
    # Either side computes x * (1 + a number near -1), so its error is a few last bits of x.
    torch.testing.assert_close(exported.model(x), exported.original(x), rtol=1e-4, atol=2e-6)


def test_results_that_underflow_keep_the_first_route(export_trace):
    exported = export_trace(lambda x: (F.mish(x - 95), (x * 90).softmax(1)), torch.randn(9, 8))
    assert "decomposition" not in exported.report.routes
    x = torch.randn(20, 8)
    torch.testing.assert_close(exported.model(x), exported.original(x), rtol=1e-4, atol=1e-36)


def test_a_gate_far_below_zero_gets_the_precise_sigmoid(export_trace):
    export_trace(lambda x: F.silu(x - 20), torch.randn(4, 8)).agrees(torch.randn(9, 7))


def test_attention_whose_scores_overflow_downwards_gives_zeros(export_trace):
    exported = export_trace(
        lambda x: F.scaled_dot_product_attention(x, -x, x), torch.rand(1, 2, 3, 4)
    )
    assert not exported.agrees(torch.full((1, 2, 1, 4), 1e20)).any()


def test_attention_over_no_keys_gives_zeros(export):
    def forward(self, x):
        keys, mask = x[:, :, 1:], torch.arange(x.size(2) - 1)[None] != 1
        return F.scaled_dot_product_attention(x, keys, keys, mask)

    assert not export(forward, torch.randn(2, 2, 5, 4)).agrees(torch.randn(2, 2, 1, 4)).any()


def test_a_deviation_is_finite_where_its_square_overflows(export_trace):
    exported = export_trace(lambda x: x.std(0), torch.randn(4))
    assert exported.agrees(torch.tensor([1e20, 0, 1])).isfinite()


@pytest.mark.parametrize(
    ("mode", "factor", "antialias"),
    [
        ("bilinear", 0.7, False),
        ("bilinear", 1.1, False),
        ("bicubic", 2.3, False),
        ("nearest", 0.7, False),
        ("nearest", 1.1, False),
        ("nearest-exact", 1.3, False),
        ("area", 0.7, False),
        ("bilinear", 0.7, True),
        ("bicubic", 1.1, True),
    ],
)
def test_a_scale_factor_gives_torchs_size_and_values(mode, factor, antialias, export):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.mode, self.factor, self.antialias = mode, factor, antialias

        def forward(self, x):
            return F.interpolate(x, None, self.factor, self.mode, antialias=self.antialias)

    exported = export(Scaled(), torch.rand(1, 1, 4, 9))
    # All the widths at which the product is nearly an integer, so that rounding decides the size.
    for width in [*range(3, 40), *range(40, 1301, 10)]:
        exported.agrees(torch.rand(1, 1, 3, width) + 1)
