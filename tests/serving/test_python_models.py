"""Models for Triton's Python backend, as its clients and its authors see them."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from serving.python_models import HEAD, X_TO_Y, ask, infer, put_python, statistics, tensors
from serving.repositories import index, put, served, settle
from support import Times, eventually, request
from tritonclient.utils import InferenceServerException

KINDS = {
    "BOOL": "?", "UINT8": "u1", "UINT16": "u2", "UINT32": "u4", "UINT64": "u8", "INT8": "i1",
    "INT16": "i2", "INT32": "i4", "INT64": "i8", "FP16": "f2", "FP32": "f4", "FP64": "f8",
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    put(folder / "triple/1/model.pt", Times(3))
    every_kind = "".join(
        tensors("input", kind, kind=kind, dims="[-1, -1]", more="optional: true")
        + tensors("output", kind, kind=kind, dims="[-1, -1]")
        for kind in (*KINDS, "STRING", "BF16")
    )
    put_python(
        folder / "transpose",
        """
        def execute(self, requests):
            return [reply(**{t.name(): t.array.T for t in r.inputs()}) for r in requests]
        """,
        every_kind,
    )
    put_python(
        folder / "batched",
        """
        def execute(self, requests):
            time.sleep(0.05)
            errors = {-1: pb_utils.TritonError.INVALID_ARG, -2: pb_utils.TritonError.UNAVAILABLE}
            if any(read(r).min() == -3 for r in requests):
                raise KeyError("three")
            if any(read(r).min() == -4 for r in requests):
                return []
            np.concatenate([read(r) for r in requests])
            return [
                pb_utils.InferenceResponse(error=pb_utils.TritonError("negative", code))
                if (code := errors.get(read(r).min())) else reply(y=read(r) + 1)
                for r in requests
            ]
        """,
        X_TO_Y + "max_batch_size: 8 dynamic_batching {}",
    )
    put_python(
        folder / "mirror",
        """
        def initialize(self, args):
            self.args = args

        def execute(self, requests):
            r = requests[0]
            seen = self.args | {
                "requests": len(requests), "id": r.request_id(), "flags": r.flags(),
                "sequence": r.correlation_id(), "parameters": json.loads(r.parameters()),
                "wanted": r.requested_output_names(), "shape": read(r).shape,
                "cancelled": r.is_cancelled(), "torch": "torch" in sys.modules,
            }
            return [reply(y=np.array([[json.dumps(seen)]], object), unlisted=[1])]
        """,
        tensors("input", "x", dims="[4]", more="reshape { shape: [2, 2] }")
        + tensors("output", "y", kind="STRING", dims="[1]")
        + 'max_batch_size: 4 parameters { key: "k" value { string_value: "v" } }',
    )
    put_python(
        folder / "caller",
        """
        async def execute(self, requests):
            x = pb_utils.Tensor("x", read(requests[0])[None])
            def to(model):
                return pb_utils.InferenceRequest(
                    model_name=model, inputs=[x], requested_output_names=[])
            first = to(b"triple" if x.as_numpy().any() else "absent").exec()
            if first.has_error():
                return [first]
            others = await asyncio.gather(to("batched").async_exec(), to("triple").async_exec())
            total = sum(r.output_tensors()[0].as_numpy() for r in (first, *others))
            assert pb_utils.is_model_ready("triple") and not pb_utils.is_model_ready("absent")
            return [reply(y=total[0])]
        """,
    )
    with served(folder, allow_native_code=True, grpc_port=0) as (_, running):
        yield running


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    module, port = getattr(tritonclient, request.param), server.port
    port = port if request.param == "http" else server.grpc_port
    with module.InferenceServerClient(f"127.0.0.1:{port}") as connected:
        yield connected


def test_every_datatype_passes_both_ways(client):
    arrays = {kind: np.arange(6).reshape(2, 3).astype(dtype) for kind, dtype in KINDS.items()}
    arrays["STRING"] = np.array([[b"", b"\xff\0"], [b"a\0", "é".encode()], [b"b", b"c"]], object)
    arrays["FP32"] = np.random.default_rng(0).random((3000, 3000), "f")
    arrays["INT8"] = np.zeros((0, 3), "i1")
    result = infer(client, "transpose", arrays)
    for name, array in arrays.items():
        assert result.as_numpy(name).dtype == array.dtype
        assert np.array_equal(result.as_numpy(name), array.T)


def test_bfloat16_passes_both_ways(server):
    tensor = {"name": "BF16", "datatype": "BF16", "shape": [1, 2], "data": [1.5, -2]}
    reply = request(server, "/v2/models/transpose/infer", {"inputs": [tensor]})[1]
    assert reply["outputs"] == [tensor | {"shape": [2, 1]}]


def test_a_model_sees_its_config_and_its_request(client):
    parameters = {"a": "b", "n": 3, "on": True}
    result = infer(
        client,
        "mirror",
        {"x": np.ones((3, 4), "f")},
        request_id="r1",
        sequence_id=7,
        sequence_start=True,
        parameters=parameters,
    )
    seen = json.loads(result.as_numpy("y").item())
    config = json.loads(seen.pop("model_config"))
    assert config["parameters"] == {"k": {"string_value": "v"}}
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (4, [4])
    assert seen.pop("model_repository").endswith("/mirror")
    assert seen == {
        **{"model_name": "mirror", "model_version": "1", "model_instance_kind": "CPU"},
        **{"model_instance_name": "mirror_0_0", "model_instance_device_id": "0"},
        **{"requests": 1, "id": "r1", "flags": 1, "sequence": 7, "parameters": parameters},
        **{"wanted": ["y"], "shape": [3, 2, 2], "cancelled": False, "torch": False},
    }
    assert result.as_numpy("unlisted") is None


def test_waiting_requests_of_one_shape_form_a_batch_and_fail_singly(server):
    rows = [[[value] * (1 + value % 2)] for value in (0, 1, 2, -1, 3, 4, -2, 5)]
    before = statistics(server, "batched")["execution_count"]
    with ThreadPoolExecutor(len(rows)) as pool:
        replies = list(pool.map(lambda x: ask(server, "batched", x=x), rows))
    errors = {-1: (400, "negative"), -2: (503, "negative")}
    assert replies == [errors.get(x[0][0]) or {"y": [v + 1 for v in x[0]]} for x in rows]
    assert statistics(server, "batched")["execution_count"] - before < len(rows)


@pytest.mark.parametrize(
    ("inputs", "status", "message"),
    [
        ({"x": [[-3]]}, 500, "KeyError: 'three'"),
        ({"x": [[-4]]}, 500, "must return a list of 1 responses"),
        ({"x": [1]}, 400, "add a leading dimension"),
        ({"x": np.ones((1, 1), "i4")}, 400, "convert it to float32"),
        ({"x": np.array([["a"]], object)}, 400, "is text[1], expected float32"),
        ({"z": [[1]]}, 400, "there is no input 'z'"),
        ({}, 400, "input 'x' is missing"),
    ],
)
def test_a_failure_has_its_reason_and_leaves_the_model_working(inputs, status, message, server):
    reply = ask(server, "batched", **inputs)
    assert reply[0] == status
    assert message in reply[1]
    assert ask(server, "batched", x=[[1]]) == {"y": [2]}


def test_a_model_calls_other_models(client):
    assert infer(client, "caller", {"x": np.array([1, 2], "f")}).as_numpy("y").tolist() == [8, 15]
    with pytest.raises(InferenceServerException, match="there is no model 'absent'") as error:
        infer(client, "caller", {"x": np.zeros(2, "f")})
    assert error.value.status() in ("404", "StatusCode.NOT_FOUND")


def test_a_model_without_a_config_completes_it_and_imports_its_neighbours(tmp_path):
    (tmp_path / "m/1").mkdir(parents=True)
    (tmp_path / "m/1/near.py").write_text("STEP = 2")
    (tmp_path / "m/1/model.py").write_text(
        f"""import near\nfrom .near import STEP\n{HEAD}
    @staticmethod
    def auto_complete_config(config):
        config.add_input({{"name": "x", "data_type": "TYPE_FP32", "dims": [1]}})
        config.add_output({{"name": "y", "data_type": "TYPE_FP32", "dims": [1]}})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    def execute(self, requests):
        return [reply(y=read(r) + near.STEP + STEP) for r in requests]
