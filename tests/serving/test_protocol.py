"""The rest of the protocol, through tritonclient (HTTP, gRPC, asyncio) and KServe's client."""

import asyncio
import gzip
import http.client
import json
import queue
import socket
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import jitney
import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from support import ROOT, Accumulator, Identity, body_of, eventually, mlp, request, run
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

torch.manual_seed(0)
MLP, X = mlp().requires_grad_(False), torch.randn(200, 4).numpy()
INFER = "/v2/models/mlp/infer"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path, loaded = tmp_path_factory.mktemp("models") / "m.pt", {}
    examples = {"mlp": (MLP, X[:1]), "echo": (Identity(), None), "total": (Accumulator(), X[0, :2])}
    for name, (module, example) in examples.items():
        jitney.save(module, path, example)
        loaded[name] = jitney.load(path)
    signature = loaded["mlp"].signature
    labelled = replace(signature.outputs[0], labels=("a", "b:c", "é"))
    loaded["mlp"] = loaded["mlp"].with_signature(replace(signature, outputs=(labelled,)))
    return loaded


@pytest.fixture
def server(models):
    with jitney.Server(models, port=0, grpc_port=0, max_body_bytes=1 << 20) as running:
        yield running


class Client:
    def __init__(self, kind, server):
        self.api = getattr(tritonclient, kind)
        port = server.port if kind == "http" else server.grpc_port
        self.client = self.api.InferenceServerClient(f"127.0.0.1:{port}")
        self.as_json = {} if kind == "http" else {"as_json": True}

    def inputs(self, **arrays):
        return [
            self.api.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
            for name, a in arrays.items()
        ]

    def __getattr__(self, name):
        return getattr(self.client, name)


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    connected = Client(request.param, server)
    yield connected
    connected.close()


def test_health_metadata_config_and_index(client):
    assert client.is_server_ready()
    assert client.is_model_ready("mlp")
    assert not client.is_model_ready("mlp", "2")
    assert "statistics" in client.get_server_metadata(**client.as_json)["extensions"]
    config, stateful = (client.get_model_config(m, **client.as_json) for m in ("mlp", "total"))
    config, stateful = (found.get("config", found) for found in (config, stateful))
    assert (config["max_batch_size"], list(map(int, config["input"][0]["dims"]))) == (64, [4])
    assert ("sequence_batching" in config, "sequence_batching" in stateful) == (False, True)
    assert "echo" in str(client.get_model_repository_index())
    with pytest.raises(InferenceServerException, match="--allow-model-control"):
        client.unload_model("mlp")
    with pytest.raises(InferenceServerException, match="there is no model 'absent'"):
        client.get_model_metadata("absent")


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(algorithm, client):
    names = ["request_compression_algorithm", "response_compression_algorithm"]
    options = dict.fromkeys(["compression_algorithm"] if client.as_json else names, algorithm)
    result = client.infer("mlp", client.inputs(input=X), **options)
    np.testing.assert_allclose(result.as_numpy("output"), MLP(torch.from_numpy(X)), atol=1e-6)


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
)
def test_every_datatype(dtype, client):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    result = client.infer("echo", client.inputs(x=x))
    np.testing.assert_array_equal(result.as_numpy("output"), x, strict=True)


def test_classification(client):
    wanted = [client.api.InferRequestedOutput("output", class_count=2)]
    classes = client.infer("mlp", client.inputs(input=X[:3]), outputs=wanted).as_numpy("output")
    scores, best = MLP(torch.from_numpy(X[:3])).topk(2)
    assert classes.shape == (3, 2)
    for text, score, index in zip(
        classes.ravel(), scores.numpy().flat, best.numpy().flat, strict=True
    ):
        value, rest = text.decode().split(":", 1)
        assert (float(value), rest) == (
            pytest.approx(score, abs=1e-5),
            f"{index}:{['a', 'b:c', 'é'][index]}",
        )


def test_sequences_by_number_and_by_name(client):
    def add(sequence, **flags):
        inputs = client.inputs(x=np.ones(2, "f"))
        return client.infer("total", inputs, sequence_id=sequence, **flags).as_numpy("output")[0]

    assert [add(7, sequence_start=True), add("s", sequence_start=True), add(7), add(0)] == [
        1,
        1,
        2,
        1,
    ]
    assert add("s", sequence_end=True) == 2
    with pytest.raises(InferenceServerException, match="begin it with sequence_start"):
        add("s")


