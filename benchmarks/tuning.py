"""Times the folders that `jitney optimize` writes beside plain torch.jit.load. Prints Markdown."""

import argparse
import functools
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import jitney
import lltm
import pretrained
import torch
from harness import measure
from torch import Tensor, nn


class PlainLltm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.Linear(lltm.STATE + lltm.FEATURES, 3 * lltm.STATE)

    def forward(self, steps: Tensor) -> Tensor:
        h = c = steps.new_zeros(steps.size(0), self.gates.out_features // 3)
        for x in steps.unbind(1):
            h, c = lltm.cell(x, self.gates.weight, self.gates.bias, h, c)
        return h


def mlp(*widths: int) -> nn.Module:
    layers = [nn.Linear(*pair) for pair in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, growth: int) -> None:
        super().__init__()
        wide = inputs * growth
        self.adds = stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            *(_convolution(inputs, wide, 1) if growth > 1 else []),
            *_convolution(wide, wide, 3, stride, groups=wide),
            *_convolution(wide, outputs, 1)[:-1],
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if self.adds else y


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [layer, nn.BatchNorm2d(outputs, momentum=1.0), nn.ReLU6(inplace=True)]


def mobilenet_v2() -> nn.Module:
    """With random weights, and the statistics of two photographs so that no layer fades away."""
    layers, width = [*_convolution(3, 32, 3, 2), Bottleneck(32, 16, 1, 1)], 16
    for outputs, count, stride in zip(
        (24, 32, 64, 96, 160, 320), (2, 3, 4, 3, 3, 1), (2, 2, 2, 1, 2, 1), strict=True
    ):
        for index in range(count):
            layers.append(Bottleneck(width, outputs, stride if index == 0 else 1, 6))
            width = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    module = nn.Sequential(*layers, *_convolution(width, 1280, 1), *head)
    module(pretrained.crops(2))
    return module


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], tuple[Tensor, ...]]]] = {
    "MLP": (lambda: mlp(1024, 2048, 2048, 10), lambda rows: (torch.randn(rows, 1024),)),
    "ResNet-18": (pretrained.ResNet18, lambda rows: (pretrained.crops(rows),)),
    "MobileNetV2": (mobilenet_v2, lambda rows: (pretrained.crops(rows),)),
    "MiniLM": (
        pretrained.MiniLM,
        lambda rows: pretrained.sentences(pretrained.paragraphs()[:rows]),
    ),
    "LLTM": (PlainLltm, lambda rows: (torch.randn(rows, lltm.STEPS, lltm.FEATURES),)),
}


def _save(name: str, folder: Path) -> Path:
    make, inputs = MODELS[name]
    if name == "MiniLM":
        return pretrained.trace(make, inputs(2), folder / "model.pt")
    torch.jit.script(make().eval()).save(str(folder / "model.pt"))
    return folder / "model.pt"


def _times(inputs: tuple[Tensor, ...], **models: Callable[..., object]) -> dict[str, float]:
    return measure({name: functools.partial(model, *inputs) for name, model in models.items()})


def optimize(names: list[str], folder: Path, max_error: float | None, skip: list[str]) -> None:
    print("| Model | Winner | Over torch | Over the faster file | Speed-ups that optimize found |")
    print("|---|---|--:|--:|---|")
    ratios = []
    for name in names:
        path, inputs = _save(name, folder), MODELS[name][1](1)
        free = {(spec.name, 0): "batch" for spec in jitney.load(path).signature.inputs}
        report = jitney.optimize(
            path, folder / "out", inputs, free=free, max_error=max_error, skip=skip
        )
        ours = jitney.load(folder / "out")
        times = _times(inputs, plain=torch.jit.load(path), ours=ours)
        ratios.append(times["plain"] / times["ours"])
        jitney.export_onnx(path, exported := folder / "by_hand.onnx", inputs, target="onnxruntime")
        pairs = (_times(inputs, other=jitney.load(file), ours=ours) for file in (path, exported))
        by_hand = min(pair["other"] / pair["ours"] for pair in pairs)
        others = "; ".join(
            f"{row.name} {row.dropped or format(row.speedup, '.2f')}"
            for row in report.candidates[1:]
        )
        print(
            f"| {name} | {report.winner.name} | {ratios[-1]:.2f} | {by_hand:.2f} | {others} |",
            flush=True,
        )
    print(f"| Geometric mean | | **{statistics.geometric_mean(ratios):.2f}** | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--threads", type=int, default=jitney.thread_budget())
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--skip", nargs="+", default=[])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    jitney.set_thread_budget(options.threads)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        optimize(options.models, Path(folder), options.max_error, options.skip)


if __name__ == "__main__":
    main()