"""
    )
    with served(tmp_path, allow_native_code=True) as (repository, server):
        assert ask(server, "m", x=[[1]]) == {"y": [5]}
        config = request(server, "/v2/models/m/config")[1]
        assert (config["max_batch_size"], config["input"][0]["dims"]) == (4, [1])
        assert request(server, "/v2/models/m")[1]["inputs"][0]["shape"] == [-1, 1]
        (tmp_path / "m/1/near.py").write_text("STEP = 3")
        settle(repository)
        assert ask(server, "m", x=[[1]]) == {"y": [7]}


def test_logs_and_metrics_reach_the_server_and_clients_data_does_not(tmp_path, capfd):
    put_python(
        tmp_path / "m",
        """
        def initialize(self, args):
            Family = pb_utils.MetricFamily
            self.rows = Family("rows", "Rows\\nseen", Family.COUNTER).Metric({"by": 'a"b'})
            self.sizes = Family("sizes", "", Family.HISTOGRAM).Metric(buckets=[2, 10])
            pb_utils.Logger.log_warn("two\\nlines")
            print("printed")

        def execute(self, requests):
            self.rows.increment(2)
            self.sizes.observe(3)
            raise ValueError(f"bad {read(requests[0])}")
        """,
        X_TO_Y + "instance_group { count: 2 }",
    )
    options = {"log_format": "json", "log_requests": "failures", "allow_native_code": True}
    with served(tmp_path, **options) as (_, server):

        def samples():
            with urllib.request.urlopen(f"{server.url}/metrics") as page:
                families = text_string_to_metric_families(page.read().decode())
            return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

        for _ in range(2):
            assert ask(server, "m", x=[31337]) == (500, "ValueError: bad [31337.]")
        eventually(lambda: samples().get(("sizes_count",)) == 2)
        assert samples()["rows_total", 'a"b'] == 4
        assert [samples()["sizes_bucket", le] for le in ("2.0", "10.0", "+Inf")] == [0, 2, 2]
    log = capfd.readouterr().err
    lines = {(e["level"], e["message"], e.get("model")) for e in map(json.loads, log.splitlines())}
    assert {("warning", "two\nlines", "m"), ("info", "printed", "m")} <= lines
    assert "execute() raised ValueError (at model.py:" in log
    assert "31337" not in log


def test_a_model_that_cannot_be_served_gives_its_reason(tmp_path):
    works = "def execute(self, requests): pass"
    cases = {
        "missing": (f"import no_such_package\n{works}", X_TO_Y, "imports 'no_such_package'"),
        "raises": (f"def initialize(s, a): 1 / 0\n{works}", X_TO_Y, "ZeroDivisionError"),
        "exits": (f"os._exit(3)\n{works}", X_TO_Y, "exited with status 3"),
        "empty": ("pass", X_TO_Y, "needs a class TritonPythonModel, with execute()"),
        "unlisted": (works, "", "needs its outputs listed"),
        "decoupled": (works, "model_transaction_policy { decoupled: true }", "decoupled"),
    }
    for name, (methods, config, _) in cases.items():
        put_python(tmp_path / name, methods, config)
    (tmp_path / "missing/1/requirements.txt").write_text("no_such_package")
    with served(tmp_path, allow_native_code=True, allow_control=True) as (_, server):
        problems = index(server)
    for name, (*_, reason) in cases.items():
        assert reason in problems[name, None]
        assert str(tmp_path) not in problems[name, None]


def test_no_code_runs_without_permission(tmp_path):
    put_python(tmp_path / "m", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with served(tmp_path, allow_control=True) as (_, server):
        assert "pass --allow-native-code" in index(server)["m", None]
    assert not (tmp_path / "ran").exists()
