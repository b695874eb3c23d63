"""Inputs that break fast algorithms. Each model is first called on ordinary values, so that its
rewrites have passed their check and must be right by themselves."""

import jitney
import pytest
import torch
from corpus.reference import Original, assert_same
from engine.plans import compiled_kernels, kernels, left_to_torch
from torch import Tensor, nn
from torch.nn import functional as F


@pytest.fixture
def checked(loaded):
    def load(module, *ordinary):
        model = loaded(module.eval().requires_grad_(False))
        model(*ordinary)
        assert model.info.optimizations[-1] == "checked against the original on the first call"
        return model

    return load


def convolution_with(weight):
    layer = nn.Conv2d(weight.size(1), weight.size(0), 3, padding=1, bias=False)
    layer.weight.data = weight.contiguous()
    return layer


SOBEL = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(16, 16, 3, 3),
        lambda: torch.randint(-99, 99, (16, 16, 3, 3)).float(),
        lambda: torch.eye(16)[:, :, None, None] * SOBEL,
    ],
)
def test_a_convolution_that_counts_is_exact(make, checked):
    mask = torch.ones(1, 16, 32, 32)
    module = convolution_with(make())
    model = checked(module, mask)
    mask[:, :, 9:19, 6:21] = 0
    assert torch.equal(model(mask), module(mask))
    assert compiled_kernels(model, mask) == ["convolution"]


def test_a_window_of_zeros_gives_zero_with_any_weights(checked):
    module, x = convolution_with(torch.randn(32, 32, 3, 3)), torch.rand(2, 32, 32, 32)
    model = checked(module, x)
    assert compiled_kernels(model, x) == ["winograd"]
    x[1, :, 9:12, 6:21] = 0
    assert torch.equal(model(x) == 0, module(x) == 0)
    assert (model(x) == 0).sum() == 32 * 13


@pytest.mark.parametrize("value", [300, 1e4, 1e9, -1e20])
@pytest.mark.parametrize("at", [(0, 0), (13, 14), (31, 29)])
def test_an_outlier_changes_only_its_own_windows(value, at, checked):
    module, x = nn.Conv2d(32, 32, 3, padding=1), torch.rand(1, 32, 32, 30)
    model = checked(module, x)
    assert compiled_kernels(model, x) == ["winograd"]
    x[0, 31, *at] = value
    torch.testing.assert_close(model(x), module(x), rtol=1e-4, atol=1e-5)


class Reduces(nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.conv, self.reduce = nn.Conv2d(3, 32, 3), reduce

    def forward(self, x):
        return self.reduce(self.conv(x))


@pytest.mark.parametrize(
    "reduce",
    [
        lambda y: F.group_norm(y, 32),
        lambda y: F.group_norm(y * 2 + 1, 8),
        F.instance_norm,
        lambda y: y.flatten(2).norm(2, 2),
        lambda y: y.flatten(2).transpose(1, 2).norm(2, 1),
        lambda y: F.normalize(y.flatten(2), dim=2),
        lambda y: y.std((2, 3)),
        lambda y: y.mean((2, 3)),
        lambda y: y.sum((0, 2, 3)),
        lambda y: F.adaptive_avg_pool2d(y, 1),
        lambda y: F.adaptive_avg_pool2d(y, 2),
        lambda y: y.flatten(2).logsumexp(2),
    ],
)
def test_a_reduction_after_a_convolution_is_as_accurate_as_torchs(reduce, checked):
    module, small = Reduces(reduce).requires_grad_(False), torch.randn(1, 3, 9, 9)
    model = checked(torch.jit.trace(module, small), small)
    assert kernels(model, small)[0] == "convolution"
    x = 0.8 + 0.01 * torch.rand(1, 3, 400, 400)
    ours, torchs = model(x), module(x)
    exact = module.double()(x.double())
    allowed = 4 * (torchs - exact).abs().max() + 1e-6 * exact.abs().max()
    assert (ours - exact).abs().max() <= allowed


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(786432, 8), (6, 786432)),
        (lambda: nn.Linear(50001, 70), (7, 50001)),
        (lambda: nn.Conv2d(64, 8, 64), (6, 64, 64, 64)),
        (lambda: nn.Conv1d(8, 8, 100000, groups=8), (1, 8, 100002)),
    ],
)
def test_a_long_sum_keeps_its_digits(make, shape, checked):
    module, x = make(), torch.ones(shape)
    module.weight.data.fill_(0.1)
    model = checked(module, torch.randn(shape))
    is_too_long = module.weight[0].numel() > 65536
    assert list(left_to_torch(model, x).values()) == ["its sums are too long"] * is_too_long
    ours, torchs = model(x), module(x)
    exact = module.double()(x.double())
    assert (ours - exact).abs().max() <= (torchs - exact).abs().max() + 2e-5 * exact.max()


class Rounds(nn.Module):
    def __init__(self, quantized):
        super().__init__()
        self.first, self.quantized = nn.Conv2d(16, 16, 3), quantized

    def forward(self, x: Tensor):
        y = self.quantized[0](self.first(x))
        return self.quantized[1](y * y.mean((2, 3), keepdim=True).sigmoid())


def test_a_model_with_quantized_layers_keeps_every_bit(checked):
    module = Rounds(jitney.quantize(nn.Sequential(nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3))))
    model = checked(module, torch.randn(2, 16, 9, 9))
    x = torch.randn(4, 16, 40, 40)
    assert kernels(model, x).count("quantized_convolution") == 2
    assert torch.equal(model(x), module(x))


class Convolves(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.layer = nn.Conv2d(8, 8, 1), nn.Linear(4, 4)


# In these the fault lies in a branch that the first call does not take, so no check can find it.
class WritesThroughAHiddenAlias(Convolves):
    def forward(self, x):
        y = self.conv(x)
        flat = y.view(x.size(0), -1)
        if x.size(0) > 1:
            x = y.type_as(x).relu_()
        return flat, x


class AsksForASizeAfterAWrite(Convolves):
    def forward(self, x):
        y = self.layer(x)
        z = y.relu()
        if x.size(0) > 1:
            z.unsqueeze_(0)
        return z * y.size(0)


class WritesToANewTensor(Convolves):
    def forward(self, x):
        w = torch.ones(4)
        if x.size(0) > 1:
            x = x + F.dropout(w, 0.1, False).add_(x.mean()) + w.type_as(x).mul_(2)
        return self.layer(x) + w * 3


@pytest.mark.parametrize(
    "kind", [WritesThroughAHiddenAlias, AsksForASizeAfterAWrite, WritesToANewTensor]
)
def test_writes_through_aliases_are_seen(kind, checked, tmp_path):
    model = checked(kind(), torch.randn(1, 8, 3, 4))
    module = Original(tmp_path / "model.pt")
    for x in torch.randn(4, 2, 8, 3, 4):
        assert_same(model(x), module(x))
    assert {"convolution", "linear"} & set(kernels(model, x))
