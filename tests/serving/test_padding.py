"""Requests of different lengths share a batch where a mask hides the padding."""

import jitney
import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Attending(nn.Module):
    """Returns a vector for each position, attention weights, and a mean."""

    def __init__(self, width=8):
        super().__init__()
        self.table, self.mix = nn.Embedding(10, width), nn.Linear(width, width)

    def forward(self, ids: Tensor, mask: Tensor):
        x = self.table(torch.ops.serving_test.gate(ids))
        scores = self.mix(x) @ x.transpose(1, 2) + (1 - mask[:, None].float()) * -1e30
        states = scores.softmax(2) @ x
        mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        return {"states": states, "weights": scores.softmax(2), "mean": mean}


def tokens(length, rows=1):
    return torch.randint(10, (rows, length)), torch.ones(rows, length, dtype=torch.long)


def batched_shapes(module, model, gate, requests):
    """Checks each answer against torch's, and returns the shapes that the model was called with."""
    with jitney.Batcher(model, workers=1) as batcher:
        gate.hold(lambda: batcher.submit(*tokens(4)))
        futures = [batcher.submit(*inputs) for inputs in requests]
        gate.shut = False
    shapes = [tuple(x.shape) for x in gate.calls[1:]]
    for future, inputs in zip(futures, requests, strict=True):
        torch.testing.assert_close(future.result(), module(*inputs), rtol=1e-4, atol=1e-4)
    return shapes


def test_mixed_lengths_run_together_and_each_gets_its_own_length(saved, gate):
    module = Attending()
    padded = tokens(7, rows=2)
    padded[1][0, 3:] = 0
    requests = [tokens(5), tokens(1), padded, tokens(12), tokens(9)]
    assert batched_shapes(module, saved(module, *tokens(6)), gate, requests) == [(6, 12)]


def test_padding_that_costs_more_than_a_call_is_not_added(saved, gate):
    module = Attending()
    module.ballast = nn.Buffer(torch.zeros(3_000_000))
    requests = [tokens(length) for length in (10, 100, 12, 97, 50, 8)]
    shapes = batched_shapes(module, saved(module, *tokens(6)), gate, requests)
    assert shapes == [(3, 12), (2, 100), (1, 50)]


def test_requests_unlike_those_of_the_check_are_never_padded(saved, gate):
    module = Attending()
    empty, holed, counted = tokens(5), tokens(6), tokens(7)
    empty[1].zero_()  # Its softmax would spread over the padding too.
    holed[1][0, 0] = 0
    counted[1][0, 1] = 2
    requests = [empty, tokens(9), holed, tokens(5), counted, tokens(129), tokens(130), tokens(129)]
    shapes = batched_shapes(module, saved(module, *tokens(6)), gate, requests)
    assert shapes == [(1, 5), (2, 9), (1, 6), (1, 7), (2, 129), (1, 130)]


def test_a_bad_request_in_a_padded_batch_fails_alone(saved, gate):
    module = Attending()
    good, bad = [tokens(3), tokens(8)], (torch.full((1, 5), 77), tokens(5)[1])
    with jitney.Batcher(saved(module, *tokens(6)), workers=1) as batcher:
        gate.hold(lambda: batcher.submit(*tokens(4)))
        futures = [batcher.submit(*inputs) for inputs in (*good, bad)]
        gate.shut = False
    for future, inputs in zip(futures, good, strict=False):
        torch.testing.assert_close(future.result(), module(*inputs), rtol=1e-4, atol=1e-4)
    with pytest.raises(jitney.InputError, match="out of range"):
        futures[2].result()


class Leaking(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x: Tensor, mask: Tensor):
        kept = x * mask
        if self.fault == "mean":
            return kept.mean(1)
        if self.fault == "last":
            return kept[:, -1]
        if self.fault == "neighbour":
            return (x + F.pad(x[:, 1:], [0, 1])) * mask  # Right with zeros, but not by the mask.
        if self.fault == "stride":
            return kept[:, ::2]
        return kept * 2 if x.size(1) > 40 else kept


@pytest.mark.parametrize("fault", ["mean", "last", "neighbour", "stride"])
def test_a_model_that_sees_its_padding_batches_only_equal_lengths(fault, saved):
    with jitney.Batcher(saved(Leaking(fault), torch.rand(2, 6), torch.ones(2, 6))) as batcher:
        assert batcher.batches
        assert "'mask' hides" not in batcher.reason


def test_padding_stops_short_of_a_length_at_which_the_model_changes(saved):
    with jitney.Batcher(saved(Leaking("long"), torch.rand(2, 6), torch.ones(2, 6))) as batcher:
        assert batcher.reason.endswith("'mask' hides padding up to a length of 13")


class Ignoring(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x: Tensor, ignored: Tensor):
        return self.attention(x, x, x, key_padding_mask=ignored, need_weights=False)[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("format", ["trace", "onnx"])
def test_a_mask_is_found_by_its_effect_whatever_its_name_and_sense(format, tmp_path):
    module, path = Ignoring().eval(), tmp_path / "model"
    requests = [(torch.randn(1, n, 8), torch.zeros(1, n, dtype=torch.bool)) for n in range(2, 40)]
    example = torch.randn(2, 6, 8), torch.zeros(2, 6, dtype=torch.bool)
    jitney.save(torch.jit.trace(module, example, check_trace=False), path, example)
    if format == "onnx":
        jitney.export_onnx(path, path := tmp_path / "model.onnx")
    with jitney.Batcher(jitney.load(path), workers=1) as batcher:
        assert "'ignored' hides padding" in batcher.reason
        futures = [batcher.submit(*inputs) for inputs in requests]
    for future, inputs in zip(futures, requests, strict=True):
        torch.testing.assert_close(future.result(), module(*inputs), rtol=1e-4, atol=1e-5)


class Cancelling(nn.Module):
    """Its tiny result is the rounding noise of large terms, and changes with the batch's size."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(10, 16), nn.Linear(16, 16)

    def forward(self, ids: Tensor):
        y = self.layer(self.table(ids).sum(1))
        scale = float(ids.size(0) + 2)
        return (y * scale / scale - y) + (y * 7 / 7 - y)


def test_the_rounding_noise_of_a_model_of_token_ids_does_not_prevent_batching(saved):
    model = saved(Cancelling(), torch.randint(10, (2, 3)))
    ids = torch.randint(10, (5, 3))
    assert not torch.equal(model(ids)[:1], model(ids[:1]))
    with jitney.Batcher(model) as batcher:
        assert batcher.batches, batcher.reason
