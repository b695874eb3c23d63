"""Repeated calls are replayed from CUDA graphs, but only where that gives torch's answer."""

from concurrent.futures import ThreadPoolExecutor

import jitney
import pytest
import torch
from support import Accumulator, mlp
from torch import Tensor, nn

pytestmark = pytest.mark.gpu


def is_replayed(model):
    return any("CUDA graphs" in line for line in model.info.optimizations)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x: Tensor, times: int, negate: bool = False):
        for _ in range(times):
            x = x * 1.5
        return -self.layers(x) if negate else self.layers(x), x


def test_each_call_keeps_its_own_result(bare):
    module = Scaled()
    model = jitney.load(bare(module), "cuda")
    calls = [(torch.randn(1 + i % 3, 4), i % 2, i % 5 == 0) for i in range(150)]
    results = [model(x.cuda() if i % 4 else x, *rest) for i, (x, *rest) in enumerate(calls)]
    assert is_replayed(model)
    for call, result in zip(calls, results, strict=True):
        torch.testing.assert_close(result, module(*call), check_device=False)
    assert not is_replayed(jitney.load(bare(module), "cuda", optimize=False))


def test_many_models_threads_and_streams(bare):
    modules = [nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))) for _ in range(6)]
    models = [jitney.load(bare(module), "cuda") for module in modules]

    def call(i):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(1 + i % 2, 256)
            torch.rand(1, device="cuda")
            return x, models[i % 7 % 6](x).cpu()

    with ThreadPoolExecutor(8) as pool:
        for i, (x, y) in enumerate(pool.map(call, range(1500))):
            torch.testing.assert_close(y, modules[i % 7 % 6](x))
    assert all(map(is_replayed, models))


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x - 1


class Selecting(nn.Module):
    def forward(self, x):
        return x[x > 0]


class ViaTheHost(nn.Module):
    def forward(self, x):
        return (x.cpu() * 2).to(x.device) + 1


def static_layer():
    return jitney.quantize(mlp(), 8, static=True, samples=[torch.randn(64, 4)])


@pytest.mark.parametrize("make", [Branching, Selecting, ViaTheHost, static_layer])
def test_what_depends_on_the_data_is_not_replayed(bare, make):
    module = make()
    model = jitney.load(bare(module), "cuda")
    for x in torch.randn(20, 2, 4):
        torch.testing.assert_close(model(x).cpu(), module(x))
    assert not is_replayed(model)
    # The failed recording has left the device in order.
    assert torch.rand(9, device="cuda").unique().numel() == 9
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def test_state_and_random_numbers_are_not_replayed(bare):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    counting, noisy = (jitney.load(bare(m), "cuda") for m in (Accumulator(), Noisy()))
    assert [counting(torch.ones(2))[0].item() for _ in range(9)] == [*range(1, 10)]
    assert len({noisy(torch.ones(1)).item() for _ in range(9)}) == 9


def test_a_model_can_be_part_of_the_users_own_graph(bare):
    module, x = mlp(), torch.randn(2, 4, device="cuda")
    model = jitney.load(bare(module), "cuda")
    for _ in range(5):
        model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y.cpu(), module(x.cpu()))


def test_graphs_outlive_torchs_caches(bare):
    module, x = nn.Linear(2048, 64), torch.randn(4, 2048)
    model = jitney.load(bare(module), "cuda")
    for _ in range(8):
        torch.testing.assert_close(model(x).cpu(), module(x))
        torch._C._cuda_clearCublasWorkspaces()  # As torch.compile does.
        torch.cuda.empty_cache()
    assert is_replayed(model)
