import collections

import jitney
import pytest

from differential.running import check_seeds

FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("what", "seeds"),
    [
        ("load", range(60)),
        ("onnx", range(6)),
        ("compile", range(12)),
        ("quantize", range(20)),
        ("static", range(20, 30)),
        ("bfloat16", range(20)),
        pytest.param("load", range(1000, 2000), marks=FULL),
        pytest.param("onnx", range(1000, 1200), marks=FULL),
        pytest.param("compile", range(1000, 1300), marks=FULL),
        pytest.param("quantize", range(1000, 1200), marks=FULL),
        pytest.param("static", range(1200, 1400), marks=FULL),
        pytest.param("bfloat16", range(1000, 1200), marks=FULL),
    ],
    ids=str,
)
def test_random_models_give_torchs_answers(what, seeds):
    counts, reports = zip(*check_seeds(what, seeds), strict=True)
    mismatches = [report for report in reports if report]
    assert not mismatches, "\n".join(mismatches)
    # Refusing everything, or rewriting nothing, would show no mismatch either.
    totals = sum(counts, collections.Counter())
    print(totals)
    if what != "bfloat16":
        assert totals["same"] >= 5 * len(seeds)
    elif jitney.cpu_capability() != "generic":
        assert totals["lossy"] >= len(seeds) / 3
    if what == "load" and jitney.cpu_capability() != "generic":
        assert totals["pass:checked_against_the_original_on_the_first_call"] > len(seeds) / 2
