"""What quantizing costs pretrained models, measured on inputs that calibration did not see."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jitney
import pretrained
import torch
from jitney.quantization import quantize_file
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    bound: float
    at_least: bool = True

    @property
    def holds(self) -> bool:
        return self.value >= self.bound if self.at_least else self.value <= self.bound


def _quantized(path: Path, bits: int, samples: object = ()) -> jitney.Model:
    quantize_file(path, path.with_name("packed.pt"), bits, samples=samples)
    return jitney.load(path.with_name("packed.pt"))


def resnet(folder: Path) -> Iterator[Figure]:
    images = pretrained.crops(280)
    path = pretrained.trace(pretrained.ResNet18, (images[:1],), folder / "resnet.pt")
    expected, actual = (
        torch.cat([model(part) for part in images.split(8)])
        for model in (jitney.load(path), _quantized(path, 8))
    )
    confident = expected.softmax(1).amax(1) > 0.5
    agrees = (actual.argmax(1) == expected.argmax(1))[confident].double()
    yield Figure(
        f"ResNet-18, 8 bits: top-1 agrees, of {len(agrees)} crops", float(agrees.mean()), 0.97
    )


def minilm(folder: Path) -> Iterator[Figure]:
    texts = pretrained.paragraphs()
    samples = [pretrained.sentences(texts[i : i + 16]) for i in range(0, 256, 16)]
    unseen = pretrained.sentences(texts[-128:])
    path = pretrained.trace(pretrained.MiniLM, samples[0], folder / "minilm.pt")
    expected = jitney.load(path)(*unseen)
    for bits, given, bound in [(8, [], 0.999), (4, samples, 0.98)]:
        cosine = F.cosine_similarity(_quantized(path, bits, given)(*unseen), expected).mean()
        yield Figure(
            f"MiniLM, {bits} bits{', calibrated' * bool(given)}: mean cosine", float(cosine), bound
        )


def distilgpt2(folder: Path) -> Iterator[Figure]:
    texts = pretrained.paragraphs()
    samples = list(pretrained.windows(texts[: len(texts) // 2], 32).split(1))
    unseen = pretrained.windows(texts[len(texts) // 2 :], 16)
    path = pretrained.trace(pretrained.DistilGpt2, (unseen[:1],), folder / "gpt.pt")

    def perplexity(model: jitney.Model) -> Tensor:
        losses = [F.cross_entropy(model(ids[None])[0, :-1], ids[1:]) for ids in unseen]
        return torch.stack(losses).mean().exp()

    expected = perplexity(jitney.load(path))
    for bits, given, bound in [(8, [], 1.01), (4, samples, 1.1)]:
        ratio = float(perplexity(_quantized(path, bits, given)) / expected)
        name = f"distilgpt2, {bits} bits{', calibrated' * bool(given)}: perplexity over float's"
        yield Figure(name, ratio, bound, at_least=False)


SUITES = [resnet, minilm, distilgpt2]


def main() -> None:
    print("| Measure | Value | Bound |\n|---|--:|--:|")
    holds = True
    with tempfile.TemporaryDirectory() as folder:
        for figure in (figure for suite in SUITES for figure in suite(Path(folder))):
            print(f"| {figure.name} | {figure.value:.4f} | {figure.bound:g} |", flush=True)
            holds &= figure.holds
    raise SystemExit(0 if holds else "a figure is past its bound")


if __name__ == "__main__":
    main()
