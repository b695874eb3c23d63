import time

import jitney
import pytest
import torch

GATE = torch.library.Library("serving_test", "DEF")
GATE.define("gate(Tensor x) -> Tensor")


class Gate:
    """An operator that a test can hold shut, and that notes the rows of each call."""

    def __init__(self):
        self.shut, self.calls = False, []

    def __call__(self, x):
        self.calls.append(x.clone())
        deadline = time.monotonic() + 60
        while self.shut and time.monotonic() < deadline:
            time.sleep(0.001)
        return x.clone()

    def hold(self, send):
        """Has one request wait inside the model, and gives what `send` gives."""
        self.shut, self.calls = True, []
        pending = send()
        while not self.calls:
            time.sleep(0.001)
        return pending


THE_GATE = Gate()
GATE.impl("gate", THE_GATE, "CPU")


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.arange(10.0)[:, None] * 2)

    def forward(self, x):
        return self.table(torch.ops.serving_test.gate(x)).sum(1)


@pytest.fixture
def gate():
    yield THE_GATE
    THE_GATE.shut = False


@pytest.fixture
def gated(gate, tmp_path):
    """Doubles and sums each row of integers, and fails inside on one above 9."""
    jitney.save(Gated(), tmp_path / "gated.pt", torch.tensor([[1, 2], [3, 4]]))
    return jitney.load(tmp_path / "gated.pt")


@pytest.fixture
def saved(tmp_path):
    def save(module, *example):
        jitney.save(module, tmp_path / "saved.pt", example)
        return jitney.load(tmp_path / "saved.pt")

    return save
