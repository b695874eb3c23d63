"""Loading, batching, serving and the commands on a GPU."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import jitney
import numpy as np
import pytest
import torch
from support import JITNEY, Accumulator, body_of, mlp, request, run, serving
from torch import nn

pytestmark = pytest.mark.gpu


class Offset(nn.Module):
    def forward(self, x):
        return x + torch.arange(x.size(1), device=x.device)


@pytest.mark.parametrize(("traced", "loaded"), [("cuda", "cpu"), ("cpu", "cuda:0")])
def test_a_trace_follows_the_chosen_device(bare, traced, loaded):
    path = bare(torch.jit.trace(Offset(), torch.zeros(1, 3, device=traced)))
    result = jitney.load(path, loaded)(torch.ones(2, 3))
    assert result.device == torch.device(loaded)
    assert result.tolist() == [[1, 2, 3]] * 2


def test_a_device_that_is_not_there_is_named(bare):
    with pytest.raises(jitney.LoadError, match="'cuda:99' is not available"):
        jitney.load(bare(mlp()), "cuda:99")


def convnet():
    layers = [nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(64, 8, 3), nn.Flatten(), nn.Linear(800, 5)).eval()


@pytest.mark.parametrize("bits", [None, 4])
def test_workers_give_each_request_its_own_answer(tmp_path, bits):
    module = convnet() if bits is None else jitney.quantize(convnet(), bits)
    inputs = torch.randn(400, 1, 3, 16, 16)
    jitney.save(module, tmp_path / "m.pt", inputs[0])
    with warnings.catch_warnings(action="error", category=jitney.ModelWarning):
        model = jitney.load(tmp_path / "m.pt", "cuda")
    alone = torch.cat([model(x) for x in inputs]).cpu()
    with jitney.Batcher(model, workers=4) as batcher, ThreadPoolExecutor(16) as pool:
        together = torch.cat(list(pool.map(lambda x: batcher.submit(x).result(), inputs)))
    # cuDNN may take TF32, and a last bit may change how an activation is rounded.
    torch.testing.assert_close(together, alone, rtol=0, atol=2e-3)
    torch.testing.assert_close(alone, module(inputs[:, 0]).detach(), rtol=0, atol=2e-3)
    assert alone.std(0).min() > 1e-2


def test_a_convnet_is_batched(tmp_path):
    jitney.save(convnet(), tmp_path / "m.pt", torch.randn(1, 3, 16, 16))
    with serving(tmp_path / "m.pt", "--device", "cuda") as (_, address):
        port = int(address.rpartition(":")[2])
        assert request(port, "/v2/models/m/config")[1]["max_batch_size"] > 1


def test_streams_keep_their_own_state(bare):
    model = jitney.load(bare(Accumulator()), "cuda")
    first, second = model.stream(), model.stream()
    totals = [stream(torch.ones(2)).tolist() for stream in (first, first, second, first)]
    assert totals == [[1, 1], [2, 2], [1, 1], [3, 3]]


def test_onnx_runs_in_float32(tmp_path):
    """This needs onnxruntime-gpu. TF32 would be wrong by about 1e-3."""
    module, x = nn.Linear(1024, 512), torch.randn(64, 1024)
    jitney.export_onnx(torch.jit.script(module), tmp_path / "m.onnx", x)
    actual = jitney.load(tmp_path / "m.onnx", "cuda")(x)
    expected = module.double()(x.double()).detach()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=2e-5)


def test_an_exported_program(tmp_path):
    module, x = mlp(), torch.randn(3, 4)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "m.pt2")
    torch.testing.assert_close(jitney.load(tmp_path / "m.pt2", "cuda")(x).cpu(), module(x).detach())


@pytest.fixture
def saved(tmp_path):
    module, x = mlp(), torch.randn(2, 4)
    jitney.save(module, tmp_path / "m.pt", x)
    return tmp_path / "m.pt", x, module(x).detach()


def test_run(saved, tmp_path):
    path, x, expected = saved
    np.save(tmp_path / "x.npy", x)
    run(
        *JITNEY,
        "run",
        path,
        "--input",
        tmp_path / "x.npy",
        "--device",
        "cuda:0",
        "--output",
        tmp_path / "y.npz",
    )
    [result] = np.load(tmp_path / "y.npz").values()
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_bench(saved):
    report = json.loads(run(*JITNEY, "bench", saved[0], "--device", "cuda", "--profile", "--json"))
    assert all(row["requests_per_second"] > 0 for row in report["measurements"])
    assert report["operators"]


def test_optimize_and_serve(saved, tmp_path):
    path, x, expected = saved
    out = tmp_path / "out"
    report = json.loads(run(*JITNEY, "optimize", path, out, "--device", "cuda", "--json"))
    timed = {row["name"] for row in report["candidates"] if row["speedup"]}
    assert {"Original", "TorchScript", "AOTInductor"} <= timed, report
    with serving(out, "--device", "cuda") as (_, address):
        port = int(address.rpartition(":")[2])
        reply = request(port, "/v2/models/m/infer", body_of(input=x.numpy()))[1]
    np.testing.assert_allclose(reply["outputs"][0]["data"], expected.flatten(), atol=1e-5)
