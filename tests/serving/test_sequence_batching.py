"""Steps of different sequences share a batch where the state has a batch axis."""

import random
from concurrent.futures import ThreadPoolExecutor

import jitney
import pytest
import torch
from support import body_of, request
from torch import Tensor, nn


class Remembering(nn.Module):
    """Its state has rows on two axes, is created by the first call, and is written in place."""

    pair: tuple[Tensor, Tensor]

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3)
        self.pair, self.rows = (torch.zeros(0), torch.zeros(0)), 0

    def forward(self, x: Tensor):
        ids = torch.ops.serving_test.gate(x)
        if self.rows != x.size(0):
            self.pair = torch.zeros(x.size(0), 3), torch.ones(2, x.size(0), 3)
        self.rows = x.size(0)
        total, layers = self.pair
        layers.mul_(0.5)
        self.pair = total + self.table(ids).sum(1), layers + total
        return self.pair[0] * self.pair[1].sum(0)


def step(batcher, name, *rows, **flags):
    return batcher.infer({"x": torch.tensor(rows)}, sequence=name, **flags)


def alone(module, steps):
    module = torch.jit.script(module)
    return [module(torch.tensor(rows)).detach() for rows in steps]


def test_each_sequence_gets_its_own_answers_in_order_and_a_bad_step_fails_alone(saved, gate):
    module = Remembering()
    steps = {
        "a": [[[1]], [[2]], [[3]]],
        "b": [[[4]], [[5]], [[6]]],
        "two": [[[7], [8]], [[9], [1]], [[2], [2]]],
        "growing": [[[1]], [[2], [3]], [[4], [5]]],  # The model resets it.
    }
    with jitney.Batcher(saved(module, torch.tensor([[1], [2]])), workers=1) as batcher:
        assert batcher.batches, batcher.reason
        futures = {name: [step(batcher, name, *own[0], start=True)] for name, own in steps.items()}
        step(batcher, "bad", [1], start=True).result()
        gate.hold(lambda: batcher.submit(torch.tensor([[0]])))
        for name, own in steps.items():
            futures[name] += [step(batcher, name, *rows) for rows in own[1:]]
        bad = step(batcher, "bad", [77])
        gate.shut = False
    assert gate.calls[1].flatten().tolist() == [2, 5, 9, 1, 77]
    with pytest.raises(jitney.InputError, match="out of range"):
        bad.result()
    for name, own in steps.items():
        actual = [future.result()["output"] for future in futures[name]]
        torch.testing.assert_close(actual, alone(module, own))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.steps = nn.Buffer(torch.zeros(1, 1)), nn.Buffer(torch.zeros(()))

    def forward(self, x: Tensor):
        self.steps += 1
        self.total = self.total + torch.ops.serving_test.gate(x) * self.steps
        return self.total


def test_sequences_share_a_batch_only_while_their_counters_agree(saved, gate):
    with jitney.Batcher(saved(Counting(), torch.ones(2, 1)), workers=1) as batcher:
        for name in "abc":
            step(batcher, name, [1.0], start=True).result()
        step(batcher, "b", [1.0]).result()
        gate.hold(lambda: batcher.submit(torch.zeros(1, 1)))
        futures = [
            step(batcher, name, [x])
            for name, x in zip("abcac", (10.0, 20.0, 30.0, 1.0, 2.0), strict=True)
        ]
        gate.shut = False
    assert [x.flatten().tolist() for x in gate.calls[1:]] == [[10, 30], [20, 1, 2]]
    assert [future.result()["output"].item() for future in futures] == [21, 63, 61, 24, 67]


class Entangled(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.memory = fault, torch.zeros(1, 2)

    def forward(self, x: Tensor):
        before = self.memory
        if self.fault == "mean":
            self.memory = before + x.mean(0, keepdim=True)
        elif self.fault == "mixed":
            self.memory = before + x.flip(0)
        return x + before


class Clipped(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = torch.zeros(1, 2)

    def forward(self, x: Tensor):
        before = self.memory * 0 if self.memory.max() > 1e9 else self.memory
        self.memory = before + x
        return self.memory


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Entangled("mean"), "has no batch axis"),
        (Entangled("mixed"), "depend on the others"),
        (Clipped(), "may branch"),
    ],
)
@pytest.mark.parametrize("batching", [None, True])
def test_sequences_that_could_affect_each_other_run_apart(module, reason, batching, saved):
    with jitney.Batcher(saved(module, torch.rand(2, 2)), batching=batching) as batcher:
        assert not batcher.batches
        assert reason in batcher.reason


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.total = factor, torch.zeros(1, 1)

    def forward(self, x: Tensor):
        self.total = self.total + x * self.factor
        return self.total


def test_sequences_keep_their_weights_when_the_model_is_reloaded_under_load(saved):
    def send(name, **flags):
        body = body_of({"sequence_id": name, **flags}, x=torch.ones(1, 1).numpy())
        return request(server, "/v2/models/m/infer", body)[1]["outputs"][0]["data"][0]

    with jitney.Server({"m": saved(Scaled(1), torch.ones(2, 1))}, port=0, workers=1) as server:
        factors = {f"old{i}": 1 for i in range(4)}
        assert [send(name, sequence_start=True) for name in factors] == [1] * 4
        server.service.deploy("m", saved(Scaled(100), torch.ones(2, 1)))
        factors |= {f"new{i}": 100 for i in range(4) if send(f"new{i}", sequence_start=True)}
        with ThreadPoolExecutor(8) as pool:
            totals = list(pool.map(lambda name: [send(name) for _ in range(30)], factors))
    assert totals == [[factor * n for n in range(2, 32)] for factor in factors.values()]


@pytest.mark.parametrize("format", ["torchscript", "onnx"])
def test_silero_streams_get_the_answers_that_torch_gives_each_alone(format, silero, tmp_path):
    path, example = tmp_path / "vad.pt", {"x": torch.randn(1, 512), "sr": 16000}
    jitney.prepare(silero, path, example, free={("x", 0): "batch"})
    if format == "onnx":
        jitney.export_onnx(path, path := tmp_path / "vad.onnx")
    time = torch.arange(8 * 512) / 16000
    voices = [(time * (600 + 90 * i)).sin().sign() * (time * 30).sin() * 0.3 for i in range(12)]
    order = [i for i in range(12) for _ in range(8)]
    random.Random(0).shuffle(order)
    futures = [[] for _ in voices]
    with jitney.Batcher(jitney.load(path)) as batcher:
        assert batcher.batches, batcher.reason
        for i in order:
            inputs = {"x": voices[i].view(8, 1, 512)[len(futures[i])], "sr": 16000}
            futures[i].append(batcher.infer(inputs, sequence=i + 1, start=not futures[i]))
    original = torch.jit.load(silero)
    for voice, own in zip(voices, futures, strict=True):
        original.reset_states()
        expected = [original(chunk, 16000).detach() for chunk in voice.view(8, 1, 512)]
        actual = [future.result()["output"] for future in own]
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
