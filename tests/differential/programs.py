"""A random model, held as Python source so that a failing one can be printed and shrunk."""

import linecache
import sys
import types
from dataclasses import dataclass, replace

import torch

from differential.calls import inputs_of

HEADER = """\
from typing import List, Tuple
import torch, torch.nn as nn, torch.nn.functional as F
from torch import Tensor
def made(seed, make):
    torch.manual_seed(seed)
    part = make()
    if getattr(part, "running_var", None) is not None:
        part.running_mean.normal_(), part.running_var.uniform_(0.2, 2)
        part.weight.data.normal_(), part.bias.data.normal_()
    return part.eval() if isinstance(part, nn.Module) else nn.Parameter(part)
def doubled(module, inputs: Tuple[Tensor], output: Tensor) -> Tensor:
    return output * 2
def halved(module, inputs: Tuple[Tensor]) -> Tuple[Tensor]:
    return (inputs[0] / 2,)
def negated(module, inputs: Tuple[Tensor, Tensor]) -> Tuple[Tensor, Tensor]:
    return inputs[0], -inputs[1]
def hooked(part):
    part.register_forward_pre_hook(halved)
    part.register_forward_hook(doubled)
    return part
"""


@dataclass(frozen=True)
class Step:
    """Lines of forward() that make the variable `result` out of `source`, and what they need."""

    tag: str
    source: str
    result: str
    lines: tuple
    parts: tuple = ()


@dataclass(frozen=True)
class Program:
    steps: tuple
    outputs: tuple
    shape: tuple
    traced: bool

    def text(self):
        parts = [line for step in self.steps for line in step.parts]
        lines = [line for step in self.steps for line in step.lines]
        lines.append(f"return ({', '.join(self.outputs)},)")
        return "\n".join(
            ["class M(nn.Module):", "    def __init__(self):", "        super().__init__()"]
            + [f"        {line}" for line in parts]
            + ["    def forward(self, x: Tensor, y: Tensor):"]
            + [f"        {line}" for line in lines]
            + [""]
        )

    def module(self):
        text = HEADER + self.text()
        name = f"generated_{abs(hash(text))}"
        space = sys.modules[name] = types.ModuleType(name)
        space.__file__ = f"/{name}.py"
        linecache.cache[space.__file__] = (len(text), None, text.splitlines(True), space.__file__)
        exec(compile(text, space.__file__, "exec"), space.__dict__)
        return space.M().eval()

    def smaller(self):
        """Programs with one output or one step less."""
        if len(self.outputs) > 1:
            yield from (replace(self, outputs=(name,)) for name in self.outputs)
        for index, step in reversed(list(enumerate(self.steps))):
            if step.tag:
                skip = Step("", step.source, step.result, (f"{step.result} = {step.source}",))
                yield replace(self, steps=(*self.steps[:index], skip, *self.steps[index + 1 :]))

    def save(self, seed, path):
        module = self.module()
        with torch.no_grad():
            if self.traced:
                module = torch.jit.trace(module, inputs_of(self.shape, seed), check_trace=False)
            torch.jit.script(module).save(path)
