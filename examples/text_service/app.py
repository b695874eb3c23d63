"""Sentence embeddings from MiniLM: a tokenizer in FastAPI, and jitney's batcher behind it.

uvicorn --factory app:create_app
curl localhost:8000/embed --json '{"text": "A jitney is a small bus."}'
"""

import asyncio
import os
import tempfile
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import jitney
import torch
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
# Only requests of one shape share a batch, so lengths are rounded up to a multiple of this.
PADDING = 16
MAX_TOKENS = 256


class Embedder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens = self.model(ids, mask[:, None, None, :].bool()).last_hidden_state
        return F.normalize((tokens * mask.unsqueeze(2)).sum(1))


class Query(BaseModel):
    text: str = Field(max_length=100_000)


def create_app() -> FastAPI:
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)

    def tokenize(text: str) -> tuple[Tensor, Tensor]:
        batch = tokenizer([text], padding=True, pad_to_multiple_of=PADDING, return_tensors="pt")
        if batch["input_ids"].size(1) > MAX_TOKENS:
            raise HTTPException(
                413, f"the text has more than {MAX_TOKENS} tokens; send it in parts"
            )
        return batch["input_ids"], batch["attention_mask"]

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        example = tokenize("An example sentence.")
        traced = torch.jit.trace(Embedder().eval(), example, check_trace=False)
        jitney.save(traced, Path(folder) / "minilm.pt", example)
        batcher = jitney.Batcher(jitney.load(Path(folder) / "minilm.pt"))

    app = FastAPI(title="MiniLM")

    @app.post("/embed")
    async def embed(query: Query) -> dict[str, list[float]]:
        inputs = await asyncio.to_thread(tokenize, query.text)
        try:
            return {"embedding": (await batcher.run(*inputs))[0].tolist()}
        except jitney.Overloaded as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None

    return app
