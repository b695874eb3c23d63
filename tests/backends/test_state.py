"""Finding state, and keeping streams apart."""

import copy

import pytest
import torch
from support import Accumulator
from torch import Tensor, nn


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, 2.0]))
        self.memory = nn.Buffer(torch.zeros(2, 2))


class Assigns(Base):
    def forward(self, x: Tensor):
        self.memory = self.memory + x * self.weight
        return self.memory


class WritesThroughViews(Base):
    def forward(self, x: Tensor):
        self.memory.t()[0].unsqueeze(0).add_(x)
        return self.memory.sum(0)


class WritesThroughContainers(Base):
    def forward(self, x: Tensor):
        rows: dict[str, list[Tensor]] = {"all": []}
        for row in self.memory.unbind(0):
            rows["all"].append(row)
        chosen = x.clone()
        for i in range(2):
            chosen += 1
            chosen = rows["all"][i] if bool(x.sum() > -100) else chosen
        return self.memory + x


class WritesWithOut(Base):
    def forward(self, x: Tensor):
        torch.add(self.memory, x, out=self.memory)
        return self.memory


class WritesInAFork(Base):
    def bump(self, x: Tensor):
        return self.memory.add_(x)

    def forward(self, x: Tensor):
        return torch.jit.wait(torch.jit.fork(self.bump, x))


class KeepsItsInput(Base):
    def forward(self, x: Tensor):
        before = self.memory
        self.memory = x.expand(2, 2)
        return before


class Counts(Base):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor):
        self.calls += 1
        return x * self.calls


class Appends(Base):
    def __init__(self):
        super().__init__()
        self.history = [torch.zeros(2)]

    def forward(self, x: Tensor):
        self.history.append(x)
        return torch.stack(self.history).sum(0)


class HasAnAlias(Base):
    def __init__(self):
        super().__init__()
        self.row = nn.Buffer(self.memory[1])

    def forward(self, x: Tensor):
        self.memory += x
        return self.row * 2


@torch.jit.interface
class Step(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        pass


class CallsAnInterface(nn.Module):
    step: Step

    def __init__(self):
        super().__init__()
        self.step = Accumulator()

    def forward(self, x: Tensor):
        return self.step.forward(x)


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        (Accumulator, "total"),
        (Assigns, "memory"),
        (WritesThroughViews, "memory"),
        (WritesThroughContainers, "memory"),
        (WritesWithOut, "memory"),
        (WritesInAFork, "memory"),
        (KeepsItsInput, "memory"),
        (Counts, "calls"),
        (Appends, "history"),
        (HasAnAlias, "memory"),
        (CallsAnInterface, "step.total"),
    ],
)
def test_interleaved_streams_give_their_solo_answers(kind, state, loaded):
    model = loaded(kind())
    assert model.info.state == [state]
    model(torch.ones(2))
    pairs = [(model.stream(), kind()), (model.stream(), kind()), (model, kind())]
    model.reset()
    for _ in range(3):
        for stream, module in pairs:
            x = torch.randn(2)
            with torch.no_grad():
                expected = copy.deepcopy(module(x.clone()))
            result = stream(x)
            assert torch.equal(result, expected)
            x.fill_(7)  # Neither of these is the stream's any more.
            result.fill_(7)


class OnlyWritesLocals(Base):
    def forward(self, x: Tensor):
        parts = [self.weight]
        parts.append(self.memory[0])
        parts += [x]
        if self.training:
            self.memory += 1
        return torch.cat(parts).relu_(), self.weight.clone().add_(1)


@pytest.mark.parametrize(
    "make",
    [
        OnlyWritesLocals,
        lambda: nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU(inplace=True)),
        lambda: nn.InstanceNorm2d(2, track_running_stats=True),
        lambda: nn.LSTM(2, 2),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ],
)
def test_ordinary_models_have_no_state(make, loaded):
    assert loaded(make()).info.state == []


def test_state_made_in_inference_mode_works_outside_it(loaded):
    with torch.inference_mode():
        stream = loaded(Accumulator()).stream()
    assert stream(torch.ones(2)).tolist() == [1, 1]
