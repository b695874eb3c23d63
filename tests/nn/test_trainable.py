"""The layers for quantization-aware training."""

import copy
import math
import sys

import jitney
import pytest
import torch
from jitney.nn import QuantConv2d, QuantLinear, TernaryConv2d, TernaryLinear
from jitney.quantization import prepare
from support import run
from torch import nn

each_layer = pytest.mark.parametrize(
    "make",
    [
        lambda: (TernaryLinear(40, 9), torch.randn(3, 40)),
        lambda: (TernaryConv2d(4, 6, 3, groups=2), torch.randn(3, 4, 5, 5)),
        lambda: (QuantLinear(40, 9, bias=False, bits=3), torch.randn(3, 40)),
        lambda: (QuantConv2d(4, 4, 3, groups=4, bits=5), torch.randn(3, 4, 5, 5)),
    ],
)


@pytest.mark.parametrize(("threshold", "size"), [(0.4, 1e-6), (-0.4, 1e-6), (0.4, 1.0), (9.0, 1.0)])
def test_ternary_values_and_gradients_follow_the_formulas(threshold, size):
    layer = TernaryLinear(50, 40, dtype=torch.float64)
    nn.init.normal_(layer.weight, 0.1)
    nn.init.constant_(layer.delta_th, threshold)
    incoming = torch.randn(40, 50).double() * size
    effective = layer.effective_weight()
    effective.backward(incoming)

    w = layer.weight.detach()
    mean, spread, n = w.mean().item(), w.std().item(), w.numel()
    limit = min(abs(threshold), 3 * spread)
    codes = (w > mean + limit).double() - (w < mean - limit).double()
    a = limit / spread
    hazard = math.exp(-a * a / 2) / math.sqrt(2 * math.pi) / (math.erfc(a / math.sqrt(2)) / 2)
    slope, pull = hazard * (hazard - a), (incoming * codes).sum().item()
    by_weight = 1 / n + (hazard - a * slope) * (w - mean) / ((n - 1) * spread)
    by_threshold = 0 if limit < abs(threshold) else pull * slope * math.copysign(1, threshold)
    torch.testing.assert_close(effective, (mean + spread * hazard) * codes)
    torch.testing.assert_close(layer.weight.grad, incoming + pull * by_weight, rtol=1e-9, atol=0)
    assert layer.delta_th.grad.item() == pytest.approx(max(-0.001, min(0.001, by_threshold)))
    assert layer.sparsity() == pytest.approx(100 * (codes == 0).double().mean().item())


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_step_has_the_least_squared_error(bits):
    layer, highest = QuantLinear(200, 100, bits=bits), 2 ** (bits - 1) - 1
    w = nn.init.normal_(layer.weight).detach()
    layer.reset_grid()
    steps = torch.linspace(0.05, 1, 300) * w.abs().max() / highest
    best = min(((w / s).round().clamp(-highest, highest) * s - w).square().sum() for s in steps)
    effective = layer.effective_weight()
    assert (effective - w).square().sum() <= 1.02 * best
    assert len(effective.unique()) <= 2 * highest + 1
    effective.backward(w)
    assert torch.equal(layer.weight.grad, w)  # Also where the weight is clipped.


@each_layer
def test_packing_scripting_and_checkpoints_keep_the_trained_weights_exactly(make):
    layer, x = make()
    optimizer = torch.optim.Adam(layer.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        (layer(x).square().mean() + layer(x + 1).mean()).backward()
        optimizer.step()
    layer.eval()
    assert torch.equal(jitney.quantize(layer).dequantize(), layer.effective_weight())
    assert torch.equal(torch.jit.script(layer)(x), layer(x))
    other = make()[0].eval()
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))


@each_layer
def test_equal_weights_give_finite_values_and_gradients(make):
    layer, x = make()
    nn.init.zeros_(layer.weight)
    layer(x).sum().backward()
    assert layer.sparsity() == 100
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_adaptive_optimisers_do_not_empty_a_ternary_layer(kind):
    layer = copy.deepcopy(TernaryLinear(400, 50))
    nn.init.normal_(layer.weight, 0, 0.03)
    optimizer = kind([layer.delta_th], 0.01)
    for _ in range(50):
        optimizer.zero_grad()
        (-layer.effective_weight().abs().sum()).backward()  # This loss favours a larger scale.
        optimizer.step()
    assert layer.sparsity() == pytest.approx(68.3, abs=1)  # Within one deviation.


def test_a_float_checkpoint_gets_a_threshold_of_its_own():
    layer, source = TernaryLinear(6, 3), nn.Linear(6, 3)
    layer.load_state_dict(source.state_dict())
    assert layer.delta_th == 0.05 * source.weight.abs().max()
    assert list(layer.state_dict()) == ["weight", "bias", "delta_th"]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("step_shape", [(), (1,)])
def test_checkpoints_hold_weights_or_codes(step_shape, frozen):
    w = torch.randn(5, 30)
    step = w.abs().max() / 127
    worth = torch.tensor([-128.0, 64, 32, 16, 8, 4, 2, 1]).unsqueeze(1)
    checkpoint = {"weight": (w / step).round() if frozen else w, "bias": torch.zeros(5)}
    layer = QuantLinear(30, 5).eval()
    assert torch.equal(layer.b_w, worth)
    layer.load_state_dict(checkpoint | {"step_size": step.view(step_shape), "b_w": worth})
    assert torch.equal(layer.effective_weight(), (w / step).round() * step)


def test_coarse_codes_are_told_from_weights_that_happen_to_be_whole():
    layer = QuantLinear(3, 3, bias=False, bits=3).eval()
    for weight, step, expected in [(3, 0.25, 0.75), (1, 1 / 3, 1.0)]:
        given = {"weight": weight * torch.eye(3), "step_size": torch.tensor(step)}
        layer.load_state_dict(layer.state_dict() | given)
        torch.testing.assert_close(layer.effective_weight(), expected * torch.eye(3))


@pytest.mark.parametrize("bits", ["ternary", 4])
def test_a_prepared_model_learns(bits):
    encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 1), nn.Flatten(2), encoder, nn.Flatten(), nn.Linear(64, 2)
    )
    weight = model[0].weight
    assert prepare(model, bits) is model
    assert model[0].weight is weight
    assert sum(hasattr(module, "sparsity") for module in model.modules()) == 8
    x = torch.randn(64, 1, 4, 4)
    labels = (x[:, 0, 0, 0] > 0).long()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    assert (jitney.quantize(model)(x).argmax(1) == labels).float().mean() > 0.9


WORKER = """
import sys, torch
from jitney.nn import QuantLinear, TernaryLinear
from torch import distributed, nn

def train(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.Sequential(TernaryLinear(8, 8), nn.ReLU(), QuantLinear(8, 1, bits=4))
    wrapped = nn.parallel.DistributedDataParallel(model)
    first = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(10):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        (wrapped(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
    torch.save((first, model.state_dict()), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)
"""


def test_two_processes_train_the_same_layers(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "worker.py").write_text(WORKER)
    run(sys.executable, tmp_path / "worker.py", tmp_path)
    (first, last), (_, other) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(last, other, rtol=0, atol=0)
    assert [name for name in last if torch.equal(first[name], last[name])] == ["2.b_w"]
