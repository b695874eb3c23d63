"""Detection models, which call torchvision's own operators. These run where it is installed."""

import sys

import jitney
import pytest
import torch
from corpus.reference import Original, assert_same
from support import run

detection = pytest.importorskip("torchvision.models.detection")

pytestmark = pytest.mark.filterwarnings("ignore:.*always returns a .Losses, Detections. tuple")


class Detector(torch.nn.Module):
    """Faster R-CNN with random weights, on one image."""

    def __init__(self):
        super().__init__()
        self.network = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
            weights_backbone=None, num_classes=3, min_size=128, max_size=160, box_score_thresh=0.0
        )
        # Without real statistics, the activations vanish and every box gets the same score.
        for layer in self.network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        self.network.backbone(torch.randn(4, 3, 128, 128))

    def forward(self, image: torch.Tensor):
        return self.network([image])[1][0]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("detector") / "detector.pt"
    torch.jit.script(Detector().eval()).save(str(path))
    return path


def test_a_detector_finds_the_boxes_that_torch_finds(detector):
    model, original = jitney.load(detector), Original(detector)
    assert {"torchvision::nms", "torchvision::roi_align"} <= set(model.info.operators)
    for height, width in [(128, 128), (96, 150), (128, 128)]:
        image = torch.rand(3, height, width)
        expected = original(image)
        assert len(expected["boxes"]) > 1
        assert_same(model(image), expected)


def test_loading_a_detector_imports_torchvision(detector):
    script = (
        "import sys, jitney, torch; assert 'torchvision' not in sys.modules; "
        "print(*jitney.load(sys.argv[1])(torch.rand(3, 128, 128)))"
    )
    assert run(sys.executable, "-c", script, detector) == "boxes labels scores\n"
