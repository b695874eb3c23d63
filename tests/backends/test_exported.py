"""torch.export programs on the engine, and in the tools that rewrite a model."""

import jitney
import jitney_engine
import pytest
import torch
from corpus.reference import LOSSY_TOLERANCE, assert_same, relative_error
from engine.plans import left_to_torch
from support import command, mlp
from torch import nn
from torch.export import Dim, export

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def saved(tmp_path):
    def save(program):
        torch.export.save(program, tmp_path / "m.pt2")
        return tmp_path / "m.pt2"

    return save


def on_the_engine(path):
    model = jitney.load(path)
    assert model.info.format == "torch.export"
    assert any("given to the engine" in line for line in model.info.optimizations), (
        model.info.optimizations
    )
    return model


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.GroupNorm(2, 16), nn.Dropout()),
        )
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 5)

    def forward(self, x):
        tokens = self.norm(self.image(x).flatten(2).transpose(1, 2))
        scores = self.head(tokens).masked_fill(tokens[..., :1] > 9, float("-inf"))
        return {"scores": scores.softmax(-1), "mean": tokens.sum(1) / tokens.size(1)}


@pytest.mark.parametrize("decomposed", [False, True])
def test_the_engine_runs_all_of_it_at_any_size(decomposed, saved):
    module, x = Network().eval().requires_grad_(False), torch.randn(2, 3, 12, 14)
    program = export(module, (x,), dynamic_shapes=[{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}])
    model = on_the_engine(saved(program.run_decompositions() if decomposed else program))
    for x in (torch.randn(2, 3, 12, 14), torch.randn(5, 3, 21, 14)):
        assert_same(model(x), module(x))
        assert list(left_to_torch(model, x)) == ["prim::DictConstruct"]


class Constrained(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x, pair, flag=True):
        first, second = pair
        halves = first.view(-1, 2, 4).sum(1) if first.size(0) % 2 == 0 else first
        return [self.layer(x)[: second["y"].size(0) - 1], halves if flag else -halves], None


def test_its_constraints_hold(saved):
    def inputs(rows, more, even):
        return torch.randn(rows, 4), (torch.randn(even, 4), {"y": torch.randn(more)}), True

    rows, module = Dim("rows", min=3, max=9), Constrained()
    shapes = [{0: rows}, ({0: Dim.AUTO}, {"y": {0: rows + 1}}), None]
    model = on_the_engine(saved(export(module, inputs(4, 5, 6), dynamic_shapes=shapes)))
    assert_same(model(*(fine := inputs(9, 10, 12))), module(*fine))
    for wrong, message in [
        (inputs(10, 11, 6), r"x.size\(\)\[0\] <= 9"),
        (inputs(2, 3, 6), r"x.size\(\)\[0\] >= 3"),
        (inputs(4, 7, 6), r"pair.1.y.size\(\)\[0\]"),
        (inputs(4, 5, 7), r"pair.0.size\(\)\[0\] % 2"),
        ((*fine[:2], False), "'flag' was fixed at True"),
    ]:
        with pytest.raises(jitney.InputError, match=message):
            model(*wrong)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 4).requires_grad_(False), nn.Buffer(torch.zeros(()))

    def forward(self, x, turns):
        with torch.no_grad():
            self.calls += 1
        y = torch.cond(x.sum() > 0, lambda x: self.layer(x), lambda x: x.cos(), (x,))
        step = lambda i, y: (i + 1, self.layer(y).tanh())  # noqa: E731
        _, y = torch.while_loop(lambda i, y: i < turns, step, (torch.zeros_like(turns), y))
        return y * self.calls


def test_branches_loops_and_state(saved, tmp_path):
    module, x = Flow(), torch.rand(2, 4)
    path = saved(export(module, (x, torch.tensor(2))))
    jitney.compile(path, tmp_path / "m.jitney")
    model, alone = on_the_engine(path), jitney_engine.load(tmp_path / "m.jitney")
    assert model.info.state == ["calls"]
    for calls, (x, turns) in enumerate([(x, 0), (-x, 3), (x, 1)], 1):  # noqa: B020
        expected = module.layer(x) if x.sum() > 0 else x.cos()
        for _ in range(turns):
            expected = module.layer(expected).tanh()
        assert_same(model(x, torch.tensor(turns)), expected * calls)
        assert_same(torch.from_numpy(alone(x, turns)), expected * calls)


class Casts(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu"):
            return (x @ x).float()


def test_what_torchscript_cannot_say_stays_with_torch(saved, tmp_path):
    path = saved(export(Casts(), (x := torch.randn(3, 3),)))
    model = jitney.load(path)
    assert "wrap_with_autocast" in model.info.optimizations[0]
    assert_same(model(x), Casts()(x))
    with pytest.raises(jitney.Error, match=r"cannot export .* wrap_with_autocast"):
        jitney.export_onnx(path, tmp_path / "m.onnx")


def test_the_tools_take_a_program_or_its_file(saved, tmp_path):
    module, x = mlp().requires_grad_(False), torch.randn(5, 4)
    program = export(module, (x[:2],), dynamic_shapes=[{0: Dim("rows")}])
    path = saved(program)
    for verb, name, *options in [
        ("export", "m.onnx"),
        ("compile", "m.jitney"),
        ("quantize", "8.pt", "--bits", 8),
    ]:
        assert command(verb, path, tmp_path / name, *options).exit_code == 0
        assert relative_error(jitney.load(tmp_path / name)(x), module(x)) < LOSSY_TOLERANCE
    packed, report = jitney.quantization.quantize_with_report(program, 8)
    assert [layer.name for layer in report.layers] == ["0", "2"]
    assert relative_error(packed(x), module(x)) < LOSSY_TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("form", ["module", "file"])
def test_optimize_takes_a_module_or_a_program(form, saved, tmp_path):
    module, x = mlp().requires_grad_(False), torch.randn(2, 4)
    source = module if form == "module" else saved(export(module, (x,)))
    for _ in range(2):
        jitney.optimize(source, tmp_path / "fast", x, skip=["aot", "onnx"])
    assert_same(jitney.load(tmp_path / "fast", allow_native_code=False)(x), module(x))
