"""The tests' own comparison must reject wrong answers, or the tests that use it prove nothing."""

import pytest
import torch

from corpus.reference import assert_same

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (torch.tensor([1.0003]), torch.tensor([1.0])),
        (torch.tensor([1.0, 1e-3]), torch.tensor([1.0, 0.0])),
        (torch.tensor([NAN]), torch.tensor([1.0])),
        (torch.tensor([1.0]), torch.tensor([NAN])),
        (torch.tensor([-INF]), torch.tensor([INF])),
        (torch.tensor([2.0, INF]), torch.tensor([1.0, INF])),
        (torch.tensor([2**53 + 1]), torch.tensor([2**53])),
        (torch.tensor([1.01]).bfloat16(), torch.tensor([1.0]).bfloat16()),
        (torch.ones(1).double(), torch.ones(1)),
        (torch.ones(1, 1), torch.ones(1)),
        ({"a": torch.ones(1)}, {"b": torch.ones(1)}),
    ],
)
def test_a_wrong_answer_fails(actual: object, expected: object) -> None:
    assert_same(expected, expected)
    with pytest.raises(AssertionError):
        assert_same(actual, expected)


def test_a_lossy_answer_has_a_wider_tolerance() -> None:
    assert_same(torch.tensor([1.02]), torch.ones(1), lossy=True)
    for value in (1.04, NAN):
        with pytest.raises(AssertionError):
            assert_same(torch.tensor([value]), torch.ones(1), lossy=True)