def test_statistics_and_metrics(client, server):
    client.infer("mlp", client.inputs(input=X[:5]))
    with pytest.raises(InferenceServerException, match="dimension 1 must be 4"):
        client.infer("mlp", client.inputs(input=X[:5, :2]))
    assert (
        "batch_stats" in client.get_inference_statistics("mlp", **client.as_json)["model_stats"][0]
    )
    (stats,) = request(server, "/v2/models/mlp/stats")[1]["model_stats"]
    times = stats["inference_stats"]
    assert (stats["version"], stats["inference_count"], stats["execution_count"]) == ("1", 5, 1)
    assert [times[key]["count"] for key in ("success", "fail", "queue", "cache_hit")] == [
        1,
        1,
        1,
        0,
    ]

    text = server.service.handle("GET", "/metrics", {}).result().body.decode()
    samples = {
        (sample.name.removesuffix("_total"), sample.labels.get("le")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.get("model") == "mlp"
    }
    assert samples["nv_inference_count", None] == 5
    assert [samples["jitney_batch_size_bucket", bound] for bound in ("4", "8", "+Inf")] == [0, 1, 1]
    assert samples["jitney_request_duration_seconds_count", None] == 1


def test_a_name_stays_text_in_the_metrics(models):
    service, name = jitney.Service(), 'a"\\\nb'
    service.deploy(name, models["echo"])
    text = service.handle("GET", "/metrics", {}).result().body.decode()
    assert next(text_string_to_metric_families(text)).samples[0].labels["model"] == name


def test_a_grpc_stream_keeps_its_order_and_reports_errors_in_it(server):
    client, answers = Client("grpc", server), queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result.as_numpy("output")[0]))
    for step in range(20):
        inputs = client.inputs(x=np.ones(3 if step == 5 else 2, "f"))
        client.async_stream_infer("total", inputs, sequence_id=1, sequence_start=step == 0)
    got = [answers.get(timeout=60) for _ in range(20)]
    client.close()
    assert "dimension 0 must be 2" in str(got.pop(5))
    assert got == list(range(1, 20))


