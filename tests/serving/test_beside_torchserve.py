"""The real TorchServe and torchvision as references."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jitney_worker.torchserve import detection_operators
from servers.isolation import UNSHARE
from support import ROOT, run


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "packages"), [("own", []), ("built_in", ["torchvision", "captum"])]
)
def test_replies_are_torchserves(kind, packages, tmp_path):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    if missing or not shutil.which("java"):
        pytest.skip(f"TorchServe needs {', '.join(missing) or 'Java'} for this")
    probe = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"TorchServe must not reach the network, and {probe.stderr.strip()}")
    paths = [str(ROOT / "tests"), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": ":".join(filter(None, paths))}
    script = Path(__file__).with_name("beside_torchserve.py")
    assert run(sys.executable, script, kind, tmp_path, env=env).endswith("passed\n")


def boxes(count):
    corners = torch.rand(count, 2) * 50 - 5
    return torch.cat([corners, corners + torch.rand(count, 2) ** 3 * 40], 1)


def test_nms_keeps_the_best_of_boxes_that_overlap():
    squares = torch.tensor([[0.0, 0, 2, 2], [0, 1, 2, 3], [0, 2, 2, 4], [0, 0, 0, 0]])
    scores = torch.tensor([0.8, 0.7, 0.6, 0.9])
    assert detection_operators.nms(squares, scores, 0.3).tolist() == [3, 0, 2]
    assert detection_operators.nms(squares, scores, 0.4).tolist() == [3, 0, 1, 2]


def test_roi_align_of_a_ramp_gives_each_cells_centre():
    ramp = (100 * torch.arange(9.0)[:, None] + torch.arange(9.0))[None, None]
    pooled = detection_operators.roi_align(
        ramp, torch.tensor([[0.0, 2, 4, 10, 16]]), 0.5, 2, 2, 2, False
    )
    torch.testing.assert_close(pooled[0, 0], torch.tensor([[352.0, 354], [652, 654]]))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("samples", [-1, 2])
def test_the_detection_operators_are_torchvisions(samples, aligned):
    ops = pytest.importorskip("torchvision.ops")
    torch.manual_seed(0)
    some, scores = boxes(300), torch.rand(300).round(decimals=2)
    assert torch.equal(detection_operators.nms(some, scores, 0.2), ops.nms(some, scores, 0.2))
    features, regions = torch.randn(2, 3, 20, 17), torch.cat([torch.randint(2, (300, 1)), some], 1)
    torch.testing.assert_close(
        detection_operators.roi_align(features, regions, 0.5, 7, 5, samples, aligned),
        ops.roi_align(features, regions, (7, 5), 0.5, samples, aligned),
    )
