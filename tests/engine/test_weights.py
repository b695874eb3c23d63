"""The engine frees a weight once it has packed it, and must restore it whenever torch needs it."""

import copy

import jitney
import pytest
import torch
from corpus.reference import assert_same
from engine.formulas import Formula
from engine.plans import compiled_kernels, frozen, kernels, left_to_torch
from torch import nn

# One for each way of packing.
LAYERS = [
    "F.linear(x.mT, w(37, 6), w(37))",
    "x.mT @ w(6, 70)",
    "x.mT @ w(5, 6).t()",
    "F.conv1d(x, w(10, 3, 2), groups=2)",
    "F.conv1d(x, w(6, 1, 3), groups=6)",
    "F.conv3d(x[:, :, None, None], w(3, 6, 2, 3, 2), padding=1)",
    "F.conv_transpose1d(x, w(6, 5, 5), stride=2, groups=2)",
    "torch.gru_cell(x[:, :, 0], x[:, :, 1], w(18, 6), w(18, 6))",
]


@pytest.fixture
def layers(tmp_path):
    formula = Formula(", ".join(LAYERS), tmp_path)
    formula.compiled_kernels()
    return formula


def test_weights_return_for_autocast(layers):
    inputs = layers.inputs()
    with torch.autocast("cpu"):
        layers.assert_same_answer(inputs)
    layers.compiled_kernels()


def test_weights_return_for_the_check_of_a_new_form_of_call(layers):
    x, side = layers.inputs()
    strided = x.mT.contiguous().mT
    layers.assert_same_answer([strided, side])
    assert "gru" in compiled_kernels(layers.model, strided, side)


def test_weights_return_for_an_empty_batch(layers):
    layers.assert_same_answer(layers.inputs((0, 5)))
    layers.compiled_kernels()


def test_weights_return_for_a_call_that_fails(layers):
    with pytest.raises(jitney.InputError, match="cannot be multiplied"):
        layers.model(torch.randn(2, 7, 5), torch.randn(1, 2))
    layers.compiled_kernels()


def test_copies_and_streams_outlive_the_model(layers):
    inputs = layers.inputs((3, 7))
    twins = copy.deepcopy(layers.model), layers.model.stream()
    del layers.model
    for twin in twins:
        assert_same(twin(*inputs), layers.original(*inputs))
        assert "gru" in compiled_kernels(twin, *inputs)


def test_weights_return_for_attention_that_is_not_finite(tmp_path):
    attention = "F.scaled_dot_product_attention(q, k, v) @ w(7, 3)"
    formula = Formula(", ".join([*LAYERS, attention]), tmp_path)
    for _ in range(2):
        formula.compiled_kernels()
        inputs = formula.inputs()
        inputs[1][0, 1, 2, 3] = torch.inf
        formula.assert_same_answer(inputs)
        assert "not finite" in left_to_torch(formula.model, *inputs)["aten::linear"]


@pytest.mark.parametrize("index", [5, -1, 2**40])
def test_weights_return_for_an_index_out_of_range(index, tmp_path):
    formula = Formula("F.embedding(ids, w(5, 6)) @ w(6, 3)", tmp_path)
    formula.compiled_kernels()
    ids, side = formula.inputs()
    ids[1, 2, 3] = index
    with pytest.raises(jitney.InputError, match="index out of range"):
        formula.model(ids, side)
    formula.compiled_kernels()


def test_weights_return_at_a_size_that_the_engine_refuses(tmp_path):
    # The rank follows the batch size here, and the engine takes at most eight dimensions.
    formula = Formula("F.linear(x.mT.reshape([1] * (x.size(0) * 3) + [-1, 6]), w(9, 6))", tmp_path)
    formula.compiled_kernels()
    inputs = formula.inputs((5, 5))
    formula.assert_same_answer(inputs)
    assert "aten::linear" in left_to_torch(formula.model, *inputs)
    formula.compiled_kernels()


class ReusesAWeight(nn.Module):
    """Only a batch of more than two rows reads the weight a second time."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        y, weight = self.layer(x), self.layer.weight
        if x.size(0) == 3:
            y = y + weight[: x.size(0)]
        elif x.size(0) == 4:
            y = y * weight
        elif x.size(0) == 5:
            y = y @ weight
        elif x.size(0) == 6:
            y = y + weight[x.argmax(1)]
        elif x.size(0) == 7:
            y = y @ weight[:, 1:3]
        elif x.size(0) == 8:
            y = weight
        return y


@pytest.mark.parametrize("rows", range(3, 9))
def test_a_packed_weight_can_be_read_in_other_ways_later(rows, loaded):
    module = frozen(ReusesAWeight())
    model = loaded(module)
    for x in (torch.randn(2, 4), torch.randn(rows, 4), torch.randn(1, 4), torch.randn(rows, 4)):
        assert_same(model(x), module(x))
    assert kernels(model, x[:2]) == ["linear"]


def test_an_embedding_may_share_its_table_with_a_layer(loaded):
    module = frozen(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)))
    module[1].weight = module[0].weight
    model = loaded(module)
    for ids in (torch.randint(9, (2, 3)), torch.randint(9, (1, 5))):
        assert_same(model(ids), module(ids))
        assert compiled_kernels(model, ids) == ["embedding", "linear"]
