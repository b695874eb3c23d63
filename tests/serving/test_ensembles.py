"""Triton's ensembles."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from jitney.serving import OnDemand
from serving.python_models import (
    ask,
    infer,
    put_config,
    put_ensemble,
    put_python,
    statistics,
    tensors,
)
from serving.repositories import index, put, put_onnx, served, settle
from support import ROOT, Times, body_of, request

PAIRS = (
    "max_batch_size: 8\n" + tensors("input", "a", dims="[2]") + tensors("output", "z", dims="[2]")
)


def step(model, source, target):
    return model, {"x": source}, {"output": target}


@pytest.fixture
def chain(tmp_path):
    """Multiplies by 6. The ensemble's name sorts before those of its steps."""
    put(tmp_path / "two/1/model.pt", Times(2))
    put(tmp_path / "three/1/model.pt", Times(3))
    put_ensemble(tmp_path / "chain", PAIRS, step("three", "b", "z"), step("two", "a", "b"))
    return tmp_path


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_python_before_and_after_two_kinds_of_model(protocol, tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(2, 2)
    put(tmp_path / "layer/1/model.pt", layer)
    put_onnx(tmp_path / "negate/1/model.onnx", "(float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }")
    put_python(
        tmp_path / "parse",
        """
        def execute(self, requests):
            rows = [[list(map(float, t.split())) for t in read(r, "text")[:, 0]] for r in requests]
            return [reply(numbers=np.array(own, "f")) for own in rows]
        """,
        "max_batch_size: 8"
        + tensors(" input", "text", kind="STRING", dims="[1]")
        + tensors("output", "numbers", dims="[2]"),
    )
    put_python(
        tmp_path / "add",
        """
        def execute(self, requests):
            return [reply(sum=read(r, "p") + read(r, "q")) for r in requests]
        """,
        tensors("input", "p", "q", dims="[-1, 2]") + tensors("output", "sum", dims="[-1, 2]"),
    )
    put_ensemble(
        tmp_path / "all",
        "max_batch_size: 8"
        + tensors(" input", "line", kind="STRING", dims="[1]")
        + tensors("output", "total", "minus", dims="[2]"),
        ("add", {"p": "scores", "q": "minus"}, {"sum": "total"}),
        ("layer", {"input": "row"}, {"output": "scores"}),
        ("negate", {"x": "row"}, {"y": "minus"}),
        ("parse", {"text": "line"}, {"numbers": "row"}),
    )
    lines, rows = np.array([["1 2"], ["3 -4"]], object), torch.tensor([[1.0, 2], [3, -4]])
    with served(tmp_path, allow_native_code=True, grpc_port=0) as (_, server):
        port = server.port if protocol == "http" else server.grpc_port
        with getattr(tritonclient, protocol).InferenceServerClient(f"127.0.0.1:{port}") as client:
            result = infer(client, "all", {"line": lines})
            np.testing.assert_allclose(
                result.as_numpy("total"), (layer(rows) - rows).detach(), 1e-5
            )
            result = infer(client, "all", {"line": lines}, ["minus"])
            assert np.array_equal(result.as_numpy("minus"), -rows)
        counts = {m: statistics(server, m)["inference_count"] for m in ("all", "layer", "negate")}
        assert counts == {"all": 4, "layer": 2, "negate": 4}
        status, error = ask(server, "all", line=np.array([["one"]], object))
        assert status == 500
        assert error.startswith("in step 4 (model 'parse') of 'all': ValueError")
        assert request(server, "/v2/models/all")[1]["platform"] == "ensemble"
        config = request(server, "/v2/models/all/config")[1]
        assert config["ensemble_scheduling"]["step"][0]["model_version"] == -1
        for route in ("/status", "/v2/models/all/plan", "/v2/models/add/plan"):
            assert request(server, route)[0] == 200


def test_the_example_in_the_manual(tmp_path):
    page = (ROOT / "docs/python-models.md").read_text()
    for name, text in re.findall(r"`repository/(\S+)`[^`]*\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    put(tmp_path / "net/1/model.pt", layer := torch.nn.Linear(2, 3))
    with served(tmp_path, allow_native_code=True) as (_, server):
        reply = request(server, "/v2/models/both/infer", re.search("-d '(.*)'", page)[1])[1]
        expected = layer(torch.tensor([0.5, 1])).tolist()
        assert reply["outputs"][0]["data"] == pytest.approx(expected, abs=1e-6)
        refusal = ask(server, "both", text=np.array([["x"]], object))
        assert refusal == (400, "in step 1 (model 'parse') of 'both': send numbers")


def test_steps_join_their_models_batches_and_a_bad_request_fails_alone(gate, gated, tmp_path):
    def send(model, **arrays):
        body = json.dumps(body_of(**arrays)).encode()
        return repository.service.handle("POST", f"/v2/models/{model}/infer", {}, body)

    head = tensors("input", "a", kind="INT64", dims="[2]") + tensors("output", "z", dims="[1]")
    put_ensemble(tmp_path / "outer", f"max_batch_size: 8 {head}", step("gated", "a", "z"))
    with served(tmp_path, workers=1) as (repository, _):
        first = gate.hold(lambda: send("outer", a=[[0, 0]]))
        others = [send("outer", a=[[1, 2]]), send("gated", x=[[3, 4]]), send("outer", a=[[1, 99]])]
        gate.shut = False
        replies = [json.loads(reply.result().body) for reply in (first, *others)]
    assert [reply["outputs"][0]["data"] for reply in replies[:3]] == [[0], [6], [14]]
    assert replies[3]["error"].startswith("in step 1 (model 'gated') of 'outer': ")
    assert len(gate.calls[1]) == 3


def test_a_member_is_reloaded_under_load(chain):
    def load():
        seen = set()
        while not done.is_set():
            seen.add(tuple(ask(server, "chain", a=[[1, 2]])["z"]))
        return seen

    done = threading.Event()
    with served(chain) as (repository, server), ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            for version, factor in ((1, 4), (2, 5)):
                put(chain / f"two/{version}/model.pt", Times(factor))
                settle(repository)
                assert ask(server, "chain", a=[[1, 2]]) == {"z": [3 * factor, 6 * factor]}
        finally:
            done.set()
        assert set().union(*(c.result() for c in clients)) <= {(6, 12), (12, 24), (15, 30)}


def test_an_ensemble_follows_its_members_coming_and_going(chain):
    (chain / "two").rename(chain / ".two")
    with served(chain, allow_control=True) as (repository, server):
        assert "step 2 cannot run: there is no model 'two'" in index(server)["chain", None]
        (chain / ".two").rename(chain / "two")
        settle(repository)
        assert ask(server, "chain", a=[[1, 2]]) == {"z": [6, 12]}
        assert request(server, "/v2/repository/models/two/unload", b"")[0] == 200
        assert request(server, "/v2/models/chain/ready")[0] == 400
        assert "step 2 (model 'two')" in ask(server, "chain", a=[[1, 2]])[1]


def test_members_load_on_demand(chain):
    with served(chain, on_demand=OnDemand()) as (repository, server):
        assert ask(server, "chain", a=[[1, 2]]) == {"z": [6, 12]}
        repository._retire("three", "it was idle")
        assert ask(server, "chain", a=[[1, 2]]) == {"z": [6, 12]}


def test_an_ensemble_without_batches_or_a_version_folder_holds_another(chain):
    head = tensors("input", "p", dims="[2]") + tensors("output", "q", dims="[2]")
    put_ensemble(chain / "around", head, ("chain", {"a": "p"}, {"z": "q"}))
    (chain / "around/1").rmdir()
    with served(chain) as (_, server):
        reply = request(server, "/v2/models/around/infer", body_of(p=np.ones(2, "f")))[1]
    assert reply["outputs"] == [{"name": "q", "datatype": "FP32", "shape": [2], "data": [6, 6]}]


def test_a_wrong_ensemble_is_refused_with_the_reason(chain):
    wrong_type = PAIRS.replace("FP32", "INT32", 1)
    cases = {
        "step 1 (model 'two') has no input 'a'": (PAIRS, ("two", {"a": "a"}, {"output": "z"})),
        "has no output 'y'; it has: output": (PAIRS, ("two", {"x": "a"}, {"y": "z"})),
        "needs the input 'x'": (PAIRS, ("two", {}, {"output": "z"})),
        "takes 'q', which is neither": (PAIRS, step("two", "q", "z")),
        "no step gives the output 'z'": (PAIRS, step("two", "a", "b")),
        "'z' comes from both": (PAIRS, step("two", "a", "z"), step("three", "a", "z")),
        "form a circle": (PAIRS, step("two", "z", "b"), step("three", "b", "z")),
        "'a' is int32[batch, 2] for the ensemble, and float32": (wrong_type, step("two", "a", "z")),
        "[batch, 2, 2, 2] for the ensemble": (
            PAIRS.replace("[2]", "[2, 2, 2]"),
            step("two", "a", "z"),
        ),
        "one of its own steps": (PAIRS, ("m9", {"a": "a"}, {"z": "z"})),
        "model 'm11' is not loaded": (PAIRS, ("m11", {"a": "a"}, {"z": "z"})),
        "own steps, through 'm10'": (PAIRS, ("m10", {"a": "a"}, {"z": "z"})),
    }
    for number, case in enumerate(cases.values()):
        put_ensemble(chain / f"m{number}", *case)
    put_config(chain / "empty", 'platform: "ensemble"')
    with served(chain) as (_, server):
        problems = index(server)
    for number, reason in enumerate(cases):
        assert reason in problems[f"m{number}", None]
    assert "needs both" in problems["empty", None]
