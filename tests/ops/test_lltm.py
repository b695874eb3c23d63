import math

import jitney
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

lltm, lltm_sequence = torch.ops.jitney.lltm, torch.ops.jitney.lltm_sequence


def reference_cell(x, weight, bias, h, c):
    i, o, g = F.linear(torch.cat([h, x], 1), weight, bias.flatten()).chunk(3, 1)
    c = c + F.elu(g) * i.sigmoid()
    return c.tanh() * o.sigmoid(), c


def reference_sequence(xs, weight, bias, h, c):
    hs = []
    for x in xs:
        h, c = reference_cell(x, weight, bias, h, c)
        hs.append(h)
    return torch.stack(hs), h, c


def arguments(steps, batch, features, state, dtype=torch.float32):
    tensors = [
        torch.randn(steps, batch, features),
        torch.randn(3 * state, state + features) / math.sqrt(state + features),
        torch.randn(3 * state),
        torch.randn(batch, state),
        torch.randn(batch, state),
    ]
    return [tensor.to(dtype).requires_grad_() for tensor in tensors]


def assert_same_with_gradients(ours, plain, given):
    """Float32 against plain PyTorch in float64, to 2e-5 of each tensor's largest value."""
    wide = [tensor.detach().double().requires_grad_() for tensor in given]
    actual, expected = ours(*given), plain(*wide)
    incoming = [torch.randn_like(result) for result in actual]
    actual += torch.autograd.grad(actual, given, incoming)
    expected += torch.autograd.grad(expected, wide, [g.double() for g in incoming])
    for a, e in zip(actual, expected, strict=True):
        torch.testing.assert_close(a.double(), e, rtol=0, atol=2e-5 * max(1, e.abs().max().item()))


@given(st.integers(1, 12), st.integers(1, 40), st.integers(1, 40), st.integers(1, 70))
@settings(max_examples=60)
def test_random_sizes_match_plain_pytorch(steps, batch, features, state):
    torch.manual_seed(0)
    xs, *rest = arguments(steps, batch, features, state)
    assert_same_with_gradients(lltm_sequence, reference_sequence, [xs, *rest])
    assert_same_with_gradients(lltm, reference_cell, [xs[0], *rest])


@pytest.mark.parametrize(
    "sizes", [(20, 16, 32, 128), (40, 1, 32, 128), (9, 5, 300, 400), (3, 2, 8, 256)]
)
def test_sizes_that_use_threads_match_plain_pytorch(sizes):
    xs, *rest = arguments(*sizes)
    assert_same_with_gradients(lltm_sequence, reference_sequence, [xs, *rest])
    assert_same_with_gradients(lltm, reference_cell, [xs[0], *rest])


def test_gradcheck_with_either_bias_shape():
    xs, weight, bias, h, c = arguments(3, 2, 4, 5, torch.float64)
    assert torch.autograd.gradcheck(lltm_sequence, (xs, weight, bias, h, c))
    assert torch.autograd.gradcheck(lltm, (xs[0], weight, bias[None], h, c))


def test_results_do_not_depend_on_strides():
    dense = arguments(9, 6, 7, 10)
    strided = [t.transpose(0, -1).contiguous().transpose(0, -1) for t in dense]
    batch_first = dense[0].transpose(0, 1).contiguous().transpose(0, 1)
    for other in (strided, [batch_first, *dense[1:]]):
        torch.testing.assert_close(lltm_sequence(*other), lltm_sequence(*dense), rtol=0, atol=0)


def test_gates_are_accurate_from_tiny_to_saturated():
    z = torch.cat([torch.logspace(-20, 30, 3000), -torch.logspace(-20, 30, 3000)]).unsqueeze(1)
    weight, zeros = torch.tensor([[0.0, 1.0]] * 3), torch.zeros(len(z), 1)
    given = z, weight, torch.zeros(3), zeros, zeros
    expected = reference_cell(*[tensor.double() for tensor in given])
    for actual, wanted in zip(lltm(*given), expected, strict=True):
        torch.testing.assert_close(actual.double(), wanted, rtol=2e-6, atol=1e-30)


