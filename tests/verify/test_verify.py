"""The rules of the verifier, on values whose verdict is known."""

import jitney
import pytest
import torch
from jitney.verify.comparison import difference, measure_loss, relative_error
from jitney.verify.probes import Probes
from torch import Tensor, nn
from torch.nn import functional as F


def detections(rows=50):
    return torch.cat([320 + 50 * torch.randn(rows, 4), 0.1 + 0.9 * torch.rand(rows, 1)], 1)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.95])
@pytest.mark.parametrize("shape", [(400,), (100, 4), (1, 4, 10, 10)])
def test_a_masks_fill_widens_no_tolerance(share, shape):
    values, mask = torch.randn(shape), torch.rand(shape) < share
    expected, wrong = (x.masked_fill(mask, -1e9) for x in (values, values + 1e-2))
    assert difference(expected * (1 + 1e-6), expected) is None
    assert "is off by up to 0.01" in difference(wrong, expected)
    assert relative_error([wrong], [expected]) > 5e-3


def test_an_added_mask_widens_no_tolerance():
    values, mask = torch.randn(40, 40), -1e4 * (torch.rand(40, 40) < 0.8)
    assert difference(values + 5e-3 + mask, values + mask)


@pytest.mark.parametrize("axis", [0, 1])
def test_large_channels_hide_no_small_ones(axis):
    expected = detections()
    wrong = expected * torch.tensor([1, 1, 1, 1, 1.36])
    slightly = expected + torch.tensor([0, 0, 0, 0, 2e-3])
    expected, wrong, slightly = (x.movedim(1, axis) for x in (expected, wrong, slightly))
    assert difference(slightly, expected)
    assert difference(wrong, expected, rounds=True)
    assert difference(expected * 1.01, expected, rounds=True) is None
    assert relative_error([wrong], [expected]) == pytest.approx(0.36, rel=1e-3)


def test_samples_of_one_row_add_up_to_channels():
    expected = list(detections(12).split(1))
    wrong = [x * torch.tensor([1, 1, 1, 1, 1.36]) for x in expected]
    assert relative_error(wrong, expected) == pytest.approx(0.36, rel=1e-3)


@pytest.mark.parametrize("shape", [(1, 1000), (3, 10), (50, 1000), (2, 16, 7, 7)])
def test_on_channels_of_one_scale_the_error_is_that_of_the_norms(shape):
    expected, error = torch.randn(shape), 0.01 * torch.randn(shape)
    plain = float(error.norm() / expected.norm())
    assert relative_error([expected + error], [expected]) == pytest.approx(plain, rel=1e-3)


def test_a_logit_that_is_near_zero_in_similar_rows_is_no_small_channel():
    expected = torch.tensor([2.0, -3, 1, 2e-3]) * (1 + 0.05 * torch.randn(20, 4))
    assert relative_error([expected + 0.01], [expected]) < 0.01


def test_nearly_constant_scores_beside_boxes_are_a_small_channel():
    expected = torch.tensor([320, 300, 100, 200, 0.5]) * (1 + 0.05 * torch.randn(20, 5))
    assert relative_error([expected + 0.1], [expected]) == pytest.approx(0.2, rel=0.05)


def test_changed_choices_are_counted():
    expected = [torch.tensor([[1.0, 2], [3, 1]]), torch.tensor([[0.0, 1]])]
    loss = measure_loss([torch.tensor([[1.0, 2], [1, 3]]), expected[1]], expected)
    assert (loss.choices, loss.changed_choices) == (3, 1)


def test_values_near_zero_pass_within_measured_noise_alone():
    x = torch.randn(40, 8) - 5
    expected, exact = F.gelu(x), F.gelu(x.double())
    assert difference(exact.float(), expected)
    assert difference(exact.float(), expected, perturbed=[exact]) is None
    assert difference(expected + 5e-5, expected, perturbed=[exact])
    assert difference(2e-9 * x, 1e-9 * x)


def test_noise_excuses_no_large_error():
    expected = torch.randn(50)
    assert difference(expected + 0.1, expected, perturbed=[expected - 0.1])


def test_forms_names_integers_and_nans_must_agree():
    x, nan = torch.ones(2), torch.tensor([1, torch.nan])
    assert difference(x.double(), x) == "its result is float64[2] instead of float32[2]"
    assert difference({"a": x}, {"b": x}) == "it returns 'a' instead of 'b'"
    assert difference(torch.tensor(2**60), 2**60 + 1)
    assert difference(nan, nan) is None
    assert difference(nan, x)
    assert difference(nan, x, nan_spreads=True) is None
    assert difference(x, nan, nan_spreads=True)


def test_probes_cover_sizes_scalars_and_both_sides_of_thresholds():
    probes = Probes({"x": torch.rand(2, 3), "turns": 2}).all({("x", 0): "batch"}, [40])
    assert {1, 3, 39, 40, 41} <= {len(probe.calls[0]["x"]) for probe in probes}
    assert {-1, 0, 1, 39, 41} <= {probe.calls[0]["turns"] for probe in probes}
    assert len({probe.label for probe in probes}) == len(probes)


class Masks(nn.Module):
    def __init__(self, mixes, scale):
        super().__init__()
        self.mixes, self.scale = mixes, scale

    def forward(self, x: Tensor):
        y = x - x.mean(0) if self.mixes else x
        return (y * self.scale).masked_fill(torch.tensor([True, False, True, True]), -1e9)


@pytest.mark.parametrize("scale", [1.0, 1e-9])
@pytest.mark.parametrize("mixes", [True, False])
def test_a_huge_element_does_not_get_a_model_batched(mixes, scale, tmp_path):
    jitney.save(Masks(mixes, scale), tmp_path / "m.pt", torch.randn(3, 4))
    with jitney.Batcher(jitney.load(tmp_path / "m.pt")) as batcher:
        assert batcher.batches != mixes
