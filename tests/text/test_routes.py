"""Text over the network, with OpenAI's, Cohere's and Triton's own clients."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import cohere
import jitney
import numpy as np
import openai
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from jitney.serving import OnDemand
from serving.python_models import ask, put_ensemble, tensors
from serving.repositories import served
from support import mlp, request
from text.models import TEXTS, embeddings, scores, token_ids
from torch.nn import functional as F
from torch.testing import assert_close

KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def server(prepared, tmp_path_factory):
    models = {path.stem: jitney.load(path) for path in prepared.iterdir()}
    jitney.save(mlp(), path := tmp_path_factory.mktemp("plain") / "mlp.pt", torch.ones(1, 4))
    models["plain"] = jitney.load(path)
    with jitney.Server(models, port=0, grpc_port=0, api_key="secret") as server:
        yield server


def client_of(server, key="secret"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def vectors(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return torch.tensor([item.embedding for item in reply.data])


def test_openai_embeddings(server):
    create, expected = client_of(server).embeddings.create, embeddings(TEXTS)
    reply = create(model="embed", input=TEXTS, user="someone")
    assert_close(vectors(reply), expected)
    tokens = sum(token_ids(text)[0].numel() for text in TEXTS)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        "embed",
        tokens,
        tokens,
    )
    assert_close(
        vectors(create(model="embed", input=TEXTS[0], encoding_format="float")), expected[:1]
    )
    assert_close(
        vectors(create(model="embed", input=TEXTS, dimensions=5)), F.normalize(expected[:, :5])
    )
    ids = [token_ids(text)[0][0].tolist() for text in TEXTS]
    assert_close(vectors(create(model="embed", input=ids)), expected)
    assert_close(vectors(create(model="embed", input=ids[0])), expected[:1])
    cut = create(model="embed", input="a b " * 50, extra_body={"truncate": True})
    assert_close(vectors(cut), embeddings(["a b " * 50]))
    assert len(create(model="embed", input=["a"] * 2048).data) == 2048


def test_openai_models(server):
    models = client_of(server).models
    assert [model.id for model in models.list()] == ["embed", "mood", "plain", "rank"]
    assert models.retrieve("embed").object == "model"
    with pytest.raises(openai.NotFoundError):
        models.retrieve("none")
    with pytest.raises(openai.AuthenticationError) as refusal:
        client_of(server, "wrong").models.list()
    assert refusal.value.code == "invalid_api_key"


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"input": ["a", "b " * 40]}, 400, "text 1 has 42 tokens, and the model takes at most 32"),
        ({"input": []}, 400, "needs 'input'"),
        ({"input": ["a"] * 2049}, 400, "2049 texts, and the limit is 2048"),
        ({"input": ["a", [2, 3]]}, 400, "not all strings"),
        ({"input": [[15, 16]]}, 400, "another tokenizer made them"),
        ({"input": [2, 999, 3]}, 400, "out of range"),
        ({"input": [2, -1, 3]}, 400, "not an integer from 0 up"),
        ({"dimensions": 17}, 400, "use 1 to 16"),
        ({"encoding_format": "int8"}, 400, "other than 'float' and 'base64'"),
        ({"model": "none"}, 404, "the models are: embed, mood, plain, rank"),
        ({"model": "plain"}, 400, "jitney prepare --tokenizer"),
        ({"model": "mood"}, 400, "does not return one embedding"),
    ],
)
def test_openai_errors(server, options, status, message):
    with pytest.raises(openai.APIStatusError) as refusal:
        client_of(server).embeddings.create(**{"model": "embed", "input": "a"} | options)
    assert refusal.value.status_code == status
    assert message in refusal.value.body["message"]


def ranked(query, documents):
    values, indices = scores(query, documents)[:, 0].sigmoid().sort(descending=True)
    return indices.tolist(), pytest.approx(values.tolist(), abs=1e-5)


def ranking(reply):
    return [r.index for r in reply.results], [r.relevance_score for r in reply.results]


def test_cohere_rerank(server):
    old, new = (kind("secret", base_url=server.url) for kind in (cohere.Client, cohere.ClientV2))
    asked = {"model": "rank", "query": "bus"}
    assert ranking(new.rerank(**asked, documents=TEXTS)) == ranked("bus", TEXTS)
    reply = old.rerank(
        **asked, documents=[{"text": t} for t in TEXTS], top_n=2, return_documents=True
    )
    assert [r.document.text for r in reply.results] == [
        TEXTS[i] for i in ranked("bus", TEXTS)[0][:2]
    ]
    _, third = request(server, "/v3/rerank", asked | {"documents": TEXTS}, KEY)
    assert [result["index"] for result in third["results"]] == list(ranked("bus", TEXTS)[0])
    long = ["a b c d " * 20, "e f"]
    reply = new.rerank(**asked, documents=long, max_tokens_per_doc=3)
    assert ranking(reply) == ranked("bus", ["a b c", "e f"])
    assert ranking(new.rerank(**asked, documents=long, max_tokens_per_doc=4096)) == ranked(
        "bus", long
    )
    with pytest.raises(cohere.BadRequestError) as refusal:
        new.rerank(**asked, documents=long)
    assert "pair 0 has 86 tokens" in refusal.value.body["message"]
    with pytest.raises(cohere.BadRequestError, match="rank_fields"):
        old.rerank(**asked, documents=[{"text": "a", "title": "b"}], rank_fields=["title"])
    with pytest.raises(cohere.BadRequestError, match="use a cross-encoder"):
        new.rerank(model="embed", query="bus", documents=TEXTS)


def test_the_rerank_route_of_text_embeddings_inference_needs_no_model(server):
    body = {"query": "bus", "texts": TEXTS, "raw_scores": True, "return_text": True}
    status, results = request(server, "/rerank", body, KEY)
    assert (status, [r["text"] for r in results]) == (
        200,
        [TEXTS[i] for i in ranked("bus", TEXTS)[0]],
    )
    expected = scores("bus", TEXTS)[:, 0].sort(descending=True).values
    assert_close(torch.tensor([r["score"] for r in results]), expected)
    status, error = request(server, "/rerank", body | {"texts": []}, KEY)
    assert (status, error["error_type"]) == (400, "validation")


def test_bodies_as_other_clients_send_them(server):
    def send(body, **headers):
        status, reply = request(server, "/v1/embeddings", body, KEY | headers)
        return (
            reply["data"][0]["embedding"] if status == 200 else (status, reply["error"]["message"])
        )

    expected = pytest.approx(embeddings(["Café"])[0].tolist(), abs=1e-5)
    body = json.dumps({"input": "Café", "dimensions": None}, ensure_ascii=False)
    assert send(body.encode("utf-8-sig")) == expected
    assert send(gzip.compress(body.encode()), **{"Content-Encoding": "gzip"}) == expected
    for bad in (body.encode("latin-1"), b'{"input": "\\ud800"}', b"", b"[" * 99, b"{} {}"):
        assert "not valid JSON in UTF-8" in send(bad)[1]
    assert send(b"[]") == (400, "the request must be a JSON object")
    assert send(None)[0] == 405


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc])
def test_the_open_inference_protocol(server, protocol):
    port = server.port if protocol is tritonclient.http else server.grpc_port

    def infer(model, **inputs):
        given = []
        for name, texts in inputs.items():
            given.append(protocol.InferInput(name, [len(texts)], "BYTES"))
            given[-1].set_data_from_numpy(np.array(texts, dtype=object))
        reply = client.infer(model, given, headers={"authorization": "Bearer secret"})
        return torch.tensor(reply.as_numpy("output"))

    with protocol.InferenceServerClient(f"127.0.0.1:{port}") as client:
        assert_close(infer("embed", text=TEXTS), embeddings(TEXTS))
        assert_close(infer("rank", text=["bus"], text_pair=TEXTS), scores("bus", TEXTS))
        with pytest.raises(protocol.InferenceServerException, match="UTF-8"):
            infer("embed", text=[b"\xff"])


def test_concurrent_requests_of_all_routes_get_their_own_answers_and_are_counted(prepared):
    texts = [" ".join("abcdefg"[i % 7] * (i % 29)) for i in range(200)]

    def embed(i):
        if i % 2:
            return request(server, "/v1/embeddings", {"input": texts[i]})[1]["data"][0]["embedding"]
        body = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": [texts[i]]}]}
        return request(server, "/v2/models/m/infer", body)[1]["outputs"][0]["data"]

    model = jitney.load(prepared / "embed.pt")
    with jitney.Server({"m": model}, port=0) as server, ThreadPoolExecutor(16) as pool:
        assert_close(torch.tensor(list(pool.map(embed, range(200)))), embeddings(texts))
        assert request(server, "/v1/embeddings", {"input": "a " * 40})[0] == 400
        counts = request(server, "/v2/models/m/stats")[1]["model_stats"][0]["inference_stats"]
    assert (counts["success"]["count"], counts["fail"]["count"]) == (200, 1)


def test_a_parsed_body_counts_against_the_memory_budget(prepared):
    model = jitney.load(prepared / "embed.pt")
    with jitney.Server({"m": model}, port=0, max_queue_bytes=4 << 20) as server:
        status, reply = request(server, "/v1/embeddings", b'{"input": [' + b"1," * 10**6 + b"1]}")
        assert (status, "--max-queue-mb" in reply["error"]["message"]) == (413, True)
        assert request(server, "/v1/embeddings", {"input": "a"})[0] == 200


def test_a_model_loads_on_demand_and_the_log_holds_no_text(prepared, capfd):
    with served(prepared, on_demand=OnDemand(), log_requests="failures") as (_, server):
        create = client_of(server).embeddings.create
        assert_close(vectors(create(model="embed", input=TEXTS)), embeddings(TEXTS))
        with pytest.raises(openai.NotFoundError):
            create(model="private", input="private")
    log = capfd.readouterr().err
    assert "POST /v1/embeddings" in log
    assert "private" not in log


def test_a_text_model_beside_and_inside_an_ensemble(prepared, tmp_path):
    (tmp_path / "embed/1").mkdir(parents=True)
    shutil.copy(prepared / "embed.pt", tmp_path / "embed/1/model.pt")
    output = jitney.load(prepared / "embed.pt").signature.outputs[0].name
    ports = tensors("input", "words", kind="STRING") + tensors("output", "y", dims="[-1, -1]")
    put_ensemble(tmp_path / "chain", ports, ("embed", {"text": "words"}, {output: "y"}))
    with served(tmp_path) as (_, server):
        data = ask(server, "chain", words=np.array(TEXTS, object))["y"]
        assert_close(torch.tensor(data).view(len(TEXTS), -1), embeddings(TEXTS))
        status, reply = request(server, "/v1/embeddings", {"model": "chain", "input": "a"})
        assert (status, "does not take text" in reply["error"]["message"]) == (400, True)
        assert request(server, "/v1/embeddings", {"input": "a"})[1]["model"] == "embed"
