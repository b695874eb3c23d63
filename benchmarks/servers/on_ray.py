"""on_ray.py MODEL PORT ADDRESS WAY serves behind Ray's own proxy until SIGTERM.

WAY is ``application`` for jitney's, or the wait in seconds of a plain ``@serve.batch`` deployment.
"""

import io
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import jitney.ray
import ray
import torch
from ray import serve
from starlette.requests import Request


def plain(path: Path, wait: float) -> serve.Application:
    @serve.deployment(max_ongoing_requests=128, logging_config={"enable_access_log": False})
    class Plain:
        def __init__(self, file: bytes) -> None:
            torch.set_num_threads(1)
            self.model = torch.jit.load(io.BytesIO(file))

        @serve.batch(max_batch_size=64, batch_wait_timeout_s=wait)
        async def run(self, rows: list[list[float]]) -> list[list[float]]:
            with torch.no_grad():
                return self.model(torch.tensor(rows)).tolist()

        async def __call__(self, request: Request) -> Any:
            row = (await request.json())["inputs"][0]["data"]
            return {"outputs": [{"name": "output", "data": await self.run(row)}]}  # type: ignore[call-overload,unused-ignore]

    return Plain.bind(path.read_bytes())  # type: ignore[attr-defined]


def main() -> None:
    path, port, way = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[4]
    ray.init(sys.argv[3], log_to_driver=False)
    serve.shutdown()  # One that runs already would keep its own settings.
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": "127.0.0.1", "port": port},
        logging_config={"enable_access_log": False},
    )
    serve.run(jitney.ray.application(path) if way == "application" else plain(path, float(way)))
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    while not stopping.wait(0.1):
        pass
    serve.shutdown()


if __name__ == "__main__":
    main()
