"""Networks whose results are too large for any processor's L2 cache, and so run in tiles."""

import jitney
import pytest
import torch
from corpus.reference import assert_same
from engine.plans import compiled_kernels, frozen
from torch import nn


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Conv2d(48, 48, 1)

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.near, self.far = nn.Conv2d(24, 16, 3, 1, 1), nn.Conv2d(48, 32, 3, 1, 3, 3, groups=16)

    def forward(self, x):
        return torch.cat([self.near(x.chunk(2, 1)[1]), self.far(x)], 1) + x


class NormsChannels(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


MIDDLES = {
    "depthwise": lambda: [nn.Conv2d(48, 48, 5, 2, 2, groups=48), nn.SiLU()],
    "padded": lambda: [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(48, 48, 3, 2, groups=48)],
    "winograd": lambda: [nn.Conv2d(48, 48, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)],
    "resized": lambda: [nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")],
    "reflected": lambda: [nn.Conv2d(48, 48, 3, 1, 1, groups=48, padding_mode="reflect")],
    "transposed": lambda: [nn.MaxPool2d(2), nn.ConvTranspose2d(48, 48, 2, 2)],
    "excited": lambda: [Excited()],
    "forked": lambda: [Forked()],
    "normed": lambda: [NormsChannels(48)],
}


@pytest.fixture
def few_threads():
    """Together, the caches of many threads would hold everything."""
    budget, threads = jitney.thread_budget(), torch.get_num_threads()
    jitney.set_thread_budget(2)
    torch.set_num_threads(2)
    yield
    jitney.set_thread_budget(budget)
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("few_threads")
@pytest.mark.parametrize("middle", MIDDLES)
def test_tiles_give_the_answer_of_the_whole(middle, loaded):
    layers = nn.Conv2d(3, 48, 1), nn.ReLU6(), *MIDDLES[middle](), nn.Conv2d(48, 4, 1)
    module = frozen(nn.Sequential(*layers))
    small = torch.randn(1, 3, 8, 8)
    model = loaded(torch.jit.trace(module, small))
    steps = len(compiled_kernels(model, small))
    for sizes in [(1, 3, 301, 190), (2, 3, 150, 160), (37, 3, 40, 36)]:
        x = torch.randn(sizes)
        assert_same(model(x), module(x))
    assert len(compiled_kernels(model, x)) > steps