def test_grpc_contents_are_checked_like_json(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        call = service_pb2.ModelInferRequest(model_name="echo")
        call.inputs.add(name="x", datatype="INT8", shape=[2]).contents.int_contents.extend([1, -2])
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        assert infer(call).raw_output_contents == [b"\x01\xfe"]
        call.inputs[0].contents.int_contents[0] = 200
        with pytest.raises(grpc.RpcError, match="input 'x' has the value 200") as raised:
            infer(call)
        assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_second_server_cannot_share_the_grpc_port(server, models):
    with pytest.raises(jitney.Error, match="choose another --grpc-port"):
        jitney.Server(models, port=0, grpc_port=server.grpc_port)


def test_the_asyncio_clients_and_kserves(server):
    async def ask():
        answers = []
        for api, port in (
            (tritonclient.http.aio, server.port),
            (tritonclient.grpc.aio, server.grpc_port),
        ):
            async with api.InferenceServerClient(f"127.0.0.1:{port}") as client:
                inputs = [api.InferInput("input", [2, 4], "FP32").set_data_from_numpy(X[:2])]
                answers.append((await client.infer("mlp", inputs)).as_numpy("output"))
        return answers

    addresses = server.url, f"127.0.0.1:{server.grpc_port}"
    printed = run(
        sys.executable, ROOT / "tests/serving/kserve_client.py", *addresses, X[:2].tolist()
    )
    for answer in [*asyncio.run(ask()), *json.loads(printed)]:
        np.testing.assert_allclose(answer, MLP(torch.from_numpy(X[:2])), atol=1e-6)


def test_the_api_key_guards_both_protocols(models):
    with jitney.Server(models, port=0, grpc_port=0, api_key="secret") as server:
        for kind in ("http", "grpc"):
            client = Client(kind, server)
            inputs = client.inputs(input=X[:1])
            assert client.is_server_ready()
            for headers in ({}, {"authorization": "Bearer secretsecret"}, {"x-api-key": "secre"}):
                with pytest.raises(InferenceServerException, match="needs its API key"):
                    client.infer("mlp", inputs, headers=headers)
            for headers in ({"authorization": "Bearer secret"}, {"x-api-key": "secret"}):
                assert client.infer("mlp", inputs, headers=headers).as_numpy("output").shape == (
                    1,
                    3,
                )
            client.close()
        assert request(server, "/metrics")[0] == 401


def test_a_body_of_bare_bytes(server):
    headers = {"inference-header-content-length": "0"}
    _, fields, body = server.service.handle("POST", INFER, headers, X[:3].tobytes()).result()
    data = np.frombuffer(body[int(fields["Inference-Header-Content-Length"]) :], "f")
    np.testing.assert_allclose(data.reshape(3, 3), MLP(torch.from_numpy(X[:3])), atol=1e-6)


def test_limits(models):
    limits = {
        "max_body_bytes": 9000,
        "max_tensor_bytes": 64,
        "max_json_depth": 5,
        "max_connections": 2,
    }
    good, zipped = json.dumps(body_of(input=X[:1])).encode(), {"Content-Encoding": "gzip"}
    with jitney.Server(models, port=0, **limits) as server:
        for body, headers, status, message in [
            (gzip.compress(bytes(1 << 20)), zipped, 413, "once it is decompressed"),
            (gzip.compress(good)[:-9], zipped, 400, "cut short"),
            (zlib.compress(good)[:-1] + b"?", {"Content-Encoding": "deflate"}, 400, "cut short"),
            (body_of(input=X[:5]), {}, 413, "--max-tensor-mb"),
            (b"[" * 6, {}, 400, "deeper than 5"),
        ]:
            found, reply = request(server, INFER, body, headers)
            assert (found, message in reply["error"]) == (status, True), reply
        assert request(server, INFER, gzip.compress(good), zipped)[0] == 200
        address = "127.0.0.1", server.port
        with socket.create_connection(address), socket.create_connection(address):
            assert request(server, "/v2")[0] == 429


def test_priorities_timeouts_and_clients_that_leave(gated, gate):
    def send(value, **parameters):
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        connection.request(
            "POST", "/v2/models/m/infer", json.dumps(body_of(parameters, x=[[value]]))
        )
        return connection

    def metric(line):
        return lambda: line.encode() in server.service.handle("GET", "/metrics", {}).result().body

    with jitney.Server(
        {"m": gated}, port=0, workers=1, max_batch_size=1, max_queue_requests=3
    ) as server:
        connections = [gate.hold(lambda: send(0)), send(1), send(2, priority=1)]
        expired = send(8, timeout=1000).getresponse()
        assert (expired.status, expired.headers["Retry-After"]) == (503, "1")
        leaving = send(9)
        eventually(metric('pending_request_count{model="m",version="1"} 3'))
        assert send(7).getresponse().status == 503
        leaving.close()
        eventually(metric('reason="CANCELED"} 1'))
        gate.shut = False
        assert [connection.getresponse().status for connection in connections] == [200] * 3
    assert [x.item() for x in gate.calls] == [0, 2, 1]


def test_logs_have_request_ids_and_quote_what_clients_send(models, capfd):
    with jitney.Server(models, port=0, log_requests="all", log_format="json") as server:
        request(server, INFER, body_of(input=X[:1]) | {"id": 'a\n"b'}, {"X-Request-ID": "r1"})
        generated = (
            server.service.handle("GET", "/v2/models/%0Ax", {}).result().headers["X-Request-ID"]
        )
    first, second = map(json.loads, capfd.readouterr().err.splitlines())
    assert (first["request_id"], first["id"], first["status"]) == ("r1", 'a\n"b', 200)
    assert (second["request_id"], "no model '\nx'" in second["error"]) == (generated, True)


def test_it_mounts_in_fastapi(models):
    app = FastAPI()
    app.mount("/models", jitney.Service(models, max_body_bytes=999))
    with TestClient(app) as client, ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda x: client.post(f"/models{INFER}", json=body_of(input=[x])), X[:8])
        answers = [reply.json()["outputs"][0]["data"] for reply in replies]
        assert client.post(f"/models{INFER}", content=bytes(1000)).status_code == 413
    np.testing.assert_allclose(answers, MLP(torch.from_numpy(X[:8])), atol=1e-6)


