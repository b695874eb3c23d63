"""Hooks, long chains of branches, and how branches are found in ONNX files."""

import importlib.util

import jitney
import onnx
import pytest
import torch
from jitney._native import native
from support import Accumulator
from torch import Tensor, nn


def to_unit_range(module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] / 255


def shifted(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] - 0.5,)


def only_checks(module, inputs: tuple[Tensor]) -> None:
    assert inputs[0].size(0) < 9, "too many rows"


def clipped_if_large(module, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
    return output.clamp(max=0.1) if output.size(0) > 2 else None


def with_input(module, inputs: tuple[Tensor], output: Tensor) -> tuple[Tensor, Tensor]:
    return output * 2, inputs[0]


def test_the_root_modules_hooks_run(export):
    layer = nn.Linear(4, 3)
    for hook in (to_unit_range, only_checks, shifted):
        layer.register_forward_pre_hook(hook)
    layer.register_forward_hook(with_input)
    exported = export(layer, torch.rand(2, 4) * 255)
    for rows in (1, 5):
        exported.agrees(torch.rand(rows, 4) * 255)
    with pytest.raises(jitney.InputError, match="too many rows"):
        exported.model(torch.rand(9, 4))


def test_a_hook_that_returns_none_on_one_path_keeps_the_output():
    layer = nn.Linear(4, 3)
    layer.register_forward_hook(clipped_if_large)
    scripted = torch.jit.script(layer)
    (forward,) = native.find_methods(scripted._c, "")
    call = torch._C._create_function_from_graph("f", forward.graph)
    for x in (torch.randn(1, 4), torch.randn(5, 4)):
        torch.testing.assert_close(call(scripted._c, x), layer(x))


def test_a_submodules_method_exports_with_its_hooks_and_state(export):
    parent = nn.Module()
    parent.part = Accumulator()
    parent.part.register_forward_pre_hook(shifted)
    exported = export(parent, torch.ones(2), method="part.forward")
    for x in torch.rand(3, 2):
        torch.testing.assert_close(exported.model(x), exported.original.module.part(x))


def test_a_submodules_hooks_run(export):
    layer = nn.Linear(4, 3)
    layer.register_forward_pre_hook(to_unit_range)
    layer.register_forward_hook(with_input)
    export(nn.Sequential(nn.ReLU(), layer), torch.rand(2, 4)).agrees(torch.rand(3, 4) * 255)


@pytest.mark.parametrize(
    ("count", "action"),
    [(34, "y ="), (34, "return"), pytest.param(120, "return", marks=pytest.mark.full)],
)
def test_a_long_chain_of_elif(count, action, export, tmp_path):
    lines = ["def forward(self, x, n: int):"]
    for case in range(count):
        lines += [
            f"    {'el' * (case > 0)}if n == {case}:",
            f"        {action} x[{case % 2}] + {case}",
        ]
    lines += [
        "    else:",
        "        assert n > 0, 'negative'",
        "        y = x.sum(0)",
        "    return y",
    ]
    (tmp_path / "chain.py").write_text("\n".join(lines))
    spec = importlib.util.spec_from_file_location("chain", tmp_path / "chain.py")
    spec.loader.exec_module(chain := importlib.util.module_from_spec(spec))

    exported = export(chain.forward, torch.rand(2, 3), 1)
    onnx.checker.check_model(exported.path, full_check=True)
    for n in range(count + 1):
        exported.agrees(torch.rand(3, 5), n)
    # A branch that is not taken does not run, so it does not index the missing second row.
    exported.agrees(torch.rand(1, 5), 2)
    with pytest.raises(jitney.InputError, match="negative"):
        exported.model(torch.rand(2, 3), -1)


def test_state_that_is_reset_when_the_batch_changes(export):
    class Restarting(nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.rows = torch.tensor(0), 0

        def forward(self, x):
            if self.rows != 0 and self.rows != x.size(0):
                self.total = torch.tensor(0)
            self.total = x * 2 if self.total.dim() == 0 else torch.stack([self.total, x]).sum(0)
            self.rows = x.size(0)
            return (self.total.mean(1) - 12).sigmoid()

    exported = export(Restarting(), torch.randn(2, 3), dynamic={"x": {0: "batch"}})
    assert not exported.report.refusals
    for rows in (2, 2, 3, 3, 1):
        exported.agrees(torch.randn(rows, 3))


HEADER = '<ir_version: 8, opset_import: ["": 18, "local": 1]>'
FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'
SIGN = "top = ReduceMax<keepdims=0>({}) zero = Constant<value_float=0.0>() c = Greater(top, zero)"
CHOICE = """b = If(c) <then_branch = t () => (float[N, 2] p) { p = Identity(a) },
                       else_branch = e () => (float[N, 2] q) { q = Neg(a) }>"""
ON_DATA = f"{SIGN.format('a')} {CHOICE}"
ON_SIZES = f"n = Shape(a) f = Cast<to=1>(n) {SIGN.format('f')} {CHOICE}"
IN_A_LOOP = f"""n = Constant<value_int=2>() go = Cast<to=9>(n) start = Constant<value_float=1.0>()
    last, b = Loop(n, go, start, a) <body = l (int64 i, bool on, float seen, float[N, 2] z)
        => (bool more, float now, float[N, 2] w) {{
        more = Identity(on) now = ReduceMax<keepdims=0>(z) {SIGN.format("seen")}
        {CHOICE.replace("b = If", "w = If")} }}>"""
CUT = """top = ReduceMax<keepdims=0>(a) n = Cast<to=7>(top) one = Constant<value_ints=[1]>()
    end = Mul(n, one) start = Sub(one, one) b = Slice(a, start, end, one)"""


@pytest.mark.parametrize(
    ("body", "found"),
    [(ON_DATA, "onnx::If"), (IN_A_LOOP, "onnx::If"), (CUT, "onnx::Slice"), (ON_SIZES, "")],
    ids=["on data", "in a loop", "a slice", "on sizes"],
)
def test_a_branch_on_data_in_a_local_function_prevents_batching(body, found, tmp_path):
    text = f"""{HEADER} main (float[N, 2] x) => (float[N, M] y) {{ y = local.Outer(x) }}
        {FUNCTION} Outer (u) => (v) {{ v = local.Inner(u) }}
        {FUNCTION} Inner (a) => (b) {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    model = jitney.load(tmp_path / "m.onnx")
    assert model.info.data_branch == found
    with jitney.Batcher(model) as batcher:
        assert batcher.batches == (not found)
        assert found in batcher.reason


def test_a_refusal_that_depends_on_the_whole_batch_prevents_batching(export):
    def forward(self, x):
        assert x.max() > 0, "all dark"
        return x + 1

    assert export(forward, torch.rand(2, 3)).model.info.data_branch
