"""Traces that take text, in Python and on the command line."""

import json
import shutil
import sys
from pathlib import Path

import jitney
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import command, rewrite_archive
from text.models import TEXTS, Tiny, embeddings, scores, states, tiny_tokenizer, token_ids
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close


@pytest.fixture(scope="module")
def embed(prepared):
    return jitney.load(prepared / "embed.pt")


@pytest.fixture(scope="module")
def rank(prepared):
    return jitney.load(prepared / "rank.pt")


@pytest.fixture
def prepare(tiny, tmp_path):
    def prepare(source, **options):
        if isinstance(source, nn.Module):
            example = [torch.ones(2, 5, dtype=torch.long)] * (
                source.forward.__code__.co_argcount - 1
            )
            torch.jit.trace(source, example).save(source := tmp_path / "trace.pt")
        jitney.prepare(source, tmp_path / "text.pt", **{"tokenizer": tiny} | options)
        return jitney.load(tmp_path / "text.pt")

    return prepare


@given(st.lists(st.text("ab é小", max_size=30), min_size=1, max_size=90))
def test_any_list_of_texts_gets_each_ones_own_embedding(embed, texts):
    assert_close(embed(texts)[-6:], embeddings(texts[-6:]))


def test_text_is_taken_in_each_form(embed):
    expected = embeddings(TEXTS)
    assert_close(embed(TEXTS), expected)
    assert_close(embed(TEXTS[0]), expected[:1])
    assert_close(embed.infer({"text": TEXTS})["output"], expected)
    assert_close(embed.without_tokenizer()(*token_ids(TEXTS[0])), expected[:1])
    assert embed.takes_text
    assert not embed.without_tokenizer().takes_text
    assert "linear" in [step.kernel for step in embed.explain(TEXTS).steps]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ("mean", lambda x: x.mean(0)),
        ("cls", lambda x: x[0]),
        ("max", lambda x: x.amax(0)),
        ("last", lambda x: x[-1]),
    ],
)
def test_each_pooling(pooling, pool, prepare, tiny):
    model = prepare(tiny / "encoder.pt", pooling=pooling, normalize=False)
    assert_close(model(TEXTS), torch.stack([pool(states(text)) for text in TEXTS]))


def test_outputs_for_each_token_have_zeros_past_a_texts_end(prepare, tiny):
    model = prepare(tiny / "encoder.pt")
    expected = nn.utils.rnn.pad_sequence([states(text) for text in TEXTS], batch_first=True)
    assert_close(model(TEXTS)[0], expected)
    with jitney.Batcher(model, workers=1) as batcher:
        futures = [batcher.submit(text) for text in TEXTS * 20]
    for future, text in zip(futures, TEXTS * 20, strict=True):
        assert_close(future.result()[0][0], states(text))


def test_long_text_is_refused_with_its_length_unless_truncation_is_asked_for(embed, prepare, tiny):
    long, huge = "a " * 31, "bé " * 1_000_000
    assert_close(embed(["a " * 30]), embeddings(["a " * 30]))
    with pytest.raises(jitney.InputError, match=r"text 1 has 33 tokens, .* at most 32; .*truncate"):
        embed(["a", long])
    with pytest.raises(jitney.InputError, match="text 0 has 4000000 bytes"):
        embed(huge)
    assert_close(embed([long, huge], truncate=True), embeddings([long, huge[:300]]))
    with pytest.raises(jitney.InputError, match="remove the blank space"):
        embed(" " * 5000 + "words that were never read", truncate=True)
    cutting = prepare(tiny / "encoder.pt", pooling="mean", truncate=True, max_tokens=12)
    assert_close(cutting(long), embeddings(["a " * 10]))
    with pytest.raises(jitney.InputError, match="at most 12"):
        cutting(long, truncate=False)


@given(st.integers(0, 40), st.integers(0, 40))
def test_pairs_are_truncated_as_the_library_does(rank, first, second):
    query, document = (
        " ".join((word * 9)[:n]) for word, n in (("query", first), ("texts", second))
    )
    assert_close(rank(query, document, truncate=True), scores(query, [document]))


def test_one_text_pairs_with_many(rank):
    assert_close(rank("bus", TEXTS), scores("bus", TEXTS))
    with pytest.raises(jitney.InputError, match="'text' has 2 texts and 'text_pair' has 6"):
        rank(["a", "b"], TEXTS)
    with pytest.raises(jitney.InputError, match="there is no text"):
        rank([])


class Unnamed(Tiny):
    def forward(self, x, y, z):
        return super().forward(x, z, y)


class Unmasked(Tiny):
    def forward(self, tokens):
        return super().forward(tokens, torch.ones_like(tokens), torch.zeros_like(tokens))


class Inverted(Tiny):
    def forward(self, input_ids, padding_mask):
        return super().forward(input_ids, 1 - padding_mask, torch.zeros_like(input_ids))


class OneLength(Tiny):
    def forward(self, input_ids):
        return self.words(input_ids).view(-1, 5, 16)


