"""An exported file gives the original's answer or refuses the input."""

import enum
import json
import subprocess

import jitney
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from jitney.export import registry
from jitney.export.graph import serializing
from support import JITNEY, Accumulator, Mixed, mixed_arguments, mlp, run
from torch import Tensor, nn


class Mode(enum.Enum):
    PLAIN, DOUBLED = 1, 2


class Box:
    def __init__(self, x: Tensor):
        self.x = x


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.mode = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]), Mode.DOUBLED

    def forward(self, x):
        layer: Layer = self.layers[int(x.sum(0).argmax())]
        box = Box(layer.forward(x))
        if self.mode == Mode.DOUBLED:
            box.x = box.x * 2
        return box.x


def operators_of(path):
    return {name.removeprefix("onnx::") for name in jitney.load(path).info.operators}


def test_attention_runs_at_another_length_and_at_one(export):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    exported = export(Attend(), torch.randn(18, 1, 8))
    for shape in [(12, 1, 8), (1, 3, 8)]:
        exported.agrees(torch.randn(shape))


def test_branches_and_loops_become_if_and_loop_and_scalars_inputs(export):
    def forward(self, x, turns: int, scale: float, flip: bool):
        if x.max() > 100:
            x = x / 255
        for turn in range(turns):
            x = x * scale + turn
        return -x if flip else x

    exported = export(forward, torch.rand(2, 3), 2, 0.5, False)
    assert {"If", "Loop"} <= operators_of(exported.path)
    assert not exported.report.untested_branches
    inputs = onnxruntime.InferenceSession(exported.path).get_inputs()
    assert [(x.name, x.shape) for x in inputs[1:]] == [("turns", []), ("scale", []), ("flip", [])]
    exported.agrees(torch.rand(4, 1) * 900, 7, -1.5, True)
    exported.agrees(torch.rand(1, 1), 0, 3.0, False)


def test_a_branch_on_a_size_that_no_probe_reaches_is_kept_and_reported(export):
    def forward(self, x):
        return x.mean(0) if x.size(0) > 5000 else x.sum(0)

    exported = export(forward, torch.rand(2, 3))
    assert "if of prim::If (test_rule.py:" in exported.report.untested_branches[0]
    exported.agrees(torch.rand(5001, 3))


def test_the_models_own_errors_refuse_in_a_stock_runtime_too(export):
    def forward(self, x):
        assert x.size(0) <= 4, "too many rows"
        return x + 1

    exported = export(forward, torch.rand(2, 3))
    with pytest.raises(jitney.InputError, match=r"raises an error: AssertionError: too many rows$"):
        exported.model(torch.rand(5, 3))
    with pytest.raises(Exception, match="too many rows"):
        onnxruntime.InferenceSession(exported.path).run(None, {"x": np.ones((5, 3), "f")})


def test_dimensions_of_one_name_must_agree_in_a_stock_runtime(export):
    def forward(self, a, b):
        return (a + b) / b.size(0)

    dynamic = {"a": {0: "n"}, "b": {0: "n"}}
    exported = export(forward, torch.rand(3), torch.rand(3), dynamic=dynamic)
    feed = {"a": np.ones(4, "f"), "b": np.ones(1, "f")}
    with pytest.raises(Exception, match="n must have the same size"):
        onnxruntime.InferenceSession(exported.path).run(None, feed)


def test_a_dimension_that_cannot_stay_free_is_fixed_and_reported(export):
    def forward(self, x):
        return [row.sum() for row in x.unbind(1)]

    exported = export(forward, torch.rand(2, 3))
    assert exported.report.free_dimensions == ("batch",)
    assert list(exported.report.fixed_dimensions) == ["x_dim1"]
    assert onnxruntime.InferenceSession(exported.path).get_inputs()[0].shape == ["batch", 3]
    with pytest.raises(jitney.InputError, match="dimension 1 must be 3"):
        exported.model(torch.rand(2, 4))


def write_through_views(self, x):
    y = x.clone()
    row, corner = y[0], y.t()[1:, :1]
    y.diagonal().zero_()
    row += 1
    corner.mul_(3)
    y.chunk(2, 1)[1].neg_()
    return y, row, corner


def write_to_either(self, x):
    a, b = x.clone(), x + 1
    chosen = a if x.sum() > 0 else b
    chosen.mul_(2)
    return a, b


def keep_what_changes_later(self, x):
    h, seen = x[0].clone(), []
    for _ in range(3):
        h += 1
        seen.append(h)
    return torch.stack(seen)


def write_to_the_input(self, x):
    view = x.view(-1)
    x /= 255
    return view + 1


def change_rank_in_a_loop(self, x):
    total = torch.tensor(0.0)
    for row in range(x.size(0)):
        total = total + x[row]
    return total


