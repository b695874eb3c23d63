"""MiniLM behind /v1/embeddings, beside other runtimes and servers at their best settings.

It needs wrk, and runs in a network namespace that has only loopback. docs/text.md says how to get
the model's folder and the peers.
"""

import argparse
import base64
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import jitney
import numpy as np
from servers import text_peers
from servers.isolation import isolate
from servers.load import Running, free_port, started
from servers.text_peers import Batch, Infer
from tokenizers import Tokenizer

LENGTHS, CONNECTIONS, ROUNDS = range(5, 129), 32, 3
SHORT_TEXT = "A jitney is a small bus that carries passengers."  # 14 tokens
CORES = len(os.sched_getaffinity(0))


def make_texts(tokenizer: Tokenizer) -> list[str]:
    """Eight of each length. Each run of 124 has every length once, so the mix never varies."""
    rng = random.Random(0)
    common = (tokenizer.id_to_token(id) or "" for id in range(2000, 12000))
    words = [word for word in common if word.isascii() and word.isalpha()]
    lengths = [length for _ in range(8) for length in rng.sample(LENGTHS, len(LENGTHS))]
    return [" ".join(rng.choices(words, k=length - 2)) for length in lengths]


def body_for(text: str) -> bytes:
    return json.dumps({"model": "m", "input": text, "encoding_format": "base64"}).encode()


def serve(command: Sequence[object]) -> AbstractContextManager[Running]:
    port = free_port()
    return started([*command, port], f"http://127.0.0.1:{port}/v1/embeddings", body_for(SHORT_TEXT))


def embedding_from(server: Running, text: str) -> np.ndarray:
    found = json.loads(replace(server, body=body_for(text)).ask())["data"][0]["embedding"]
    return np.frombuffer(base64.b64decode(found), np.float32)


def check_same(name: str, theirs: np.ndarray, ours: np.ndarray) -> None:
    if (error := np.abs(theirs - ours).max()) > 2e-3:
        raise RuntimeError(f"{name} is off by {error}")


def rate_of(server: Running, texts: list[str], seconds: int) -> float:
    result = server.load(CONNECTIONS, seconds, list(map(body_for, texts)))
    server.ask()  # It returns once the requests that wrk abandoned have ended.
    if result.refused:
        raise RuntimeError(f"{result.refused} requests were refused")
    return result.rate


def sorted_batches(tokenizer: Tokenizer, texts: list[str], size: int) -> Iterator[Batch]:
    ordered = sorted(texts, key=lambda text: -len(text.split()))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    for first in range(0, len(ordered), size):
        encoded = tokenizer.encode_batch(ordered[first : first + size])
        yield {name: np.array([getattr(e, own) for e in encoded]) for name, own in fields.items()}


def embed(infer: Infer, batch: Batch) -> np.ndarray:
    sums = (batch["attention_mask"][:, None].astype(np.float32) @ infer(batch))[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def seconds_for(streams: list[Infer], batches: list[Batch]) -> float:
    start, shared = time.perf_counter(), iter(batches)
    with ThreadPoolExecutor(len(streams)) as pool:
        list(pool.map(lambda infer: [embed(infer, batch) for batch in shared], streams))
    return time.perf_counter() - start


def report(work: str, peer: str, ours: list[float], theirs: list[float], unit: str) -> None:
    a, b = statistics.median(ours), statistics.median(theirs)
    ratio = b / a if unit == "ms" else a / b
    print(f"{work}: jitney {a:.4g} {unit}, {peer} {b:.4g} {unit}: {ratio:.2f}x", flush=True)


def beside_runtimes(
    ours: Running, folder: Path, scratch: Path, tokenizer: Tokenizer, seconds: int
) -> None:
    texts, tried = make_texts(tokenizer), []
    for name, streams in text_peers.runtimes(folder, scratch, CORES):
        (lone,) = sorted_batches(tokenizer, texts[:1], 1)
        check_same(name, embed(streams[0], lone)[0], embedding_from(ours, texts[0]))
        for size in (2, 8, 16):
            batches = list(sorted_batches(tokenizer, texts, size))
            sample = batches[4::10]
            seconds_for(streams, sample[:2])
            speed = sum(b["attention_mask"].sum() for b in sample) / seconds_for(streams, sample)
            print(f"{name}, batch {size}: {speed:.0f} tokens/s", file=sys.stderr)
            tried.append((speed, f"{name}, batch {size}", streams, batches))
    _, name, streams, batches = max(tried, key=lambda entry: entry[0])
    del tried
    rounds = [
        (rate_of(ours, texts, seconds), len(texts) / seconds_for(streams, batches))
        for _ in range(ROUNDS)
    ]
    report("Mixed lengths", name, [r[0] for r in rounds], [r[1] for r in rounds], "texts/s")


def beside_servers(
    ours: Running, commands: dict[str, list[object]], texts: list[str], seconds: int
) -> None:
    rates, delays = {}, {}
    for name, command in commands.items():
        with serve(command) as peer:
            check_same(name, embedding_from(peer, texts[0]), embedding_from(ours, texts[0]))
            delays[name], rates[name] = peer.load(1, 1).median_ms, rate_of(peer, texts, 3)
        print(f"{name}: {rates[name]:.0f} texts/s, {delays[name]:.2f} ms", file=sys.stderr)
    with serve(commands[name := max(rates, key=rates.__getitem__)]) as peer:
        rounds = [
            [rate_of(server, texts, seconds) for server in (ours, peer)] for _ in range(ROUNDS)
        ]
    report("Mixed lengths", name, [r[0] for r in rounds], [r[1] for r in rounds], "texts/s")
    with serve(commands[name := min(delays, key=delays.__getitem__)]) as peer:
        rounds = [[server.load(1, 1).median_ms for server in (ours, peer)] for _ in range(ROUNDS)]
    report("One short text", name, [r[0] for r in rounds], [r[1] for r in rounds], "ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="all-MiniLM-L6-v2, with onnx/model.onnx")
    parser.add_argument("--runtimes", action="store_true", help="OpenVINO and ONNX Runtime")
    parser.add_argument("--llama", metavar="PROGRAM", help="llama.cpp's llama-server")
    parser.add_argument("--infinity", metavar="PROGRAM", help="Infinity's infinity_emb")
    parser.add_argument("--seconds", type=int, default=5)
    arguments = parser.parse_args()
    isolate()
    folder = arguments.folder.resolve()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()
    with tempfile.TemporaryDirectory() as name:
        scratch, commands = Path(name), dict[str, list[object]]()
        jitney.prepare(folder, scratch / "m.pt")
        if arguments.llama:
            text_peers.write_gguf(folder, scratch / "m.gguf")
            commands |= text_peers.llama_commands(arguments.llama, scratch / "m.gguf", CORES)
        if arguments.infinity:
            commands |= text_peers.infinity_commands(arguments.infinity, folder, scratch / "copy")
        with serve(
            [sys.executable, "-m", "jitney_cli", "serve", scratch / "m.pt", "--port"]
        ) as ours:
            rate_of(ours, make_texts(tokenizer), 2)
            if arguments.runtimes:
                beside_runtimes(ours, folder, scratch, tokenizer, arguments.seconds)
            if commands:
                beside_servers(ours, commands, make_texts(tokenizer), arguments.seconds)


if __name__ == "__main__":
    main()
