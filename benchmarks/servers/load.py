"""Starts servers, and loads them with wrk or h2load."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_SCRIPT = """
wrk.method, wrk.body = "POST", io.open("body0", "rb"):read("*a")
for name, value in pairs(%s) do wrk.headers[name] = value end
local count, sent, prepared = %d, 0, {}
local function in_turn()
  local i = sent %% count
  sent = sent + 1
  prepared[i] = prepared[i] or wrk.format(nil, nil, nil, io.open("body" .. i, "rb"):read("*a"))
  return prepared[i]
end
if count > 1 then request = in_turn end
function done(run, latency)
  io.write(string.format("\\n[%%d, %%d, %%d, %%d]", run.requests - run.errors.status,
    run.errors.status, run.duration, latency:percentile(50)))
end
"""
JSON = {"Content-Type": "application/json"}


@dataclass(frozen=True)
class Result:
    rate: float  # Answers with 200, a second.
    refused: int
    median_ms: float


@dataclass
class Running:
    process: subprocess.Popen[bytes]
    url: str
    body: bytes
    headers: dict[str, str]

    def ask(self) -> bytes:
        with urllib.request.urlopen(
            urllib.request.Request(self.url, self.body, self.headers), timeout=30
        ) as reply:
            return bytes(reply.read())

    def load(self, connections: int, seconds: int, bodies: Sequence[bytes] = ()) -> Result:
        """Sends ``bodies`` in turn, or else always its own."""
        with tempfile.TemporaryDirectory() as folder:
            table = "{" + ", ".join(f'["{k}"] = "{v}"' for k, v in self.headers.items()) + "}"
            for index, body in enumerate(bodies or [self.body]):
                Path(folder, f"body{index}").write_bytes(body)
            Path(folder, "post.lua").write_text(_SCRIPT % (table, len(bodies)))
            command = f"wrk -t1 -c{connections} -d{seconds} --timeout 30 -s post.lua {self.url}"
            output = subprocess.check_output(command.split(), cwd=folder, text=True)
        good, bad, microseconds, median = json.loads(output.splitlines()[-1])
        return Result(good / microseconds * 1e6, bad, median / 1e3)

    def mebibytes(self) -> float:
        """Resident, with what its processes share counted once."""
        shares, largest = 0, 0
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                if os.getsid(int(folder.name)) == self.process.pid:
                    text = (folder / "smaps_rollup").read_text()
                    shares += int(text.split("Pss:")[1].split()[0])
                    largest = max(largest, int(text.split("Rss:")[1].split()[0]))
        # This process shares torch's pages with jitney's, which makes its share too small.
        return max(shares, largest) / 1024


def grpc_rate(port: int, message: bytes, concurrency: int, seconds: int) -> float:
    """Calls of ModelInfer a second. h2load reads no gRPC status, so this counts replies' bytes."""
    with tempfile.NamedTemporaryFile() as body:
        body.write(b"\0" + len(message).to_bytes(4) + message)
        body.flush()
        output = subprocess.check_output(
            [
                *f"h2load -D {seconds} -c 1 -m {concurrency} -d {body.name}".split(),
                *("-H", "content-type: application/grpc", "-H", "te: trailers"),
                f"http://127.0.0.1:{port}/inference.GRPCInferenceService/ModelInfer",
            ],
            text=True,
        )
    found = re.search(r"(\d+) succeeded.*\((\d+)\) data", output, re.DOTALL)
    if not found or int(found[2]) < 40 * int(found[1]):
        raise RuntimeError(f"the calls failed:\n{output}")
    return int(found[1]) / seconds


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def started(
    command: Sequence[object],
    url: str,
    body: bytes,
    headers: dict[str, str] = JSON,
    seconds: float = 45,
    gently: bool = False,
) -> Iterator[Running]:
    """Yields once it answers, within ``seconds``. ``gently`` lets it clean up at the end."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+b") as log:
        words = list(map(str, command))
        process = subprocess.Popen(
            words,
            cwd=folder,
            env=os.environ | {"PATH": f"{Path(words[0]).parent}:{os.environ['PATH']}"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        server, deadline = Running(process, url, body, headers), time.monotonic() + seconds
        try:
            while True:
                with contextlib.suppress(urllib.error.URLError, ConnectionError):
                    server.ask()
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(
                        f"{' '.join(words)} did not start:\n{Path(log.name).read_text()[-1500:]}"
                    )
                time.sleep(0.2)
            yield server
            if gently:
                process.terminate()
                process.wait(seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