def leave_a_loop_early(self, x):
    for row in range(x.size(0)):
        if x[row, 0] > 0.5:
            return x[row]
    return x.sum(0)


def divide_as_python_does(self, x):
    n = x.size(0) - 4
    return x // 0.3, x % -0.7, (x * 9).long() // 2, n // 3, n % 3, x.size(1) / 2


def fill_a_dict(self, x):
    parts = {"first": x[0]}
    for key in ["a", "b"]:
        parts[key] = x.sum(0) if key == "a" else x.amax(0)
    return parts


def fill_the_diagonal(self, x):
    return (x @ x.t()).fill_diagonal_(0.0)


def make_a_tensor_of_sizes(self, x):
    return x.sum() * torch.tensor([[x.size(0), 3], [1, x.size(1)]]), torch.tensor([0.5, 2.0])


def select_nothing(self, x):
    return x[x > 1e6].view(-1, 1).sum(0), x[x[:, 0] > 1e6].mean(0)


@pytest.mark.parametrize(
    "forward",
    [
        write_through_views,
        write_to_either,
        keep_what_changes_later,
        write_to_the_input,
        change_rank_in_a_loop,
        leave_a_loop_early,
        divide_as_python_does,
        fill_a_dict,
        fill_the_diagonal,
        make_a_tensor_of_sizes,
        select_nothing,
    ],
)
def test_torchscripts_meaning_is_kept(forward, export):
    exported = export(forward, torch.randn(3, 4))
    assert not exported.report.fixed_dimensions
    for shape in [(2, 2), (7, 5), (3, 4), (5, 9)]:
        x = torch.randn(shape)
        exported.agrees(x)
        exported.agrees(-x)


def test_nested_and_optional_values_flatten_in_order(export):
    exported = export(Mixed(), *mixed_arguments())
    session = onnxruntime.InferenceSession(exported.path)
    names = ["x", "pair.0", "pair.1", "more.0", "more.1", "named.a"]
    assert [value.name for value in session.get_inputs()] == names
    assert [value.name for value in session.get_overridable_initializers()] == ["scale", "negate"]
    assert [value.name for value in session.get_outputs()] == ["total", "sizes"]
    result = exported.agrees(*mixed_arguments(), scale=0.5, negate=True)
    assert (result.label, result.sizes) == ("héllo!", [2, 1])
    with pytest.raises(jitney.InputError, match="'label' was fixed at héllo"):
        exported.model(*mixed_arguments()[:-1], "other")
    with pytest.raises(jitney.InputError, match="'offset' was absent"):
        exported.model(*mixed_arguments(), offset=torch.ones(1))


def test_a_dict_goes_in_and_out_and_an_unused_input_remains(export):
    def forward(self, x: dict[str, Tensor], unused):
        return {"unused": x["a"]}

    exported = export(forward, {"a": torch.ones(2)}, torch.ones(1))
    assert [spec.name for spec in exported.model.signature.inputs] == ["x.a", "unused"]
    assert list(exported.agrees({"a": torch.rand(3)}, torch.ones(2))) == ["unused"]


def test_state_advances_in_streams_and_by_hand(export):
    exported = export(Accumulator(), torch.ones(2))
    assert exported.report.state == {"state.total": "next_state.total"}
    x, stream = torch.ones(2), exported.model.stream()
    assert [exported.agrees(x)[0].item() for _ in range(3)] == [1, 2, 3]
    assert stream(x)[0] == 1
    exported.model.reset()
    assert exported.model(x)[0] == 1
    feed = {"x": np.ones(2, "f"), "state.total": np.full(2, 5, "f")}
    assert onnxruntime.InferenceSession(exported.path).run(["next_state.total"], feed)[0][0] == 6


def test_a_buffer_and_a_list_that_take_each_input(export):
    class Recent(nn.Module):
        kept: list[Tensor]

        def __init__(self):
            super().__init__()
            self.ring, self.kept = nn.Buffer(torch.zeros(10)), []

        def forward(self, x):
            self.ring = torch.cat([self.ring, x])[-10:]
            self.kept.append(x)
            if len(self.kept) > 3:
                self.kept.pop(0)
            return self.ring, torch.stack(self.kept).sum(0)

    exported = export(Recent(), torch.rand(2))
    for _ in range(8):
        exported.agrees(torch.rand(2))


LIBRARY = torch.library.Library("export_test", "DEF")
for name in ("halve", "lacking", "wrongly", "decomposed"):
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, lambda x: x / 2, "CPU")


@pytest.fixture
def own_lowerings(monkeypatch):
    monkeypatch.setattr(registry, "_ENTRIES", registry._ENTRIES.copy())


