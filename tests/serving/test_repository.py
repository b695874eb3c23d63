"""Triton's repositories, reloads, and the command as operators run it."""

import http.client
import json
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import jitney
import numpy as np
import pytest
import torch
import tritonclient.grpc
from click.testing import CliRunner
from jitney.serving import Repository
from jitney_cli.main import cli
from serving.repositories import ONES, factor, index, put, served, settle
from support import Accumulator, Times, body_of, eventually, mlp, request, run, serving
from torch import Tensor, nn


class Pair(nn.Module):
    def forward(self, a: Tensor, b: Tensor):
        return a - b.unsqueeze(1), a.sum(1)


PAIR = """
name: "pair" platform: "pytorch_libtorch" max_batch_size: 8
input [
  { name: "SECOND__1" data_type: TYPE_FP32 dims: [1] reshape: { shape: [] } },
  { name: "FIRST__0" data_type: TYPE_FP32 dims: [-1] }
]
output [
  { name: "SUM__1" data_type: TYPE_FP32 dims: [1] reshape: { shape: [] } },
  { name: "GAP__0" data_type: TYPE_FP32 dims: [-1] label_filename: "labels.txt" }
]
dynamic_batching { max_queue_delay_microseconds: 100 preferred_batch_size: [4] }
instance_group [ { count: 2 kind: KIND_CPU } ]
parameters { key: "INFERENCE_MODE" value: { string_value: "true" } }
"""


def test_a_triton_repository_works_as_it_is(tmp_path):
    put(tmp_path / "pair/1/model.pt", Pair(), None)
    (tmp_path / "pair/config.pbtxt").write_text(PAIR)
    (tmp_path / "pair/labels.txt").write_text("low\r\nhigh\r\n")
    for version in (1, 2, 10, "03", "old"):
        put(tmp_path / f"m/{version}/model.pt", Times(int(version) if version != "old" else 0))
    (tmp_path / "m/config.pbtxt").write_text("version_policy { latest { num_versions: 2 } }")
    (tmp_path / "exported/1").mkdir(parents=True)
    jitney.export_onnx(Times(4), tmp_path / "exported/1/model.onnx", ONES)
    for name, config in {
        "ensemble": 'platform: "ensemble"',
        "decoupled": "model_transaction_policy { decoupled: true }",
        "outside": 'default_model_filename: "../../m/1/model.pt"',
        "mistyped": "max_batch: 3",
    }.items():
        put(tmp_path / name / "1/model.pt", Times(1))
        (tmp_path / name / "config.pbtxt").write_text(config)

    with served(tmp_path, grpc_port=0) as (_, server):
        assert [factor(server, route) for route in ("m", "m/versions/2", "exported")] == [10, 2, 4]
        assert "its versions are: 2, 10" in factor(server, "m/versions/1")
        reasons = index(server)
        assert "an ensemble needs both" in reasons["ensemble", None]
        assert "model_transaction_policy.decoupled" in reasons["decoupled", None]
        assert "inside the model's folder" in reasons["outside", None]
        assert "max_batch" in factor(server, "mistyped")

        body = body_of(FIRST__0=np.array([[1, 5], [9, 2]], "f"), SECOND__1=np.ones((2, 1), "f"))
        total, gap = request(server, "/v2/models/pair/infer", body)[1]["outputs"]
        assert (total["name"], total["shape"], total["data"]) == ("SUM__1", [2, 1], [6, 11])
        assert (gap["name"], gap["data"]) == ("GAP__0", [0, 4, 8, 1])
        body["outputs"] = [{"name": "GAP__0", "parameters": {"classification": 1}}]
        (best,) = request(server, "/v2/models/pair/infer", body)[1]["outputs"]
        assert best["data"] == ["4.000000:1:high", "8.000000:0:low"]
        assert request(server, "/v2/models/pair/config")[1]["input"][1]["dims"] == [-1]
        with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
            assert client.get_model_config("pair").config.max_batch_size == 8


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_tritons_labels_must_be_utf_8(encoding, tmp_path):
    put(tmp_path / "pair/1/model.pt", Pair(), None)
    (tmp_path / "pair/config.pbtxt").write_text(PAIR)
    (tmp_path / "pair/labels.txt").write_text("[PAD]\ncafé\n", encoding)
    body = body_of(FIRST__0=np.array([[1, 5]], "f"), SECOND__1=np.ones((1, 1), "f"))
    body["outputs"] = [{"name": "GAP__0", "parameters": {"classification": 2}}]
    with served(tmp_path, allow_control=True) as (_, server):
        reply = request(server, "/v2/models/pair/infer", body)[1]
    if encoding == "utf-8-sig":
        assert reply["outputs"][0]["data"] == ["4.000000:1:café", "0.000000:0:[PAD]"]
    else:
        assert "save it as UTF-8" in reply["error"]