@pytest.mark.parametrize(("module", "batches"), [(Unnamed(), True), (Unmasked(), False)])
def test_inputs_are_told_apart_by_their_effect(module, batches, prepare):
    model = prepare(module, pooling="mean")
    assert_close(model(TEXTS), embeddings(TEXTS))
    with jitney.Batcher(model) as batcher:
        assert batcher.batches == batches


def test_what_cannot_take_text_is_refused_by_name(prepare, prepared, tiny, tmp_path):
    larger = tiny_tokenizer()
    larger.model = type(larger.model)({"[UNK]": 1, "a": 900}, unk_token="[UNK]")
    larger.save(str(tmp_path / "larger.json"))
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n")
    for source, options, message in [
        (Inverted(), {}, "1 keeps a token and 0 hides it"),
        (OneLength(), {}, "fails on a text of 8 tokens"),
        (tiny / "scorer.pt", {"pooling": "mean"}, "leave --pooling out"),
        (tiny / "scorer.pt", {"softmax": True}, "two classes or more"),
        (tiny / "scorer.pt", {"normalize": True}, "only embeddings are normalized"),
        (tiny / "scorer.pt", {"max_tokens": 64}, "at most 32 tokens, and not 64"),
        (tiny / "scorer.pt", {"tokenizer": tmp_path / "larger.json"}, "fails on a text|ids up to"),
        (tiny / "scorer.pt", {"tokenizer": tmp_path / "vocab.txt"}, "as a tokenizer.json"),
        (tiny / "scorer.pt", {"tokenizer": tmp_path / "none.json"}, "check the path"),
        (tiny / "encoder.pt", {"tokenizer": None, "pooling": "mean"}, "add --tokenizer"),
        (prepared / "embed.pt", {}, "pass the model that it was prepared from"),
    ]:
        with pytest.raises(jitney.Error, match=message):
            prepare(source, **options)
        assert not (tmp_path / "text.pt").exists()
    with pytest.raises(jitney.Error, match="would lose its tokenizer"):
        jitney.export_onnx(prepared / "embed.pt", tmp_path / "embed.onnx")


@pytest.mark.parametrize(
    ("record", "change", "message"),
    [
        ("text.json", lambda x: x.replace(b'"version": 1', b'"version": 2'), "upgrade jitney"),
        ("text.json", lambda x: x.replace(b"32", b"-1"), "text settings are damaged"),
        ("tokenizer.json", lambda x: x[:100], "cannot read the tokenizer"),
        ("jitney.json", lambda x: x.replace(b"input_ids", b"other"), "does not fit its inputs"),
    ],
)
def test_a_damaged_file_is_refused(record, change, message, prepared, tmp_path):
    rewrite_archive(path := shutil.copy(prepared / "embed.pt", tmp_path), record, change)
    with pytest.raises(jitney.LoadError, match=message):
        jitney.load(path)


def test_a_missing_package_is_named(prepared, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(jitney.LoadError, match="pip install tokenizers"):
        jitney.load(prepared / "embed.pt")


def test_a_file_of_format_version_1_keeps_its_answers():
    model = jitney.load(Path(__file__).parents[1] / "compatibility/version_1/text.pt")
    expected = [[-0.0952052, 0.0669626], [0.0371684, 0.0769117], [-0.0217433, -0.1243621]]
    assert_close(model(["a small bus", "", "Café, naïve"])[:, :2], torch.tensor(expected))


def test_the_commands_take_text(tiny, prepared, tmp_path):
    path, texts = tmp_path / "mood.pt", tmp_path / "texts.txt"
    (tmp_path / "labels.txt").write_text("sad\nfine\nglad\n")
    options = "--tokenizer", tiny / "tokenizer.json", "--labels", tmp_path / "labels.txt"
    assert command("prepare", tiny / "classifier.pt", path, *options, "--softmax").exit_code == 0
    for text in ("a small bus", "42", "float32:1,2", "[sic] a"):
        printed = json.loads(command("run", path, "--input", text, "--json").stdout)
        expected = Tiny(3)(*token_ids(text)).softmax(1)
        assert_close(torch.tensor(printed["output"]["data"]).view(1, 3), expected)

    texts.write_text("a small bus\n" + "a " * 40 + "\nCafé\n")
    result = command("run", prepared / "embed.pt", "--input", texts, "--json")
    rows = [json.loads(line)["outputs"]["output"] for line in result.stdout.splitlines()]
    assert_close(torch.tensor(rows), embeddings(["a small bus", "Café"]))
    assert "texts.txt:2: text 0 has 42 tokens" in result.stderr

    texts.write_text("\n".join(TEXTS[:5]))
    options = "--bits", "8", "--input", texts
    assert command("quantize", prepared / "embed.pt", path, *options).exit_code == 0
    assert F.cosine_similarity(jitney.load(path)(TEXTS), embeddings(TEXTS)).min() > 0.999
