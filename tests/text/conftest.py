import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import jitney
import pytest
import torch
from text.models import Tiny, tiny_tokenizer


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with tokenizer.json, and a trace with no signature that takes up to 32 tokens."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    ids = torch.ones(2, 5, dtype=torch.long)
    for name, classes in {"encoder": 0, "scorer": 1, "classifier": 3}.items():
        torch.jit.trace(Tiny(classes), (ids, ids, ids)).save(folder / f"{name}.pt")
    return folder


@pytest.fixture(scope="session")
def prepared(tiny):
    """A repository with a model of each kind."""
    (folder := tiny / "models").mkdir()
    jitney.prepare(tiny / "encoder.pt", folder / "embed.pt", tokenizer=tiny, pooling="mean")
    jitney.prepare(tiny / "scorer.pt", folder / "rank.pt", tokenizer=tiny)
    jitney.prepare(
        tiny / "classifier.pt", folder / "mood.pt", tokenizer=tiny, labels=["a", "b", "c"]
    )
    return folder