def test_changes_are_swapped_in_under_load_and_a_broken_file_changes_nothing(tmp_path):
    path, stopping = tmp_path / "m/1/model.pt", threading.Event()
    put(path, Times(1))

    def ask_until_stopped():
        seen = []
        while not stopping.is_set() and len(seen) < 100_000:
            seen.append(factor(server))
        return seen

    with served(tmp_path) as (repository, server), ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(ask_until_stopped) for _ in range(3)]
        try:
            put(tmp_path / ".new.pt", Times(2))
            whole = (tmp_path / ".new.pt").read_bytes()
            path.write_bytes(whole[: len(whole) // 2])
            settle(repository)
            assert (factor(server), "damaged" in index(server)["m", "1"]) == (1, True)
            path.write_bytes(whole)
            settle(repository)
            assert (factor(server), index(server)) == (2, {("m", "1"): ""})
            (tmp_path / "m/2").mkdir()
            settle(repository)
            assert factor(server) == 2
            put(tmp_path / "m/2/model.pt", Times(3))
            settle(repository)
            assert (factor(server), index(server)) == (3, {("m", "2"): ""})
        finally:
            stopping.set()
        for client in clients:
            assert set(client.result()) <= {1, 2, 3}
        put(tmp_path / "other.pt", Times(5))
        shutil.rmtree(tmp_path / "m")
        settle(repository)
        settle(repository)
        assert index(server) == {("other", "1"): ""}


def test_a_sequence_goes_on_across_a_reload(tmp_path):
    def add(**parameters):
        body = body_of({"sequence_id": 1} | parameters, x=ONES[0])
        return request(server, "/v2/models/m/infer", body)[1]["outputs"][0]["data"][0]

    module = Accumulator()
    put(tmp_path / "m.pt", module, ONES[0])
    with served(tmp_path) as (repository, server):
        assert add(sequence_start=True) == 1
        module.total += 100
        put(tmp_path / "m.pt", module, ONES[0])
        settle(repository)
        assert [add(), add(sequence_start=True)] == [2, 101]


def test_control_stays_inside_the_repository(tmp_path):
    def control(name, action, body=b""):
        return request(server, f"/v2/repository/models/{name}/{action}", body)

    put(tmp_path / "repository/m.pt", Times(2))
    put(tmp_path / "secret.pt", Times(3))
    with (tmp_path / "repository/native.pt").open("wb") as file:
        torch.export.save(torch.export.export(Times(1), (torch.ones(1, 2),)), file)
    with served(tmp_path / "repository", allow_control=True) as (repository, server):
        assert control("m", "unload")[0] == 200
        settle(repository)
        assert "it was unloaded" in factor(server)
        assert (control("m", "load")[0], factor(server)) == (200, 2)
        assert "no model '../secret'" in control("..%2Fsecret", "load")[1]["error"]
        assert control("m", "load", {"parameters": {"config": "{}"}})[0] == 400
        assert "--allow-native-code" in control("native", "load")[1]["error"]
    with served(tmp_path / "repository", allow_native_code=True) as (_, server):
        assert factor(server, "native") == 1


def test_the_curl_lines_work_and_files_are_watched(tmp_path):
    put(tmp_path / "m.pt", Times(1))
    put(tmp_path / "it's wide.pt", nn.Linear(300, 2), torch.ones(1, 300))
    put(tmp_path / "small.pt", mlp(), torch.ones(1, 4))
    with (
        (tmp_path / ".log").open("w") as log,
        serving(tmp_path, "--watch", 0.05, stderr=log) as (_, address),
    ):
        lines = (tmp_path / ".log").read_text().splitlines()
        assert sum("Batches: each row's answer" in line for line in lines) == 3
        commands = [line for line in lines if "curl" in line]
        replies = [run("sh", "-c", line) for line in commands]
        assert [json.loads(reply)["model_name"] for reply in replies] == ["it's wide", "m", "small"]
        put(tmp_path / "m.pt", Times(2))
        eventually(lambda: factor(int(address.split(":")[1])) == 2)


def test_sigterm_turns_readiness_off_and_answers_every_request_that_it_took(tmp_path):
    def ask_until_closed():
        connection, statuses = http.client.HTTPConnection(address, timeout=60), []
        try:
            while len(statuses) < 1_000_000:
                connection.request("POST", "/v2/models/m/infer", json.dumps(body_of(x=ONES)))
                response = connection.getresponse()
                statuses.append((response.status, bool(response.read())))
        except ConnectionError:
            return statuses
        return []

    put(tmp_path / "m.pt", Times(1))
    with serving(tmp_path / "m.pt", "--drain-delay", 2, "--grpc-port", 0) as (process, address):
        port = int(address.split(":")[1])
        with socket.create_connection(("127.0.0.1", port)), ThreadPoolExecutor(3) as pool:
            clients = [pool.submit(ask_until_closed) for _ in range(3)]
            process.send_signal(signal.SIGTERM)
            eventually(lambda: request(port, "/v2/health/ready")[0] == 400)
            assert process.wait(30) == 0
    for client in clients:
        assert set(client.result()) == {(200, True)}


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(jitney.LoadError, match="there is no model to serve"):
        Repository([tmp_path])


@pytest.mark.filterwarnings("ignore:Lite Interpreter:DeprecationWarning")
def test_each_model_file_in_a_folder_is_served_or_listed_with_the_reason(tmp_path):
    for name in ("a.pth", "b.jit", "c.ts", "d.torchscript", "e.PT", "m.pt"):
        torch.jit.script(Times(2)).save(str(tmp_path / name))
    torch.jit.script(Times(2))._save_for_lite_interpreter(str(tmp_path / "f.ptl"))
    for name in ("m.pth", "weights.ckpt"):
        torch.save(mlp().state_dict(), tmp_path / name)
    (tmp_path / "notes.txt").write_text("no model")
    with served(tmp_path) as (_, server):
        assert [factor(server, name) for name in "abcdefm"] == [2] * 7
        refused = {name: why for (name, version), why in index(server).items() if not version}
    assert refused.keys() == {"m.pth", "weights"}
    assert all("state_dict" in why for why in refused.values())


@pytest.mark.parametrize("url", ["s3://models/prod", "https://me:hunter2@a.test/m.pt", "file:///m"])
@pytest.mark.parametrize("flags", [[], ["--ray"]])
def test_a_url_is_refused_as_one(url, flags):
    result = CliRunner().invoke(cli, ["serve", url, *flags])
    assert (result.exit_code, "URLs are not supported" in result.output) == (1, True)
    assert "hunter2" not in result.output
    with pytest.raises(jitney.LoadError, match="URLs are not supported"):
        Repository([url])