def test_a_nan_stays_in_its_own_sample():
    xs, *rest = [tensor.detach() for tensor in arguments(12, 5, 3, 20)]
    clean = lltm_sequence(xs, *rest)[0]
    xs[0, 2, 1] = math.nan
    hs = lltm_sequence(xs, *rest)[0]
    assert hs[:, 2].isnan().all()
    assert torch.equal(hs[:, [0, 1, 3, 4]], clean[:, [0, 1, 3, 4]])


def test_no_steps_and_no_samples():
    xs, weight, bias, h, c = arguments(0, 2, 3, 4)
    hs, last_h, last_c = lltm_sequence(xs, weight, bias, h, c)
    assert hs.shape == (0, 2, 4)
    torch.testing.assert_close((last_h, last_c), (h, c))
    grad_h, grad_weight = torch.autograd.grad(last_h.sum(), (h, weight))
    assert (grad_h == 1).all()
    assert (grad_weight == 0).all()
    assert lltm_sequence(*arguments(3, 0, 3, 4))[0].shape == (3, 0, 4)


def test_a_write_to_the_weights_is_seen_by_the_next_call():
    given = arguments(20, 4, 3, 8)
    lltm_sequence(*given)
    given[1].data.mul_(-2)
    torch.testing.assert_close(
        lltm_sequence(*given), reference_sequence(*given), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_float32_rounded_once(dtype):
    given = arguments(6, 3, 5, 9, dtype)
    expected = lltm_sequence(*[tensor.float() for tensor in given])
    actual = lltm_sequence(*given)
    assert all(torch.equal(a, e.to(dtype)) for a, e in zip(actual, expected, strict=True))
    assert torch.autograd.grad(actual[0].sum(), given[1])[0].dtype == dtype


def test_autocast_runs_in_float32_after_a_16_bit_layer():
    front, layer = torch.nn.Linear(3, 5), jitney.nn.LLTM(5, 4)
    with torch.autocast("cpu"):
        features = front(torch.randn(6, 2, 3))
        output = layer(features)[0]
    assert features.dtype == torch.bfloat16
    assert torch.equal(output, layer(features.float())[0])
    output.sum().backward()
    assert front.weight.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.ones(2, 3), r"expected \[steps, batch, features\]; lltm takes a single step"),
        (0, torch.ones(5, 2, 3).long(), "input has dtype int64; convert"),
        (1, torch.ones(12, 8), r"weight has shape \[12, 8\], expected \[12, 7\]"),
        (1, torch.ones(12, 7).double(), "weight has dtype float64 and input has float32"),
        (2, torch.ones(2, 12), r"expected \[12\] or \[1, 12\]"),
        (3, torch.ones(3, 4), r"h has shape \[3, 4\], expected \[2, state\]"),
        (4, torch.ones(2, 5), r"c has shape \[2, 5\]"),
    ],
)
def test_bad_arguments_are_named(index, value, message):
    given = arguments(5, 2, 3, 4)
    given[index] = value
    with pytest.raises(RuntimeError, match=message):
        lltm_sequence(*given)


class TestCell:
    @pytest.mark.parametrize("bias_shape", [(12,), (1, 12)])
    def test_loads_the_tutorials_checkpoints(self, bias_shape):
        checkpoint = {"0.weights": torch.randn(12, 7), "0.bias": torch.randn(bias_shape)}
        model = torch.nn.Sequential(jitney.nn.LLTMCell(3, 4))
        model.load_state_dict(checkpoint)
        x, h, c = torch.randn(2, 3), torch.randn(2, 4), torch.randn(2, 4)
        expected = reference_cell(x, *checkpoint.values(), h, c)
        torch.testing.assert_close(model[0](x, (h, c)), expected)
        assert checkpoint["0.bias"].shape == bias_shape

    def test_starts_from_zeros_when_scripted(self):
        cell, x, zeros = jitney.nn.LLTMCell(3, 4), torch.randn(2, 3), torch.zeros(2, 4)
        expected = reference_cell(x, cell.weights, cell.bias, zeros, zeros)
        torch.testing.assert_close(torch.jit.script(cell)(x), expected)


