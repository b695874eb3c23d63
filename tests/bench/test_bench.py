"""jitney bench. Measured times are only checked to be at least a delay that the test added."""

import json
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jitney
import pytest
import torch
from jitney.bench import RemoteModel, measure_model
from jitney.bench.measurement import Timings
from PIL import Image
from support import JITNEY, mlp, request, run

BRIEFLY = "--duration", "0.1", "--warm-up", "0", "--json"
SLEEPS = torch.library.Library("bench_test", "DEF")
SLEEPS.define("nap(Tensor x) -> Tensor")
SLEEPS.impl("nap", lambda x: time.sleep(0.02) or x.clone(), "CPU")


@pytest.fixture
def path(tmp_path):
    jitney.save(mlp(), tmp_path / "m.pt", torch.randn(1, 4))
    return tmp_path / "m.pt"


def test_percentiles():
    m = Timings([n / 1000 for n in range(200, 0, -1)], seconds=4).summary(8, 2, None)
    assert (m.p50, m.p90, m.p99, m.max) == (0.1, 0.18, 0.198, 0.2)
    assert (m.requests_per_second, m.rows_per_second, m.warnings) == (50, 400, ())


def test_a_file_with_its_profile_and_plot(path, tmp_path):
    flags = "--batch-size", "1,8", "--concurrency", "1,2", "--profile", "--plot", tmp_path / "p.png"
    report = json.loads(run(*JITNEY, "bench", path, *flags, *BRIEFLY))
    settings = [(m["batch_size"], m["concurrency"]) for m in report["measurements"]]
    assert settings == [(1, 1), (1, 2), (8, 1), (8, 2)]
    assert sum(op["calls"] for op in report["operators"] if op["name"].endswith("::linear")) >= 2
    assert Image.open(tmp_path / "p.png").size == (960, 600)


def test_the_profile_of_onnx(path, tmp_path):
    jitney.export_onnx(path, tmp_path / "m.onnx")
    rows = jitney.bench.profile(
        lambda: jitney.load(tmp_path / "m.onnx"), {"input": torch.ones(1, 4)}
    )
    assert sum(row.calls for row in rows if "Gemm" in row.name or "MatMul" in row.name) == 2


@pytest.mark.parametrize("encoding", ["json", "binary"])
def test_every_request_that_is_counted_reached_the_model(encoding, path):
    with jitney.Server({"my model": jitney.load(path)}, port=0, api_key="k") as server:
        flags = "--encoding", encoding, "--batch-size", 3, "--concurrency", 4, *BRIEFLY
        report = json.loads(run(*JITNEY, "bench", server.url, "--header", "X-API-Key: k", *flags))
        stats = request(server, "/v2/models/stats", headers={"X-API-Key": "k"})[1]["model_stats"][0]
        refused = subprocess.run([*JITNEY, "bench", server.url], capture_output=True, text=True)
    (m,) = report["measurements"]
    # One request tries the inputs, and three warm up.
    assert (stats["inference_count"], m["failures"]) == (3 * (m["requests"] + 4), 0)
    assert (refused.returncode, "status 401" in refused.stderr) == (1, True)


class Slow(BaseHTTPRequestHandler):
    """Closes each connection, takes 20 ms, and fails every fifth request."""

    count = 0

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply(200, b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]}')

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(0.02)
        Slow.count += 1
        self.reply(200 if Slow.count % 5 else 503, b"{}")

    def log_message(self, *_):
        pass


class Naps(torch.nn.Module):
    def forward(self, x):
        return torch.ops.bench_test.nap(x)


def test_at_a_fixed_rate_the_wait_for_a_turn_counts(loaded):
    inputs, load = {"x": torch.ones(1, 2)}, {"rate": 1000, "seconds": 0.005, "warm_up": 0}
    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        remote = RemoteModel(f"http://127.0.0.1:{server.server_port}/v2/models/m/infer")
        served = remote.measure(inputs, **load)
        server.shutdown()
    assert (served.requests, served.failures) == (4, 1)
    assert "1 requests failed, the first with status 503" in served.warnings[0]
    for m in served, measure_model(loaded(Naps()), inputs, **load):
        assert m.max >= 5 * 0.02 - 4 / 1000  # The fifth was due after 4 ms.
        assert "the queue grew" in m.warnings[-1]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--batch-size", "1,x"], 2, "'x' is not a valid integer"),
        (["--plot", "p.docx"], 1, "end its name with .png"),
    ],
)
def test_wrong_usage(flags, status, message, path):
    done = subprocess.run([*JITNEY, "bench", path, *flags], capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (status, True)
