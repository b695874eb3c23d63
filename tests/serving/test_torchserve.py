"""TorchServe's archives and routes. test_beside_torchserve.py compares with the real server."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc
from jitney.serving import OnDemand
from PIL import Image
from servers.load import free_port
from serving.archives import (
    DERIVED,
    LABELLED,
    MIRROR,
    ONE_WORKER,
    Detector,
    Segmenter,
    call,
    classifier,
    photo,
    predict,
    put_archive,
)
from serving.python_models import infer, is_running
from serving.repositories import index, put, served, settle
from support import Times, eventually

MIRROR_FILES = {"handler.py": MIRROR, **ONE_WORKER}
DRAWN = [[0.5, -1.0], [2.0, 3.0]]


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 3).eval()


def normalized(file):
    """The pictures' preprocessing in torch's own operators, which round a little differently."""
    pixels = torch.tensor(np.array(Image.open(io.BytesIO(file)))).permute(2, 0, 1)[None] / 255
    size = [int(256 * side / min(pixels.shape[2:])) for side in pixels.shape[2:]]
    resized = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
    top, left = (round((side - 224) / 2) for side in size)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (resized[..., top : top + 224, left : left + 224] - mean) / deviation


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    """Served without any flag."""
    store = tmp_path_factory.mktemp("store")
    put_archive(store, "classes", "image_classifier", torch.jit.script(classifier()), LABELLED)
    put_archive(store, "mirror", "handler.py", files=MIRROR_FILES)
    put_archive(store, "eager", "base_handler", linear(), {"model.py": "raise SystemExit"})
    put_archive(
        store, "masked", "base_handler", torch.jit.script(linear()), {"base_handler.py": ""}
    )
    with served(store) as (_, server):
        yield server


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    put_archive(store, "mirror", "handler.py", files=MIRROR_FILES)
    put(store / "plain.pt", Times(2))
    with served(store, allow_native_code=True, grpc_port=0, log_requests="all") as (_, server):
        yield server


@pytest.mark.parametrize("turned", [False, True])
def test_image_classifier_takes_a_picture_in_each_form(turned, built_in):
    file = photo(turned=turned)
    best = classifier()(normalized(file)).softmax(1)[0].topk(5)
    reply = predict(built_in, "classes", content=file)
    assert list(reply.json()) == [f"class {index}" for index in best.indices]
    # Pillow rounds each resized pixel to 8 bits.
    assert list(reply.json().values()) == pytest.approx(best.values.tolist(), abs=2e-4)
    others = [
        call(built_in, "PUT", "/predictions/classes/1.0", content=file),
        predict(built_in, "classes", files={"data": ("cat.jpg", file)}),
        predict(built_in, "classes", json=base64.b64encode(file).decode()),
        predict(
            built_in,
            "classes",
            content=file,
            headers={"Content-Type": "application/x-www-form-urlencoded"},
        ),
        call(built_in, "POST", "/invocations", content=file),
    ]
    assert [other.text for other in others] == [reply.text] * len(others)


def test_pictures_in_one_batch_get_their_own_answers(built_in):
    def send(file):
        return predict(built_in, "classes", content=file).json()

    files = [photo("coffee"), b"text", photo(), photo("astronaut")] * 4
    alone = [send(file) for file in files[:4]] * 4
    with ThreadPoolExecutor(len(files)) as pool:
        for reply, expected in zip(pool.map(send, files), alone, strict=True):
            assert reply == (expected if "error" in expected else pytest.approx(expected, 1e-5))


def test_a_bad_picture_gets_its_reason(built_in):
    Image.new("RGB", (1, 60_000)).save(thin := io.BytesIO(), "PNG")
    cases = {
        b"text": "format is unknown",
        photo()[:5000]: "truncated",
        thin.getvalue(): "pixels",
        b"": "send the input",
    }
    for body, reason in cases.items():
        reply = predict(built_in, "classes", content=body)
        assert (reply.status_code, reason in reply.json()["message"]) == (400, True), reply.text
    assert predict(built_in, "classes", content=photo("camera")).status_code == 200


def test_an_archives_own_code_needs_permission(built_in):
    problems = index(built_in)
    for name in ("mirror", "eager", "masked"):
        assert "pass --allow-native-code" in problems[name, None]
    assert "--allow-native-code" in predict(built_in, "mirror").json()["message"]
    assert call(built_in, "GET", "/ping").json() == {"status": "Healthy"}


@pytest.mark.full
def test_the_other_built_in_handlers(tmp_path):
    put_archive(tmp_path, "regions", "image_segmenter", torch.jit.script(Segmenter()), ONE_WORKER)
    put_archive(tmp_path, "boxes", "object_detector", torch.jit.script(Detector()), LABELLED)
    put_archive(tmp_path, "rows", "base_handler", torch.jit.script(linear()), ONE_WORKER)
    source = "import torch\nclass Net(torch.nn.Linear):\n  def __init__(s): super().__init__(2, 3)"
    put_archive(tmp_path, "eager", "base_handler", linear(), {"model.py": source, **ONE_WORKER})
    file = photo()
    with served(tmp_path, allow_native_code=True) as (_, server):
        regions = torch.tensor(predict(server, "regions", content=file).json())
        expected = Segmenter()(normalized(file))["out"].softmax(1)[0].max(0)
        torch.testing.assert_close(regions[..., 1], expected.values, atol=5e-3, rtol=0)
        assert (regions[..., 0] == expected.indices).float().mean() > 0.98
        red = np.array(Image.open(io.BytesIO(file)))[..., 0].mean() / 255
        found = predict(server, "boxes", content=file).json()
        assert found == [{"class 0": [0, 0, 451, 300], "score": pytest.approx(red, 1e-5)}]
        for name in ("rows", "eager"):
            reply = torch.tensor(predict(server, name, json=DRAWN).json())
            torch.testing.assert_close(reply, linear()(torch.tensor(DRAWN)))


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        ({"content": b"\xff"}, {"body": bytearray(b"\xff")}),
        ({"json": {"a": [1]}}, {"body": {"a": [1]}}),
        (
            {"content": "{", "headers": {"content-type": "application/json"}},
            {"body": bytearray(b"{")},
        ),
        ({"content": "é", "headers": {"Content-Type": "text/plain; charset=utf-8"}}, {"body": "é"}),
        ({"data": {"a": "1 &é", "b": ""}}, {"a": bytearray("1 &é".encode()), "b": bytearray()}),
        (
            {
                "data": {"a": "1"},
                "files": {"f": ("f", b"[2]", "application/json"), "g": ("g", b"\r\n--\r\n")},
            },
            {"a": bytearray(b"1"), "f": [2], "g": bytearray(b"\r\n--\r\n")},
        ),
    ],
)
def test_a_handler_gets_each_kind_of_body(sent, seen, mirror):
    assert predict(mirror, "mirror", **sent).json() == {k: repr(v) for k, v in seen.items()}


@pytest.mark.parametrize(
    ("order", "status", "body"),
    [
        ("text", 200, "é".encode()),
        ("bytes", 200, b"\0\xff"),
        ("raise", 503, "Prediction failed"),
        ("refuse", 418, "not today"),
        ("none", 503, "Invalid model predict output"),
        ("two", 503, "number of batch response mismatched"),
        ("set", 503, "Unsupported model output data type."),
        pytest.param(
            "stream", 501, "jitney does not support streamed replies", marks=pytest.mark.full
        ),
        ("crash", 500, "the model's Python process has ended: it exited with status 1"),
    ],
)
def test_a_handlers_result_or_failure_becomes_the_reply(order, status, body, mirror):
    reply = predict(mirror, "mirror", headers={"Do": order})
    assert reply.status_code == status
    if status == 200:
        assert reply.content == body
    else:
        assert reply.json() == {
            "code": status,
            "type": "InternalServerException",
            "message": body,
            "error": body,
        }


def test_a_handler_sets_headers_but_a_client_cannot_add_one_through_it(mirror):
    reply = predict(mirror, "mirror", json="a", headers={"Do": "status"})
    assert (reply.status_code, reply.headers["content-type"], reply.headers["x-note"]) == (
        202,
        "text/csv",
        "a",
    )
    reply = predict(mirror, "mirror", json="a\r\nSet-Cookie: b", headers={"Do": "status"})
    assert (reply.status_code, "set-cookie" in reply.headers) == (503, False)


@pytest.mark.parametrize(
    ("method", "path", "status", "kind"),
    [
        ("POST", "/predictions/absent", 404, "ModelNotFoundException"),
        ("POST", "/predictions/plain", 404, "ModelNotFoundException"),
        ("POST", "/predictions/mirror/2.0", 404, "ModelVersionNotFoundException"),
        ("POST", "/predictions", 404, "ResourceNotFoundException"),
        ("DELETE", "/predictions/mirror", 405, "MethodNotAllowedException"),
        ("GET", "/models/%ff", 404, "ModelNotFoundException"),
        ("GET", "/models?limit=x", 400, "BadRequestException"),
        ("DELETE", "/models/mirror", 403, "BadRequestException"),
        ("POST", "/models?url=mirror.mar", 403, "BadRequestException"),
        ("PUT", "/models/mirror?min_worker=2", 403, "BadRequestException"),
    ],
)
def test_errors_have_torchserves_form(method, path, status, kind, mirror):
    reply = call(mirror, method, path)
    assert (reply.status_code, reply.json()["code"], reply.json()["type"]) == (status, status, kind)


def test_an_archive_answers_over_grpc(mirror):
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{mirror.grpc_port}") as client:
        body = {"body": np.array([b"[1]"], object)}
        result = infer(client, "mirror", body, parameters={"content-type": "application/json"})
    assert json.loads(result.as_numpy("prediction").item()) == {"body": "[1]"}


@pytest.mark.full
def test_basehandler_runs_its_model_on_the_engine_and_in_batches(tmp_path):
    handler = f"""{DERIVED}
        def postprocess(self, data):
            if data.abs().max() > 1000:
                self.model.bias.data.zero_()
            return [[row, len(data), bool(self.model._model)] for row in data.tolist()]
    """
    files = {"handler.py": handler, "config.yaml": "scale: 2\nbatchSize: 4\nminWorkers: 1"}
    put_archive(tmp_path, "m", "handler.py", torch.jit.script(linear()), files)
    rows = torch.randn(24, 2)
    with served(tmp_path, allow_native_code=True) as (_, server), ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda row: predict(server, "m", json=row).json(), rows.tolist())
        answers, sizes, on_engine = zip(*replies, strict=True)
        torch.testing.assert_close(torch.tensor(answers), linear()(2 * rows))
        assert (max(sizes) <= 4, all(on_engine)) == (True, True)
        eventually(
            lambda: 'Rows{Level="Model",ModelName="m"} 24' in call(server, "GET", "/metrics").text
        )
        predict(server, "m", json=[1e6, 1e6])  # The handler changes the module, and that counts.
        assert predict(server, "m", json=[0.0, 0.0]).json() == [[0, 0, 0], 1, False]


def put_constant(store, name, value, **options):
    files = {"handler.py": f"def handle(data, context): return [{value!r}]", **ONE_WORKER}
    put_archive(store, name, "handler.py", files=files, **options)


def test_each_form_of_archive_is_served_and_cleaned_up(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    forms = ("default", "tgz", "no-archive", "zip-store")
    for form in forms:
        put_constant(tmp_path / "store", form, form, form=form)
    (tmp_path / "store/notes.tar.gz").write_text("not a model")
    with served(tmp_path / "store", allow_native_code=True) as (_, server):
        assert [predict(server, form).text for form in forms] == list(forms)
        assert len(index(server)) == len(forms)
        first = call(server, "GET", "/models?limit=3").json()
        rest = call(server, "GET", f"/models?next_page_token={first['nextPageToken']}").json()
        assert [model["modelName"] for model in first["models"] + rest["models"]] == sorted(forms)
    assert not [*scratch.glob("jitney-*")]


def test_the_highest_version_is_the_default(tmp_path):
    def put_version(version):
        put_constant(tmp_path, "m", version, version=version)
        (tmp_path / "m.mar").rename(tmp_path / f"release-{version}.mar")

    put_version("1.9")
    with served(tmp_path, allow_native_code=True) as (repository, server):
        put_version("1.10")
        settle(repository)
        assert [predict(server, m).text for m in ("m", "m/1.9", "m/1.10")] == [
            "1.10",
            "1.9",
            "1.10",
        ]
        assert [m["modelVersion"] for m in call(server, "GET", "/models/m/all").json()] == [
            "1.10",
            "1.9",
        ]
        assert call(server, "GET", "/models").json() == {
            "models": [{"modelName": "m", "modelUrl": "release-1.10.mar"}]
        }
        (tmp_path / "release-1.10.mar").write_bytes(b"PK half written")
        assert "damaged" in repository.catch_up()["m"]
        assert predict(server, "m").text == "1.10"


def test_registering_scaling_and_deleting(tmp_path):
    def described(name):
        return call(server, "GET", f"/models/{name}").json()[0]

    put_archive(tmp_path, "m", "handler.py", files=MIRROR_FILES)
    with served(tmp_path, allow_native_code=True, allow_control=True) as (_, server):
        process = predict(server, "m", headers={"Do": "process"}).json()
        assert [(w["pid"], w["status"]) for w in described("m")["workers"]] == [(process, "READY")]
        assert call(server, "DELETE", "/models/m/1.0").json() == {
            "status": 'Model "m" unregistered'
        }
        assert predict(server, "m").status_code == 404
        eventually(lambda: not is_running(process))
        assert call(server, "POST", "/models?url=m.mar&initial_workers=1").status_code == 200
        assert call(server, "PUT", "/models/m?min_worker=2").status_code == 200
        assert len(described("m")["workers"]) == 2
        assert call(
            server, "POST", "/models", json={"url": "m.mar", "model_name": "n", "batch_size": 8}
        ).is_success
        assert (described("n")["batchSize"], predict(server, "n").status_code) == (8, 200)
        for query, reason in {
            f"url={server.url}/m.mar": "never fetches a URL",
            f"url=../{tmp_path.name}/m.mar": "never fetches a URL",
            "url=other.mar": "Model not found at",
            "url=m.mar&handler=os:system": "handler is refused",
            "url=m.mar&initial_workers=99999": "from 0 to 256",
            "": "url is required",
        }.items():
            reply = call(server, "POST", f"/models?{query}")
            assert (reply.status_code, reason in reply.json()["message"]) == (400, True)
        assert predict(server, "m").status_code == 200


def test_each_extra_port_has_only_its_routes_and_the_key(tmp_path):
    files = {
        "handler.py": "handle = lambda data, c: data and [c.get_all_request_header(0)]",
        **ONE_WORKER,
    }
    put_archive(tmp_path, "m", "handler.py", files=files)
    ports = {f"{kind}_port": free_port() for kind in ("inference", "management", "metrics")}
    key = {"Authorization": "Bearer secret"}
    with served(tmp_path, allow_native_code=True, api_key="secret", on_demand=OnDemand(), **ports):
        for port, own in zip(
            ports.values(), ("/predictions/m", "/models", "/metrics"), strict=True
        ):
            assert call(port, "GET", own).status_code == 401
            for path in ("/predictions/m", "/models", "/metrics", "/v2"):
                reply = call(port, "GET", path, headers=key)
                assert reply.status_code == (200 if path == own else 404)
                assert "secret" not in reply.text
        assert call(ports["inference_port"], "GET", "/ping").status_code == 200