def reference_layers(layer, x, h, c):
    """Runs every layer on one unpadded sample of shape [steps, 1, features]."""
    cells, last = iter(enumerate(layer.cells)), []
    for _ in range(layer.num_layers):
        outputs = []
        for flip in [[], [0]][: 1 + layer.bidirectional]:
            i, cell = next(cells)
            hs, *state = reference_sequence(x.flip(flip), cell.weights, cell.bias, h[i], c[i])
            outputs.append(hs.flip(flip))
            last.append(state)
        x = torch.cat(outputs, 2)
    return x, *map(torch.stack, zip(*last, strict=True))


class TestLayers:
    @pytest.mark.parametrize("scripted", [False, True])
    @pytest.mark.parametrize("bidirectional", [False, True])
    def test_each_sample_gets_its_unpadded_answer_and_gradient(self, bidirectional, scripted):
        layer = jitney.nn.LLTM(3, 5, 2, batch_first=True, bidirectional=bidirectional)
        x, lengths = torch.randn(4, 6, 3), torch.tensor([6, 1, 4, 0])
        x[2, 4:] = math.nan
        h, c = torch.randn(2, len(layer.cells), 4, 5)
        output, (last_h, last_c) = (torch.jit.script(layer) if scripted else layer)(
            x, (h, c), lengths
        )
        loss = 0
        for b, length in enumerate(lengths[:3]):
            expected = reference_layers(layer, x[b, :length, None], h[:, [b]], c[:, [b]])
            actual = output[b, :length, None], last_h[:, [b]], last_c[:, [b]]
            torch.testing.assert_close(actual, expected)
            assert (output[b, length:] == 0).all()
            loss += sum(part.sum() for part in expected)
        torch.testing.assert_close((last_h[:, 3], last_c[:, 3]), (h[:, 3], c[:, 3]))
        parameters = list(layer.parameters())
        torch.testing.assert_close(
            torch.autograd.grad(output.sum() + last_h.sum() + last_c.sum(), parameters),
            torch.autograd.grad(loss, parameters),
        )

    def test_without_lengths_or_state_every_step_counts_from_zeros(self):
        layer, x = jitney.nn.LLTM(3, 5, 2, bias=False, bidirectional=True), torch.randn(7, 1, 3)
        output, state = layer(x)
        torch.testing.assert_close(
            (output, *state), reference_layers(layer, x, *torch.zeros(2, 4, 1, 5))
        )
        assert all(name.endswith("weights") for name in layer.state_dict())

    @pytest.mark.parametrize("shape", [(7, 2, 3), (7, 3)])
    @pytest.mark.parametrize("batch_first", [False, True])
    def test_shapes_are_those_of_lstm(self, batch_first, shape):
        settings, x = (3, 5, 2, True, batch_first, 0.0, True), torch.randn(shape)
        expected, state = torch.nn.LSTM(*settings)(x)
        output, (h, c) = jitney.nn.LLTM(*settings)(x, state)
        assert (output.shape, h.shape, c.shape) == (expected.shape, state[0].shape, state[1].shape)

    def test_dropout_acts_between_layers_and_only_in_training(self):
        layer, (x, y) = jitney.nn.LLTM(3, 5, 2, dropout=1.0), torch.randn(2, 7, 2, 3)
        assert torch.equal(layer(x)[0], layer(y)[0])
        assert (layer(x)[0] != 0).all()
        assert not torch.equal(layer.eval()(x)[0], layer(y)[0])

    def test_bad_lengths_and_states_are_named(self):
        layer, x = jitney.nn.LLTM(3, 5), torch.randn(7, 2, 3)
        with pytest.raises(RuntimeError, match="between 0 and the number of steps"):
            layer(x, lengths=[8, 1])
        with pytest.raises(ValueError, match="one integer for each sample"):
            layer(x, lengths=[1])
        with pytest.raises(ValueError, match=r"expected \[1, 2, 5\]"):
            layer(x, (torch.zeros(2, 5), torch.zeros(2, 5)))
