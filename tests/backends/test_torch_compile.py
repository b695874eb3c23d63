"""torch.compile(module, backend="jitney"), against the module itself."""

import copy
from importlib.metadata import entry_points

import pytest
import torch
from corpus.reference import assert_same
from support import mlp
from torch import nn


@pytest.fixture(autouse=True)
def fresh_caches():
    torch._dynamo.reset()


def products_by_torch(function, *inputs):
    with torch.profiler.profile(acc_events=True) as profile:
        function(*inputs)
    return sum(event.name in ("aten::linear", "aten::conv2d") for event in profile.events())


def test_the_name_is_registered_by_an_entry_point():
    (entry,) = entry_points(group="torch_dynamo_backends", name="jitney")
    assert entry.load() is torch._dynamo.lookup_backend("jitney")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True))
        self.head = nn.Linear(16, 4)

    def forward(self, x, scale):
        maps = self.features(x)
        torch._dynamo.graph_break()
        y = self.head(maps.view(len(x), 16, -1).mT) * scale
        return y.transpose(0, 1), x.size(2) + 1


@torch.no_grad()
def test_the_engine_runs_it_at_changing_sizes_with_torchs_strides():
    module = Network().eval()
    compiled = torch.compile(module, backend="jitney")
    for batch, side, scale in [(2, 9, 1.5), (3, 12, 1.5), (4, 7, 1.5)]:
        x = torch.randn(batch, 3, side, side)
        actual, expected = compiled(x, scale), module(x, scale)
        assert_same(actual, expected)
        assert actual[0].stride() == expected[0].stride()
    assert (products_by_torch(compiled, x, 1.5), products_by_torch(module, x, 1.5)) == (0, 2)
    assert_same(compiled(x, 2.5), module(x, 2.5))


def test_gradients_stay_with_torch():
    module, x = mlp(), torch.randn(2, 4)
    actual = torch.autograd.grad(torch.compile(module, backend="jitney")(x).sum(), module[0].weight)
    assert_same(actual, torch.autograd.grad(module(x).sum(), module[0].weight))


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "one element through .data": lambda layer: layer.weight.data[17, 33].add_(50),
    "one element through NumPy": lambda layer: layer.weight.detach().numpy().put(777, 50),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(64, 64)),
    "new parameter": lambda layer: setattr(layer, "bias", nn.Parameter(torch.randn(64))),
    "state": lambda layer: layer.load_state_dict(nn.Linear(64, 64).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_changed_weights_are_seen_at_once(change):
    module, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), torch.randn(2, 64)
    compiled = torch.compile(module, backend="jitney")
    before = compiled(x)
    CHANGES[change](module[0])
    for _ in range(6):
        assert_same(compiled(x), copy.deepcopy(module)(x))
    assert not torch.equal(compiled(x), before)
    assert products_by_torch(compiled, x) == 0


@torch.inference_mode()
def test_modules_that_share_a_graph_keep_their_own_weights():
    modules, x = [mlp(), mlp()], torch.randn(2, 4)
    compiled = [torch.compile(module, backend="jitney") for module in modules]
    for which in (0, 1, 0, 1):
        assert_same(compiled[which](x), modules[which](x))
    assert products_by_torch(compiled[1], x) == 0


@torch.no_grad()
def test_writes_views_autocast_and_errors_are_as_in_torch():
    norm, embedding, x = nn.BatchNorm1d(4), nn.Embedding(3, 4), torch.randn(5, 4)
    twin = copy.deepcopy(norm)
    assert_same(torch.compile(norm, backend="jitney")(x), twin(x))
    assert_same(norm.state_dict(), twin.state_dict())
    module = mlp()
    _, view = torch.compile(lambda x: (module(x), x[1:]), backend="jitney")(x)
    assert view.data_ptr() == x[1:].data_ptr()
    with torch.autocast("cpu"):
        assert torch.equal(torch.compile(module, backend="jitney")(x), module(x))
    with pytest.raises(IndexError):
        torch.compile(lambda i: module(embedding(i)), backend="jitney")(torch.tensor([3]))
