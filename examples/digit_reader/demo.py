"""Trains the digit reader, quantizes and saves it, serves it, and queries it over HTTP."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import jitney
import numpy as np
import torch
import tritonclient.http as triton
from reader import DigitReader
from rich.console import Console
from rich.progress import track
from strips import DIGITS, Handwriting, load_handwriting, photograph
from torch.nn import functional as F

LEAST_ACCURACY = 0.9


def train(model: DigitReader, hand: Handwriting, epochs: int) -> None:
    rng = np.random.default_rng(0)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    batches = 16
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=epochs * batches)
    for _ in track(range(epochs), "Training", console=Console(stderr=True)):
        photos, labels = map(torch.from_numpy, photograph(hand, rng))
        strips = model.straighten(photos)
        for x, y in zip(strips.tensor_split(batches), labels.tensor_split(batches), strict=True):
            loss = F.cross_entropy(model.recognize(x).flatten(0, 1), y.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()


@contextmanager
def serving(path: Path) -> Iterator[str]:
    """Runs ``jitney serve`` on a free port, and yields its address."""
    command = [sys.executable, "-m", "jitney_cli", "serve", str(path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            line = server.stdout.readline() if server.stdout else ""
            if not line:
                raise SystemExit("the server did not start")
            print(line, end="")
            yield line.split()[2].removeprefix("http://")
        finally:
            server.terminate()


def query(address: str, name: str, photos: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Sends one photograph a request. Returns digits, strips and the median seconds."""
    digits, strips, seconds = [], [], []
    with triton.InferenceServerClient(address) as client:
        for photo in photos:
            start = time.perf_counter()
            image = triton.InferInput("image", [1, *photo.shape], "UINT8")
            result = client.infer(name, [image.set_data_from_numpy(photo[None])])
            digits.append(result.as_numpy("digits")[0])
            seconds.append(time.perf_counter() - start)
            strips.append(result.as_numpy("strip")[0, 0])
    return np.stack(digits), np.stack(strips), statistics.median(seconds)


def draw(
    photos: np.ndarray, strips: np.ndarray, digits: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """A column for each photograph: input, straightened strip, and answer, red where wrong."""
    width, margin, gap = 240, 130, 12
    picture = np.full((300, margin + len(photos) * (width + gap), 3), 255, np.uint8)

    def write(text: str, x: int, y: int, size: float, colour: tuple[int, int, int]) -> None:
        cv2.putText(picture, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, size, colour, 1, cv2.LINE_AA)

    for text, y in [("input", 98), ("straightened", 214), ("answer", 272)]:
        write(text, gap, y, 0.55, (60, 60, 60))
    for column, (photo, strip) in enumerate(zip(photos, strips, strict=True)):
        x = margin + column * (width + gap)
        picture[12:172, x : x + width] = cv2.resize(photo.transpose(1, 2, 0), (width, 160))
        picture[184:232, x : x + width] = cv2.resize(strip, (width, 48))[..., None]
        for i, (digit, label) in enumerate(zip(digits[column], labels[column], strict=True)):
            colour = (0, 0, 0) if digit == label else (220, 0, 0)
            write(str(digit), x + i * width // DIGITS + 14, 278, 1.1, colour)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/demo"), help="folder for results")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--ternary", action="store_true", help="train ternary weights, not float")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    training, held_out = load_handwriting()
    model = DigitReader(DIGITS)
    if options.ternary:
        jitney.quantization.prepare(model, "ternary")
    train(model, training, options.epochs)

    photos, labels = photograph(held_out, np.random.default_rng(1))
    path = options.out / "digit_reader.pt"
    free = {"image": {0: "batch", 2: "height", 3: "width"}}
    jitney.save(jitney.quantize(model, bits=8), path, example_inputs=(photos[:1],), dynamic=free)
    print(f"Saved {path} ({path.stat().st_size // 1000} kB)")

    with serving(path) as address:
        digits, strips, seconds = query(address, path.stem, photos)
    accuracy = (digits == labels).mean()
    print(f"Accuracy: {accuracy:.1%} of {labels.size} held-out digits")
    print(f"Latency: {seconds * 1000:.2f} ms a strip over HTTP (median of {len(photos)})")

    picture = draw(photos[:4], strips[:4], digits[:4], labels[:4])
    cv2.imwrite(str(options.out / "digit_reader.png"), picture[..., ::-1])
    cv2.imwrite(str(options.out / "strip.ppm"), photos[0].transpose(1, 2, 0)[..., ::-1])
    print(f"Picture: {options.out / 'digit_reader.png'}")
    print(f"{options.out / 'strip.ppm'} reads {''.join(map(str, digits[0]))}")
    if accuracy < LEAST_ACCURACY:
        raise SystemExit(f"the accuracy is below {LEAST_ACCURACY:.0%}; train for more --epochs")


if __name__ == "__main__":
    main()