SCALARS = (
    st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.floats() | st.text(max_size=3)
)
ANYTHING = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=6)
KEYS = [
    "binary_data_size",
    "classification",
    "sequence_id",
    "sequence_start",
    "timeout",
    "priority",
]
PARAMETERS = st.dictionaries(st.sampled_from(KEYS), SCALARS | st.integers(0, 8), max_size=2)
TENSORS = st.fixed_dictionaries(
    {
        "name": st.just("x"),
        "datatype": st.sampled_from(
            ["BOOL", "UINT8", "INT64", "FP16", "BF16", "FP32", "BYTES", "?"]
        ),
        "shape": st.lists(st.integers(-1, 3) | st.integers(), max_size=3) | ANYTHING,
    },
    optional={"data": st.lists(st.integers(0, 1), max_size=3) | ANYTHING, "parameters": PARAMETERS},
)
OUTPUTS = st.lists(
    st.fixed_dictionaries({"name": st.just("output"), "parameters": PARAMETERS}), max_size=1
)


@pytest.fixture(scope="module")
def service(models):
    return jitney.Service(models)


@settings(max_examples=400)
@given(TENSORS, OUTPUTS, PARAMETERS, st.binary(max_size=8))
def test_any_request_gets_an_answer_or_a_reason(service, tensor, outputs, parameters, tail):
    head = json.dumps({"inputs": [tensor], "outputs": outputs, "parameters": parameters}).encode()
    headers = {"inference-header-content-length": str(len(head))}
    tail = tail if "binary_data_size" in tensor.get("parameters", {}) else b""
    status, _, body = service.handle("POST", "/v2/models/echo/infer", headers, head + tail).result()
    assert status in (200, 400, 413, 503)
    assert ("outputs" if status == 200 else "error") in json.loads(body)


@given(
    st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=40),
    st.sampled_from(["f4", "f8"]),
)
def test_floats_survive_json_exactly(service, values, dtype):
    x = np.array(values, dtype)
    reply = service.handle(
        "POST", "/v2/models/echo/infer", {}, json.dumps(body_of(x=x)).encode()
    ).result()
    np.testing.assert_array_equal(np.array(json.loads(reply.body)["outputs"][0]["data"], dtype), x)


def test_decimals_round_as_in_python_even_between_two_floats(service):
    rng = np.random.default_rng(0)
    floats = np.float32(rng.standard_normal(3000) * 10.0 ** rng.integers(-4, 19, 3000))
    ties = (np.float64(floats) + np.nextafter(floats, np.float32(np.inf))) / 2
    near_ties = ties + np.spacing(ties) * rng.integers(-8, 9, 3000)
    texts = ["0", "-0", "-0.0", "16777217", "9" * 19, "9" * 20, "0." + "0" * 18 + "1", "1" * 30]
    for x in (*np.float64(floats), *ties, *near_ties):
        whole = len(f"{abs(x):.0f}")
        texts += [repr(float(x)), *(f"{x:.{max(n - whole, 0)}f}" for n in (8, 17, 18, 19, 20))]
    head = {"name": "x", "datatype": "FP32", "shape": [len(texts)], "data": "DATA"}
    body = json.dumps({"inputs": [head]}).replace('"DATA"', f"[{','.join(texts)}]")
    reply = service.handle("POST", "/v2/models/echo/infer", {}, body.encode()).result()
    echoed = json.loads(reply.body, parse_int=float)["outputs"][0]["data"]
    expected = np.float32([float(text) for text in texts])
    np.testing.assert_array_equal(np.float32(echoed).view("u4"), expected.view("u4"))


NUMBERS = (
    "0 -0 12 -1.5 1e3 1E-60 1e39 1e999 05 -05 .5 5. 5.e1 +1 - 1e "
    '1.5e 00.5 1.2.3 1234567:8 inf nan 0x1 true "[1,"'
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*NUMBERS.split(), *["1", "0.25"] * 20, ""]), min_size=4, max_size=4),
    st.sampled_from([",", ", ", " ,", ",\n\t"]),
    st.sampled_from(["[A,B,C,D]", "[ [A,B],[C,D]]", "[A,B,C,D,]", "[A,B,C,D,1,1]", "[A,B,[C,D]]"]),
)
def test_json_data_is_read_as_python_reads_it(service, numbers, comma, layout):
    data = layout.translate(str.maketrans(dict(zip("ABCD,", [*numbers, comma], strict=True))))
    body = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": ' + data + "}]}"
    reply = service.handle("POST", "/v2/models/echo/infer", {}, body.encode()).result()
    try:
        with np.errstate(over="ignore"):
            expected = np.float32(json.loads(data)).reshape(4)
    except ValueError:
        expected = None
    if expected is None or "true" in numbers or not np.isfinite(expected).all():
        assert reply.status == 400
    else:
        assert np.array_equal(np.float32(json.loads(reply.body)["outputs"][0]["data"]), expected)
