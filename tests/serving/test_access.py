"""Who may call a server: the API key, and web pages."""

import http.client
import json
import os
import subprocess

import jitney
import numpy as np
import pytest
import torch
import tritonclient.grpc
from fastapi import FastAPI
from fastapi.testclient import TestClient
from jitney._native import native
from jitney.serving import Options, Repository
from support import JITNEY, Times, body_of, request, serving
from tritonclient.utils import InferenceServerException

INFER = "/v2/models/m/infer"
BODY = body_of(x=np.ones((1, 2), "f"))
ALLOWED = ["https://app.example.com", "http://localhost:3000/", "models.example.com"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "m.pt"
    jitney.save(Times(2.0), path, torch.ones(1, 2))
    return path


@pytest.fixture(scope="module")
def models(path):
    return {"m": jitney.load(path)}


@pytest.fixture(scope="module")
def server(models):
    with jitney.Server(models, port=0, allow_origins=ALLOWED) as running:
        yield running


def test_the_environments_key_guards_http_grpc_and_asgi(models, monkeypatch):
    monkeypatch.setenv("JITNEY_API_KEY", "hunter2")
    key = {"x-api-key": "hunter2"}
    with jitney.Server(models, port=0, grpc_port=0) as server:
        assert [request(server, INFER, BODY, headers)[0] for headers in ({}, key)] == [401, 200]
        assert "hunter2" not in repr(server.service.options)
        with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
            with pytest.raises(InferenceServerException, match="needs its API key"):
                client.get_model_metadata("m")
            assert client.get_model_metadata("m", headers=key).name == "m"
    with TestClient(jitney.Service(models)) as client:
        assert [client.post(INFER, json=BODY, headers=h).status_code for h in ({}, key)] == [
            401,
            200,
        ]
    with jitney.Server(models, port=0, api_key="own") as server:
        assert request(server, INFER, BODY, key)[0] == 401
        assert request(server, INFER, BODY, {"x-api-key": "own"})[0] == 200


def test_the_cpp_service_reads_the_key_by_itself(monkeypatch):
    keyless = Options()
    monkeypatch.setenv("JITNEY_API_KEY", "hunter2")
    service = native.Service(keyless, None, None, None, None)
    assert service.check_access("GET", "/v2", {}, False)[0] == 401
    assert service.check_access("GET", "/v2", {"x-api-key": "hunter2"}, False) is None
    monkeypatch.setenv("JITNEY_API_KEY", "")
    with pytest.raises(jitney.Error, match="the API key is empty"):
        native.Service(keyless, None, None, None, None)


@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_key_is_an_error(empty, models, monkeypatch):
    with pytest.raises(jitney.Error, match="the API key is empty"):
        jitney.Service(models, api_key=empty)
    monkeypatch.setenv("JITNEY_API_KEY", empty)
    with pytest.raises(jitney.Error, match="the API key is empty"):
        jitney.Server(models, port=0)


def test_the_command_refuses_an_empty_key_and_takes_origins(path):
    env = os.environ | {"JITNEY_API_KEY": ""}
    command = [*JITNEY, "serve", path, "--port", "0"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "the API key is empty" in done.stderr) == (1, True)
    with serving(path, "--allow-origin", "https://a.test", "--allow-origin", "b.test") as (_, at):
        port = int(at.split(":")[1])
        origins = [{"Origin": f"https://{name}.test"} for name in "abc"]
        assert [request(port, INFER, BODY, origin)[0] for origin in origins] == [200, 200, 403]


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost:8000", None, 200),
        ("LocalHost.", None, 200),
        ("api.localhost:1", None, 200),
        ("127.0.0.2:8000", None, 200),
        ("0.0.0.0:8000", None, 200),
        ("[::1]:8000", None, 200),
        ("[::1]", None, 200),
        ("models.example.com:8443", None, 200),
        ("app.example.com", None, 200),
        ("evil.test:8000", None, 403),
        ("evil.test:8000", "http://evil.test:8000", 403),
        ("localhost.evil.test", None, 403),
        ("127.0.0.1.evil.test", None, 403),
        ("notlocalhost", None, 403),
        ("192.0.2.1:8000", None, 403),
        ("127.0.0.1:8000", "http://127.0.0.1:8000", 200),
        ("127.0.0.1:8000", "http://localhost:8000", 200),
        ("127.0.0.1:8000", "http://localhost:3000", 200),
        ("127.0.0.1:8000", "https://app.example.com", 200),
        ("127.0.0.1:8000", "https://app.example.com:443", 200),
        ("models.example.com", "https://models.example.com", 200),
        ("127.0.0.1:8000", "http://localhost:3001", 403),
        ("127.0.0.1:8000", "http://app.example.com", 403),
        ("127.0.0.1:8000", "https://app.example.com:8443", 403),
        ("127.0.0.1:8000", "https://app.example.com.evil.test", 403),
        ("127.0.0.1:8000", "http://evil.test:8000", 403),
        ("127.0.0.1:8000", "null", 403),
        ("127.0.0.1:8000", "", 403),
    ],
)
def test_only_its_own_and_the_allowed_sites_get_in(host, origin, status, server):
    headers = {"Host": host} | ({} if origin is None else {"Origin": origin})
    for route, body in [(INFER, BODY), ("/v2/models/m", None)]:
        found, reply = request(server, route, body, headers)
        assert found == status, reply
        assert status == 200 or "--allow-origin" in reply["error"]


def test_a_web_page_cannot_unload_a_model(path):
    repository = Repository([path], allow_control=True, port=0)
    with jitney.Server(repository.service) as server:
        for headers in ({"Origin": "https://evil.test"}, {"Host": "evil.test"}):
            assert request(server, "/v2/repository/models/m/unload", b"", headers)[0] == 403
        assert request(server, INFER, BODY)[0] == 200


def test_an_allowed_page_passes_its_preflight_and_may_read_replies(models):
    def send(method, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        connection.request(method, INFER, json.dumps(BODY), headers)
        response = connection.getresponse()
        connection.close()
        return response.status, response.headers["Access-Control-Allow-Origin"]

    page = ALLOWED[0]
    with jitney.Server(models, port=0, api_key="k", allow_origins=page) as server:
        assert send("OPTIONS", Origin=page) == (200, page)
        assert send("POST", Origin=page) == (401, page)
        assert send("POST", Origin=page, Authorization="Bearer k") == (200, page)
        assert send("OPTIONS", Origin="https://evil.test") == (403, None)
        assert send("OPTIONS") == (401, None)
    with jitney.Server(models, port=0, allow_origins=["*"]) as server:
        assert send("POST", Origin="https://any.test", Host="any.test") == (200, "*")


@pytest.mark.parametrize(("address", "foreign_host"), [("127.0.0.1", 403), ("192.0.2.1", 200)])
def test_a_mounted_service_checks_the_host_only_on_loopback(address, foreign_host, models):
    app = FastAPI()
    app.mount("/", jitney.Service(models))
    # The test client opens no socket: it hands the address to the application.
    with TestClient(app, base_url=f"http://{address}:8000") as client:
        sent = [{}, {"Origin": "https://evil.test"}, {"Host": "other.test"}]
        statuses = [client.post(INFER, json=BODY, headers=h).status_code for h in sent]
    assert statuses == [200, 403, foreign_host]


@pytest.mark.parametrize("origin", ["", "https://a.test/page", "*.a.test", "a.test,b.test"])
def test_what_is_no_origin_is_refused_at_the_start(origin):
    with pytest.raises(jitney.Error, match="cannot allow the origin"):
        jitney.Service(allow_origins=[origin])
