import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fastapi.testclient import TestClient
from support import ROOT


@pytest.mark.filterwarnings("ignore")
def test_similar_sentences_get_similar_embeddings():
    app = runpy.run_path(str(ROOT / "examples/text_service/app.py"), run_name="app")["create_app"]()
    texts = ["A jitney is a small bus.", "Minibuses carry passengers. " * 5, "Bake at 200 degrees."]
    with TestClient(app) as client, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda text: client.post("/embed", json={"text": text}), texts))
        assert client.post("/embed", json={"text": "word " * 300}).status_code == 413
    bus, minibus, recipe = torch.tensor([reply.json()["embedding"] for reply in replies])
    assert bus @ minibus > bus @ recipe + 0.2