def test_operators_without_a_lowering_are_listed_and_nothing_is_written(export, tmp_path):
    def forward(self, x):
        return torch.ops.export_test.lacking(x).erfinv()

    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(jitney.ExportError) as raised:
        export(forward, torch.rand(2))
    for part in ["export_test::lacking", "aten::erfinv", "test_rule.py:", "lacking(x).erfinv()"]:
        assert part in str(raised.value)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.pt"]
    assert (tmp_path / "model.onnx").read_text() == "old"


def test_users_lower_their_own_operators(export, own_lowerings):
    jitney.export.register_lowering("export_test::halve")(lambda g, x: g.op("Div", x, 2))

    @jitney.export.register_decomposition("export_test::decomposed")
    def halve(x: Tensor) -> Tensor:
        return x * 0.5

    def forward(self, x):
        return torch.ops.export_test.decomposed(torch.ops.export_test.halve(x))

    exported = export(forward, torch.rand(2))
    assert exported.report.routes["user"] == ["export_test::decomposed", "export_test::halve"]
    exported.agrees(torch.rand(5))


def test_a_wrong_lowering_is_named_or_passed_over(export, own_lowerings):
    def forward(self, x):
        return torch.ops.export_test.wrongly(x)

    jitney.export.register_lowering("export_test::wrongly")(lambda g, x: g.op("Abs", x) / 2)
    with pytest.raises(
        jitney.ExportError, match="export_test::wrongly: its lowering gives a different result"
    ):
        export(forward, torch.rand(2))

    jitney.export.register_lowering("aten::tanh.default")(lambda g, x: x)
    assert export(nn.Tanh(), torch.rand(2)).report.route == "onnxscript"


def test_a_model_that_draws_random_numbers_is_refused(export):
    def forward(self, x):
        return x + torch.randn_like(x)

    with pytest.raises(jitney.ExportError, match="aten::randn_like: it draws random numbers"):
        export(forward, torch.rand(2))


def test_a_loop_that_never_ends_on_made_up_values_does_not_hang_the_export(export):
    def forward(self, x):
        while x.sum() < 100:
            x = x * 2
        return x

    export(forward, torch.rand(3) + 1).agrees(torch.rand(5) + 0.1)


@pytest.mark.parametrize("opset", [14, 16, 17, 20, 23])
def test_other_opsets(opset, export):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")
    exported = export(torch.jit.script(layer.eval()), torch.randn(3, 2, 8), opset=opset)
    assert onnx.load(exported.path).opset_import[0].version == opset
    onnx.checker.check_model(exported.path, full_check=True)
    exported.agrees(torch.randn(5, 1, 8))


def test_heavy_weights_go_to_a_file_that_is_listed(export, monkeypatch, tmp_path):
    monkeypatch.setattr(serializing, "MAX_INLINE_BYTES", 1000)
    exported = export(nn.Linear(256, 256), torch.rand(1, 256), store_example=False)
    assert exported.report.files == (str(exported.path), f"{exported.path}.data")
    assert exported.path.stat().st_size < 4000
    exported.agrees(torch.rand(3, 256))


@pytest.mark.full
def test_one_parameter_of_more_than_2_gib(export):
    table = nn.Embedding(2**19 + 1, 1024, _weight=torch.ones(2**19 + 1, 1024))
    table.weight.data[-1] = 7
    exported = export(table, torch.tensor([1, 2]))
    assert len(exported.report.files) == 2
    assert exported.agrees(torch.tensor([2**19]))[0, 0] == 7


def test_a_module_and_a_stored_example_need_no_more(tmp_path):
    module, x = mlp(), torch.randn(5, 4)
    jitney.export_onnx(module, tmp_path / "a.onnx", x[:1])
    jitney.save(module, tmp_path / "b.pt", x[:1])
    jitney.export_onnx(tmp_path / "b.pt", tmp_path / "b.onnx")
    for name in ("a.onnx", "b.onnx"):
        torch.testing.assert_close(jitney.load(tmp_path / name)(x), module(x))


def test_the_command(bare, tmp_path):
    source, target = bare(mlp()), tmp_path / "m.onnx"
    failed = subprocess.run([*JITNEY, "export", source, target], capture_output=True, text=True)
    assert (failed.returncode, target.exists()) == (1, False)
    assert "--input" in failed.stderr
    report = json.loads(run(*JITNEY, "export", source, target, "--input", "float32:n,4", "--json"))
    assert (report["opset"], report["free_dimensions"]) == (18, ["n"])
    assert report["largest_error"] < 1e-3
    assert "output: float32[1, 3]" in run(*JITNEY, "run", target)


def test_a_module_chosen_by_the_data_an_enum_and_a_class(export):
    exported = export(Routed(), torch.tensor([[1.0, -2], [3, 1]]))
    assert not exported.report.refusals
    for first in (9.0, -9.0):
        exported.agrees(torch.tensor([[first, 1]]))
