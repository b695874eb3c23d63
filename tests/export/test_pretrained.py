"""Exports pretrained models, with weights from Hugging Face."""

import jitney
import pytest
import torch
from corpus.reference import Original, assert_same


@pytest.mark.full
@pytest.mark.parametrize("name", ["ResNet-18", "MiniLM", "DistilBERT", "ViT"])
def test_pretrained_models(name, tmp_path):
    import pretrained

    make, inputs = pretrained.EXPORTED[name]
    source = pretrained.trace(make, inputs(2, 6), tmp_path / "m.pt")
    report = jitney.export_onnx(source, tmp_path / "m.onnx", inputs(2, 6))
    assert not report.fixed_dimensions
    other = inputs(3, 11)
    assert_same(jitney.load(tmp_path / "m.onnx")(*other), Original(source)(*other))


@pytest.mark.full
def test_another_producers_file():
    import pretrained

    model = jitney.load(pretrained.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    ids, mask = pretrained.sentences(["a first sentence", "and one more, which is longer"])
    tokens = model(ids, mask, torch.zeros_like(ids))
    pooled = (tokens * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)
    assert_same(pooled, pretrained.MiniLM().eval()(ids, mask).detach())


@pytest.mark.full
def test_silero_carries_its_state_at_both_rates(silero, tmp_path):
    report = jitney.export_onnx(silero, tmp_path / "m.onnx", (torch.randn(1, 512) / 9, 16000))
    assert not report.refusals
    original, exported = Original(silero), jitney.load(tmp_path / "m.onnx")
    for batch, size, rate in [(1, 512, 16000)] * 5 + [(3, 512, 16000)] * 2 + [(3, 256, 8000)] * 3:
        sound = torch.sin(torch.arange(size) * torch.rand(batch, 1)) / 3
        torch.testing.assert_close(exported(sound, rate), original(sound, rate))
