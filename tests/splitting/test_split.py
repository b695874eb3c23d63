"""Splits models, and runs their stages in one process."""

import itertools
import json
import subprocess

import corpus
import jitney
import numpy as np
import pytest
import torch
from corpus.reference import assert_same
from hypothesis import given
from hypothesis import strategies as st
from jitney.splitting.balancing import balance
from support import JITNEY, Accumulator, run
from torch import Tensor, nn

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))

    def forward(self, x: Tensor, scale: float, mask: Tensor | None = None):
        y, rows = x, x.size(0)
        for layer in self.layers:
            y = layer(y).tanh()
        if mask is not None:
            y = y * mask
        return {"sum": (x + y * scale).view(rows, 8, 8), "last": y}


def test_skip_connections_cross_the_cuts(tmp_path):
    module = Skips().requires_grad_(False)
    jitney.save(module, tmp_path / "m.pt", (torch.randn(2, 64), 0.5))
    report = jitney.split(tmp_path / "m.pt", tmp_path / "out", 3, "size")
    assert [stage.weight_bytes for stage in report.stages] == [2 * 65 * 64 * 4] * 3
    assert (report.imbalance, report.obstacle) == (1, None)

    x = torch.randn(5, 64)
    whole = jitney.load(tmp_path / "out")
    assert list(whole(x, 3.0)) == ["sum", "last"]
    assert_same(whole(x, 3.0), module(x, 3.0))
    values = x, 3.0
    for stage in report.stages:  # Each is ordinary TorchScript.
        values = torch.jit.load(tmp_path / "out" / stage.file)(*values)
    assert_same(values[0], module(x, 3.0))
    with pytest.raises(jitney.InputError, match="mask"):
        whole(x, 3.0, mask=x)


@pytest.mark.parametrize("name", ["ViT", "Translator", "SpatialTransformer", "Siamese"])
@pytest.mark.parametrize("traced", [False, True])
def test_common_models_compose(name, traced, tmp_path):
    entry = next(entry for entry in corpus.ENTRIES if entry.name == name)
    example = entry.save(tmp_path / "m.pt", traced and entry.traceable)
    assert len(jitney.split(tmp_path / "m.pt", tmp_path / "out", 2, "time", example).stages) == 2
    original, stages, other = (
        jitney.load(tmp_path / "m.pt"),
        jitney.load(tmp_path / "out"),
        entry.inputs(3, 6),
    )
    assert_same(stages(*other), original(*other))


def test_a_submodules_method(bare, tmp_path):
    module, x = Skips().requires_grad_(False), torch.randn(2, 64)
    jitney.split(bare(module), tmp_path / "out", 1, "size", x, method="layers.2.forward")
    torch.testing.assert_close(jitney.load(tmp_path / "out")(x), module.layers[2](x))


@pytest.mark.filterwarnings("ignore")
def test_weights_inside_objects_go_into_the_stages(bare, tmp_path):
    layers = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))
    module, x = torch.ao.quantization.quantize_dynamic(layers), torch.randn(4, 32)
    jitney.split(bare(module), tmp_path / "out", 2, "time", x)
    assert_same(jitney.load(tmp_path / "out")(x), module(x))


class WritesThroughAView(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        y = self.a(x)
        half = y[:, :4]
        half.add_(self.c(self.b(x))[:, :4])
        return self.d(y)


def test_no_cut_parts_a_view_from_its_base_before_a_write(tmp_path):
    module, x = WritesThroughAView().requires_grad_(False), torch.randn(2, 8)
    jitney.save(module, tmp_path / "m.pt", x)
    jitney.split(tmp_path / "m.pt", tmp_path / "out", 2, "size")
    assert_same(jitney.load(tmp_path / "out")(x), module(x))


@given(st.lists(st.integers(1, 50), min_size=4, max_size=9), st.integers(1, 4))
def test_the_heaviest_stage_is_as_light_as_it_can_be(costs, stages):
    def heaviest(bounds):
        return max(sum(costs[begin:end]) for begin, end in itertools.pairwise(bounds))

    cuts = range(1, len(costs))
    best = min(heaviest([0, *c, len(costs)]) for c in itertools.combinations(cuts, stages - 1))
    bounds = balance(np.array(costs, float), dict.fromkeys(cuts, 1), stages)
    assert len(set(bounds)) == stages + 1
    assert heaviest(bounds) <= 1.02 * best


def test_the_command_names_the_layer_that_is_too_large(bare, tmp_path):
    path = bare(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 16), nn.Linear(16, 999)))
    command = *JITNEY, "split", path, tmp_path / "out", "--input", "float32:batch,4", "--by", "size"
    assert "aten::linear with weights of [999, 16] is 99%" in run(*command, "--stages", 2)
    assert len(json.loads(run(*command, "--stages", 3, "--json"))["stages"]) == 3
    done = subprocess.run([*command, "--stages", "4"], capture_output=True, text=True)
    assert (done.returncode, "at most 3 stages" in done.stderr) == (1, True)
    assert jitney.load(tmp_path / "out")(torch.ones(7, 4)).shape == (7, 999)


def test_state_and_a_foreign_stage_are_refused(tmp_path):
    jitney.save(Accumulator(), tmp_path / "m.pt", torch.ones(2))
    with pytest.raises(jitney.Error, match="cannot split a model with state"):
        jitney.split(tmp_path / "m.pt", tmp_path / "a", 1)
    for name in "ab":
        jitney.save(Skips(), tmp_path / "m.pt", (torch.randn(2, 64), 0.5))
        jitney.split(tmp_path / "m.pt", tmp_path / name, 2, "size")
    (tmp_path / "a/stage_1.pt").replace(tmp_path / "b/stage_1.pt")
    with pytest.raises(jitney.LoadError, match="does not belong with the other stages"):
        jitney.load(tmp_path / "b")


@pytest.mark.full
@pytest.mark.parametrize("name", ["ResNet-50", "distilgpt2"])
def test_pretrained_models_compose(name, tmp_path):
    import scaling

    path, example = scaling.saved(name, tmp_path)
    report = jitney.split(path, tmp_path / "out", 4, "size", example)
    assert report.imbalance <= 1.25 or "50257" in report.obstacle
    assert_same(jitney.load(tmp_path / "out")(*example), torch.jit.load(path)(*example))
