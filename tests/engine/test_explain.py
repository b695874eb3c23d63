"""`Model.explain`, `jitney inspect --plan` and `jitney bench --profile`."""

import json

import jitney
import pytest
import torch
from click.testing import CliRunner
from corpus.reference import assert_same
from engine.plans import frozen
from jitney_cli.main import cli
from support import mlp
from torch import nn


class PartlyCompiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.layer = nn.Conv2d(3, 8, 1), nn.Linear(5, 2)

    def forward(self, x, scale: int = 1):
        y = self.conv(x).relu().cumsum(1)
        return self.layer(y) * scale


def command(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_explain_describes_each_step(loaded):
    plan = loaded(PartlyCompiled()).explain(torch.randn(2, 3, 4, 5), scale=2)
    convolution, cumsum, linear = (step for step in plan.steps if step.kernel != "copy")
    assert [
        (s.kernel, s.operator, s.reason, tuple(s.shape)) for s in (convolution, cumsum, linear)
    ] == [
        ("convolution", "aten::conv2d", None, (2, 8, 4, 5)),
        (None, "aten::cumsum", "the engine has no such operator", (2, 8, 4, 5)),
        ("linear", "aten::linear", None, (2, 8, 4, 2)),
    ]
    assert convolution.layout != cumsum.layout == linear.layout
    assert cumsum.source.startswith("test_explain.py:")
    assert all(step.seconds > 0 for step in plan.steps)
    total = sum(step.seconds for step in plan.steps)
    assert plan.engine_share == pytest.approx(1 - cumsum.seconds / total)
    for part in ("convolution", "aten::cumsum", cumsum.reason):
        assert part in str(plan)


def test_the_share_of_a_model_that_runs_wholly_on_one_side(bare):
    path, x = bare(mlp()), torch.randn(2, 4)
    assert jitney.load(path).explain(x).engine_share == 1
    assert jitney.load(path, optimize=False).explain(x).engine_share == 0
    assert jitney.load(bare(nn.ReLU())).explain(x).engine_share == 0


def test_explain_raises_what_the_call_would(loaded):
    with pytest.raises(jitney.InputError, match="cannot be multiplied"):
        loaded(mlp()).explain(torch.randn(2, 5))


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(4, 4), nn.Buffer(torch.zeros(4))

    def forward(self, x):
        self.total += self.layer(x)
        return self.total * 1


def test_explain_leaves_the_state_as_it_was(loaded):
    module, x = frozen(Sums()), torch.randn(4)
    model = loaded(module)
    for _ in range(3):
        assert "linear" in [step.kernel for step in model.explain(x).steps]
        assert_same(model(x), module(x))


def test_inspect_shows_the_plan_for_the_stored_example(tmp_path):
    path = tmp_path / "m.pt"
    jitney.save(frozen(PartlyCompiled()), path, torch.randn(2, 3, 4, 5))
    assert "no such operator" not in command("inspect", path)
    shown = command("inspect", path, "--plan")
    assert "convolution" in shown
    assert "the engine has no such operator" in shown


def test_inspect_lists_the_plan_for_a_given_input(bare):
    rows = json.dumps(torch.randn(7, 4).tolist())
    shown = command("inspect", bare(mlp()), "--plan", "--input", rows, "--json")
    steps = [(s["kernel"], s["operator"], s["shape"]) for s in json.loads(shown)["plan"]]
    assert steps == [("linear", "aten::linear", [7, 8]), ("linear", "aten::linear", [7, 3])]


def test_a_profile_lists_the_engines_kernels(tmp_path):
    path = tmp_path / "m.pt"
    jitney.save(frozen(PartlyCompiled()), path, torch.randn(2, 3, 4, 5))
    shown = command("bench", path, "--profile", "--duration", "0.1", "--warm-up", "0")
    assert "convolution" in shown
    assert "cumsum" in shown
    assert "aten::conv" not in shown
