"""Load, reloads and bad requests. Fails if an answer is lost or wrong, or if memory grows."""

import argparse
import contextlib
import http.client
import json
import random
import shutil
import socket
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import jitney
import torch
from serve import protocol_body, save_mlp, serve

# Between the second fifth of the run and the last.
MAX_GROWTH = 1.05


def good_client(
    url: str, body: bytes, answers: list[torch.Tensor], end: float, pause: float
) -> int:
    parts, count = urlsplit(url), 0
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    while time.monotonic() < end:
        connection.request("POST", parts.path, body)
        reply = json.loads(connection.getresponse().read())
        data = torch.tensor(reply["outputs"][0]["data"])
        if not any(torch.allclose(data, answer[0], atol=1e-5) for answer in answers):
            raise SystemExit(f"a wrong answer: {reply}")
        count += 1
        time.sleep(pause)
    return count


def bad_client(url: str, body: bytes, end: float, pause: float) -> int:
    """Mangles requests, and often leaves without their replies."""
    parts, chance, count = urlsplit(url), random.Random(0), 0
    whole = b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (
        parts.path.encode(),
        len(body),
        body,
    )
    while time.monotonic() < end:
        sent = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        sent[chance.randrange(min(len(sent), 200))] = chance.randrange(256)
        with socket.create_connection((parts.hostname, parts.port or 80), 0.02) as connection:
            connection.sendall(sent)
            with contextlib.suppress(TimeoutError, ConnectionError):
                if chance.random() < 0.5 and connection.recv(99).startswith(b"HTTP/1.1 500"):
                    raise SystemExit(f"500 for {sent!r}")
        count += 1
        time.sleep(pause)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--pause", type=float, default=0.002, help="between a client's requests")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=r"`torch\.jit\.")
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name, "a.pt"), Path(name, "b.pt"), Path(name, "broken.pt")]
        row = [save_mlp(file, (64, 4096, 10)) for file in files[:2]][0]  # noqa: RUF015
        answers, body = [jitney.load(file)(row) for file in files[:2]], protocol_body(row)
        files[2].write_bytes(files[0].read_bytes()[:9999])
        path = Path(shutil.copy(files[0], Path(name, "m.pt")))
        with serve(path, body, "--watch", 0.2) as server, ThreadPoolExecutor(5) as pool:
            end, memory = time.monotonic() + options.seconds, list[float]()
            good = [
                pool.submit(good_client, server.url, body, answers, end, options.pause)
                for _ in range(4)
            ]
            bad = pool.submit(bad_client, server.url, body, end, options.pause)
            while time.monotonic() < end:
                shutil.copy(files[len(memory) % 3], path)
                time.sleep(1)
                memory.append(
                    int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) / 256
                )
            answered, mangled = sum(client.result() for client in good), bad.result()
    fifth = len(memory) // 5
    early, late = statistics.median(memory[fifth : 2 * fifth]), statistics.median(memory[-fifth:])
    print(f"{answered} answered, none lost; {mangled} bad requests; {len(memory)} new files")
    print(f"Resident memory: {early:.0f} MiB, then {late:.0f} MiB")
    if late > early * MAX_GROWTH:
        raise SystemExit("memory grows")


if __name__ == "__main__":
    main()
