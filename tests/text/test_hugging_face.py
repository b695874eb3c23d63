"""Hugging Face folders, with sentence-transformers and transformers as the reference."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import cohere
import jitney
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import ROOT, command, eventually, run, serving
from text.models import TEXTS as SHORT_TEXTS
from text.models import tiny_tokenizer
from tritonclient.http import InferenceServerClient

TEXTS = [
    "A jitney is a small bus.",
    "",
    "  Où est le café ? Ça coûte très cher, señor Ångström.\n",
    "小巴是一种按固定路线行驶的小型公共汽车。",
    "🚌 ➡️ 👩‍👩‍👧 🎉",
    "[SEP] <s> and other special tokens",
    "Minibuses carry passengers along a route. " * 9,
    "This one is longer than any of the models can read. " * 60,
]


def download(name):
    files = ["*.json", "model.safetensors"]
    return snapshot_download(name, allow_patterns=files, ignore_patterns=["onnx/*", "openvino/*"])


def assert_matches(actual, expected):
    torch.testing.assert_close(
        torch.as_tensor(actual), torch.as_tensor(expected), rtol=0, atol=1e-4
    )


def test_the_manual_goes_from_a_models_name_to_an_openai_call(tmp_path, monkeypatch):
    page = (ROOT / "docs/text.md").read_text()
    shell, python = (
        re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("sh", "py")
    )
    _, fetch, prepare, serve = (
        shlex.split(line, comments=True) for line in shell.replace("\\\n", "").splitlines()
    )
    monkeypatch.chdir(tmp_path)
    download(fetch[2])  # The command then copies from the cache.
    run(Path(sys.executable).with_name(fetch[0]), *fetch[1:])
    assert command(*prepare[1:]).exit_code == 0
    with (
        serving(*serve[2:], env=os.environ) as (_, address),
        InferenceServerClient(address) as triton,
    ):
        eventually(triton.is_server_ready)
        exec(python.replace("localhost:8000", address), names := {})
        reply = names["client"].embeddings.create(
            model="minilm", input=TEXTS, extra_body={"truncate": True}
        )
        assert triton.get_inference_statistics()["model_stats"][0]["inference_count"] == 2 + len(
            TEXTS
        )
    assert len(names["reply"].data[1].embedding) == 384
    reference = SentenceTransformer("minilm", device="cpu")
    assert_matches([item.embedding for item in reply.data], reference.encode(TEXTS))


@pytest.mark.full
@pytest.mark.parametrize("name", ["paraphrase-multilingual-MiniLM-L12-v2", "all-mpnet-base-v2"])
def test_other_embedding_models(name, tmp_path):
    jitney.prepare(folder := download(f"sentence-transformers/{name}"), tmp_path / "model.pt")
    model = jitney.load(tmp_path / "model.pt")
    assert_matches(
        model(TEXTS, truncate=True), SentenceTransformer(folder, device="cpu").encode(TEXTS)
    )
    assert jitney.Batcher(model).batches


@pytest.mark.full
def test_a_cross_encoder(tmp_path):
    jitney.prepare(folder := download("cross-encoder/ms-marco-MiniLM-L6-v2"), tmp_path / "model.pt")
    model, reference = jitney.load(tmp_path / "model.pt"), CrossEncoder(folder, device="cpu")
    with jitney.Server({"marco": model}, port=0) as server:
        client = cohere.ClientV2("unused", base_url=server.url)
        for query in ("What is a jitney?", *TEXTS[1:5], TEXTS[-1]):
            logits = torch.tensor(reference.predict([(query, text) for text in TEXTS]))
            assert_matches(model(query, TEXTS, truncate=True)[:, 0], logits)
            reply = client.rerank(
                model="marco", query=query, documents=TEXTS, max_tokens_per_doc=4096
            )
            by_index = sorted(reply.results, key=lambda result: result.index)
            assert_matches([result.relevance_score for result in by_index], logits.sigmoid())


def tiny_folder(path, kind="BertModel", **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    kind = getattr(transformers, kind)
    config = kind.config_class(
        vocab_size=57,
        num_hidden_layers=1,
        max_position_embeddings=40,
        initializer_range=0.3,
        **sizes,
        **settings,
    )
    kind(config).save_pretrained(path)
    transformers.BertTokenizer(tiny_tokenizer().get_vocab(), do_lower_case=False).save_pretrained(
        path
    )
    return path


def test_a_folders_own_steps_prompt_and_length_are_read(tmp_path):
    transformer = modules.Transformer(
        str(tiny_folder(tmp_path / "bert")), max_seq_length=20, do_lower_case=True
    )
    steps = [transformer, modules.Pooling(16, "cls"), modules.Dense(16, 6)]
    reference = SentenceTransformer(
        modules=steps, prompts={"query": "q "}, default_prompt_name="query", device="cpu"
    )
    reference.save(str(tmp_path / "folder"), create_model_card=False)
    settings = {"max_seq_length": 20, "do_lower_case": True}  # As published models have them.
    (tmp_path / "folder/sentence_bert_config.json").write_text(json.dumps(settings))
    texts = [*SHORT_TEXTS, "In Capitals"]
    for normalize in (None, True):
        jitney.prepare(
            tmp_path / "folder", tmp_path / "model.pt", truncate=True, normalize=normalize
        )
        expected = reference.encode(texts, normalize_embeddings=bool(normalize))
        assert_matches(jitney.load(tmp_path / "model.pt")(texts), expected)


def test_a_classifier_keeps_its_labels(tmp_path):
    labels = dict(enumerate("abcdefghijkl"))
    folder = tiny_folder(tmp_path / "folder", "BertForSequenceClassification", id2label=labels)
    signature = jitney.prepare(folder, tmp_path / "model.pt", softmax=True)
    assert signature.outputs[0].labels == tuple(labels.values())
    classify = transformers.pipeline("text-classification", str(folder), top_k=None, device="cpu")
    expected = [
        [c["score"] for c in sorted(row, key=lambda c: c["label"])] for row in classify(SHORT_TEXTS)
    ]
    assert_matches(jitney.load(tmp_path / "model.pt")(SHORT_TEXTS), expected)


def test_a_classifier_of_tokens_gives_zeros_past_the_end_of_a_text(tmp_path):
    folder = tiny_folder(tmp_path / "folder", "BertForTokenClassification", num_labels=5)
    jitney.prepare(folder, tmp_path / "model.pt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(SHORT_TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = transformers.AutoModelForTokenClassification.from_pretrained(folder)(**batch)[0]
    expected = logits * batch["attention_mask"][..., None]
    assert_matches(jitney.load(tmp_path / "model.pt")(SHORT_TEXTS), expected)


def test_an_incomplete_folder_is_refused(tmp_path):
    whole, folder = tiny_folder(tmp_path / "whole"), tmp_path / "folder"
    weights = {k: v for k, v in load_file(whole / "model.safetensors").items() if "query" not in k}
    sparse = [{"type": "x.Transformer", "path": ""}, {"type": "x.SpladePooling", "path": "1"}]
    for damage, message in [
        (lambda: (folder / "model.safetensors").unlink(), "transformers cannot load it"),
        (lambda: save_file(weights, folder / "model.safetensors"), "weights lack .*query"),
        (lambda: (folder / "tokenizer.json").unlink(), "it has no tokenizer"),
        (lambda: (folder / "modules.json").write_text(json.dumps(sparse)), "module SpladePooling"),
        (lambda: (folder / "modules.json").write_text("[{}]"), "settings are damaged"),
    ]:
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(whole, folder)
        damage()
        with pytest.raises(jitney.Error, match=message):
            jitney.prepare(folder, tmp_path / "model.pt", pooling="mean")
    with pytest.raises(jitney.Error, match="pass --pooling"):
        jitney.prepare(whole, tmp_path / "model.pt")
