"""How a model joins the corpus, and inputs that several share."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Entry:
    name: str
    build: Callable[[], nn.Module]
    #: Inputs for a batch size and a length. Every dimension that follows them must stay free.
    inputs: Callable[[int, int], tuple[Any, ...]]
    traceable: bool

    def save(self, path: Path, traced: bool) -> tuple[Any, ...]:
        """Gives the example."""
        torch.manual_seed(0)
        module, example = self.build().eval(), self.inputs(2, 6)
        for layer in module.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.running_mean, layer.running_var = torch.rand(2, layer.num_features) + 0.5
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            if traced:
                torch.jit.trace(module, example, check_trace=False, strict=False).save(str(path))
            else:
                torch.jit.script(module).save(str(path))
        return example


ENTRIES: list[Entry] = []


def files() -> Iterator[tuple[Entry, bool]]:
    """Each model scripted and, where tracing is valid, traced."""
    return ((e, traced) for e in ENTRIES for traced in (False, True) if e.traceable or not traced)


def model(
    inputs: Callable[[int, int], tuple[Any, ...]], traceable: bool = True
) -> Callable[[Any], Any]:
    def register(build: Any) -> Any:
        ENTRIES.append(Entry(build.__name__, build, inputs, traceable))
        return build

    return register


def rows(b: int, n: int) -> tuple[Any, ...]:
    return (torch.randn(b, 8),)


def images(b: int, n: int) -> tuple[Any, ...]:
    return (torch.randn(b, 3, 4 * n + 8, 4 * n + 4),)


def steps(b: int, n: int) -> tuple[Any, ...]:
    return (torch.randn(b, n, 8),)


def tokens(b: int, n: int) -> tuple[Any, ...]:
    return (torch.randint(50, (b, n)),)


def waves(b: int, n: int) -> tuple[Any, ...]:
    return (torch.randn(b, 32 * n + 64),)


def lengths(b: int, n: int) -> Tensor:
    return torch.randint(1, n + 1, (b,))


def conv(inputs: int, outputs: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
