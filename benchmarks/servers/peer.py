"""Serves a TorchScript file with another server: peer.py NAME MODEL.pt PORT BATCH WAIT_MS WORKERS.

Each takes {"x": [...]} with one row, except Triton, which speaks the same protocol as jitney.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

# Workers that are started afresh import this file again, with other arguments.
NAME, MODEL, *_numbers = json.loads(os.environ.setdefault("PEER", json.dumps(sys.argv[1:])))
PORT, BATCH, WAIT_MS, WORKERS = map(int, _numbers)


class Rows:
    def __init__(self) -> None:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // WORKERS))
        self._model = torch.jit.freeze(torch.jit.load(MODEL).eval())

    def __call__(self, rows: Any) -> Any:
        import numpy as np

        with torch.no_grad():
            return self._model(torch.from_numpy(np.array(rows, np.float32))).numpy()


if NAME == "mosec":
    import mosec
    import orjson

    class Worker(mosec.Worker):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.rows = Rows()

        def deserialize(self, data: bytes) -> Any:
            return orjson.loads(data)["x"]

        def serialize(self, data: Any) -> bytes:
            return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)

        def forward(self, data: Any) -> Any:
            return list(self.rows(data)) if BATCH > 1 else self.rows([data])[0]


if NAME == "litserve":
    import litserve

    class Api(litserve.LitAPI):  # type: ignore[misc]
        def setup(self, device: str) -> None:
            self.rows = Rows()

        def decode_request(self, request: dict[str, Any]) -> Any:
            return request["x"]

        def predict(self, x: Any) -> Any:
            return self.rows(x).tolist() if BATCH > 1 else self.rows([x])[0].tolist()


def fastapi_app() -> Any:
    import orjson
    from fastapi import FastAPI, Request, Response

    app, rows = FastAPI(), Rows()

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        answer = rows([orjson.loads(await request.body())["x"]])[0]
        return Response(orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY))

    return app


def run_mosec() -> None:
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", str(PORT), "--log-level", "error"]
    server = mosec.Server()
    server.append_worker(Worker, WORKERS, BATCH, WAIT_MS)
    server.run()


def run_litserve() -> None:
    api = Api(max_batch_size=BATCH, batch_timeout=WAIT_MS / 1000)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=WORKERS)
    server.run("127.0.0.1", PORT, log_level="error", generate_client_file=False)


def run_fastapi() -> None:
    import uvicorn

    uvicorn.run("peer:fastapi_app", factory=True, port=PORT, workers=WORKERS, log_level="error")


def run_triton() -> None:
    import numpy as np
    from pytriton.decorators import batch
    from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig

    def instance() -> Any:
        rows = Rows()
        return batch(lambda input: {"output": rows(input)})

    ports = {
        "http_address": "127.0.0.1",
        "http_port": PORT,
        "allow_grpc": False,
        "allow_metrics": False,
    }
    with Triton(config=TritonConfig(**ports)) as triton:
        tensors = (
            [Tensor(name=name, dtype=np.float32, shape=(-1,))] for name in ("input", "output")
        )
        config = ModelConfig(max_batch_size=BATCH, batcher=DynamicBatcher(WAIT_MS * 1000))
        triton.bind("m", [instance() for _ in range(WORKERS)], *tensors, config=config)
        triton.serve()


def handle(data: Any, context: Any, loaded: list[Rows] = []) -> Any:  # noqa: B006
    """TorchServe's entry."""
    if data is None:
        return loaded.append(Rows())
    return loaded[0]([request["body"]["x"] for request in data]).tolist()


def run_torchserve() -> None:
    tools = Path(sys.executable).parent
    archive = "--model-name", "m", "--version", "1", "--handler", __file__, "--force"
    subprocess.run([tools / "torch-model-archiver", *archive], check=True)
    sizes = {
        "minWorkers": WORKERS,
        "maxWorkers": WORKERS,
        "batchSize": BATCH,
        "maxBatchDelay": WAIT_MS,
    }
    models = {"m": {"1": {"defaultVersion": True, "marName": "m.mar", **sizes}}}
    Path("config.properties").write_text(
        f"inference_address=http://127.0.0.1:{PORT}\njob_queue_size=1024\n"
        f"disable_system_metrics=true\nmodels={json.dumps(models)}\n"
    )
    Path("log4j2.xml").write_text(
        '<Configuration><Loggers><Root level="off"/></Loggers></Configuration>'
    )
    store = "--model-store", ".", "--models", "m.mar", "--log-config", "log4j2.xml"
    flags = "--start", "--foreground", "--ncs", "--disable-token-auth"
    subprocess.run([tools / "torchserve", *flags, *store], check=True)


if __name__ == "__main__":
    globals()[f"run_{NAME}"]()
