"""The rules that fuse nodes of the engine's graph. See formulas.py for the notation."""

from math import inf, nan

import pytest
from engine.formulas import Formula
from engine.plans import compiled_kernels

LINEAR = "F.linear(matrix, w(6, 6), w(6))"
CONVOLUTION = "F.conv2d(image, w(8, 8, 3, 3), None, 1, 1)"
PADDED = "F.conv2d(F.pad(image, [2, 0, 1, 3]), w(4, 8, 3, 3), None, 2, 1)"
SCORES = "q @ k.transpose(-1, -2)"
ERF_GELU = "{0} * 0.5 * (1 + torch.erf({0} / 1.4142135623730951))"
TANH_GELU = "0.5 * {0} * (1 + torch.tanh(0.7978845608028654 * ({0} + 0.044715 * {0} ** 3)))"
PLAIN_ATTENTION = ["matmul", "elementwise", "softmax", "matmul"]
MASKED_ATTENTION = ["elementwise", "attention"]  # A mask that fills becomes one that adds.


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"({LINEAR} * w(6) + 2) * -3", ["linear"]),
        (f"F.silu(matrix + {LINEAR})", ["linear"]),
        (f"{LINEAR}.unsqueeze(0).tanh()", ["linear"]),
        (f"{LINEAR} + {LINEAR}", ["linear", "linear"]),
        (f"{LINEAR}.relu() + matrix", ["linear", "elementwise"]),
        (f"({LINEAR} + matrix) * 2", ["linear", "elementwise"]),
        (f"{LINEAR} + row[:, None]", ["linear", "elementwise"]),
        (f"{LINEAR} * float('inf')", ["linear", "elementwise"]),
        (f"{LINEAR} + w(2, 1, 6)", ["linear", "elementwise"]),
        (f"(F.batch_norm({CONVOLUTION}, w(8), w(8).abs(), w(8)) + image).relu()", ["convolution"]),
        (f"{CONVOLUTION} * w(8, 1, 1) + w(1, 8, 1, 1)", ["convolution"]),
        # These weights have one value for each column, and there are as many columns as channels.
        ("F.conv1d(x[:, :, :4], w(4, 6, 1)) * w(4)", ["convolution", "elementwise"]),
        (PADDED, ["convolution"]),
        ("F.conv1d(F.pad(x, [1, 1], value=2.0), w(4, 6, 3))", ["convolution"]),
        ("F.conv1d(F.pad(x, [1, 1, 1, 0]), w(4, 7, 3))", ["convolution"]),
        ("F.conv1d(F.pad(x, [-1, 6]), w(4, 6, 2))", ["convolution"]),
        (f"({SCORES} / 3).softmax(-1) @ v", ["attention"]),
        (f"({SCORES} * -0.5 + row).softmax(-1) @ v", ["attention"]),
        (f"({SCORES}).masked_fill(mask[:, None], -1e38).softmax(-1) @ v", MASKED_ATTENTION),
        (f"({SCORES}).masked_fill(mask[:, None].mT, -1e38).softmax(-1) @ v", MASKED_ATTENTION),
        (f"({SCORES}).masked_fill(mask[:, None], float('-inf')).softmax(-1) @ v", MASKED_ATTENTION),
        ("(x @ y.mT).softmax(-1) @ y", ["attention"]),
        (f"(({SCORES} + row) * 2).softmax(-1) @ v", PLAIN_ATTENTION),
        (f"({SCORES}).masked_fill(band, -2.0).softmax(-1) @ v", PLAIN_ATTENTION),
        (f"({SCORES} / 3).softmax(-2) @ v", PLAIN_ATTENTION),
        ("(x * y + row).tanh() * column", ["elementwise"]),
        ("x * row.exp()", ["elementwise", "elementwise"]),
    ],
)
def test_what_is_fused(expression, expected, tmp_path):
    formula = Formula(expression, tmp_path)
    assert formula.compiled_kernels() == expected
    formula.assert_same_on([nan, inf, -inf])


def test_written_out_attention_gives_nan_for_a_query_that_sees_no_key(tmp_path):
    masked = f"({SCORES}).masked_fill(mask[:, None].mT, float('-inf'))"
    formula = Formula(f"{masked}.softmax(-1) @ v", tmp_path)
    *tensors, side = inputs = formula.inputs()
    nothing_hidden = [x if x.is_floating_point() else x & False for x in tensors]
    assert "attention" in compiled_kernels(formula.model, *nothing_hidden, side)
    formula.assert_same_answer(inputs)
    assert formula.model(*inputs)[1].isnan().any()


def after_a_layer(activation):
    """For tracing. The comprehension only gives the layer's result a name."""
    return f"[{activation.format('h')} for h in [{LINEAR}]][0]"


@pytest.mark.parametrize(
    ("activation", "is_known"),
    [
        ("{0} * {0}.sigmoid()", True),
        (ERF_GELU, True),
        ("0.5 * ((torch.erf({0} * 0.7071067811865476) + 1) * {0})", True),
        (TANH_GELU, True),
        ("{0} * ({0} * 1.702).sigmoid()", False),
        (ERF_GELU.replace("1.414", "1.424"), False),
        (ERF_GELU.replace("0.5", "0.6"), False),
        (TANH_GELU.replace("** 3", "** 2"), False),
    ],
)
def test_a_written_out_activation_joins_its_layer(activation, is_known, tmp_path):
    formula = Formula(after_a_layer(activation), tmp_path, traced=True)
    assert formula.compiled_kernels() == ["linear"] + ["elementwise"] * (not is_known)
    formula.assert_same_on([nan, inf, -1e4])


@pytest.mark.parametrize(
    ("rules", "expression"),
    [
        ("fold_padding", "F.conv1d(F.pad(x, [2, 1]), w(6, 1, 3), groups=6)"),
        ("match_attention", f"({SCORES}).softmax(-1) @ v"),
        ("match_activation", after_a_layer(ERF_GELU)),
        ("fuse_epilogue", f"{LINEAR}.relu()"),
        ("fuse_elementwise", "(x + y).relu()"),
        ("merge_shuffles", "y.flatten(1).unflatten(1, [2, -1]).mT.flatten(1).relu()"),
        ("fuse_epilogue,fuse_elementwise", f"{LINEAR}.relu() * 2"),
    ],
)
def test_a_rule_can_be_skipped(rules, expression, tmp_path, monkeypatch):
    def count_steps(skipped):
        monkeypatch.setenv("JITNEY_SKIP_RULES", skipped)
        formula = Formula(expression, tmp_path, traced=True)
        formula.compiled_kernels()
        return len(formula.model.explain(*formula.inputs()).steps)

    assert count_steps(rules) > count_steps("")
