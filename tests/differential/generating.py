"""Makes the model for a seed."""

import contextlib
import random
from dataclasses import replace

import torch

from differential.calls import inputs_of
from differential.programs import Program, Step
from differential.recipes import Writer


def is_small(value):
    """Bounds the sizes, since the next layer's weights may grow with their square."""
    return 0 < value.numel() < 300_000 and max(value.shape[1:]) <= 2000


def generate(seed):
    """Grows a program by steps that run, and that keep its values finite and small in number."""
    rng = random.Random(seed)
    writer = Writer(rng, traced=rng.random() < 0.4)
    batch, side = rng.choice([1, 2, 3, 5]), lambda: rng.choice([1, 4, 7, 8, 12, 13, 16, 19, 24])
    shape = rng.choice(3 * [(batch, writer.width(), side(), side())] + [
        (batch, rng.choice([16, 24, 32]), rng.randint(12, 24), rng.randint(12, 24)),
        (batch, rng.choice([3, 8, 9, 16, 33, 70]), writer.width()),
        (batch, rng.choice([9, 16, 33, 70]), rng.choice([8, 12, 32])),
        (rng.choice([1, 2, 7, 50]), writer.width()),
    ])  # fmt: skip
    program = Program((), ("x", "y"), shape, writer.traced)
    values = dict(zip("xy", inputs_of(shape, seed), strict=False))
    length = rng.randint(2, 8)
    for _ in range(60):
        if len(program.steps) == length:
            break
        names = list(values)
        source = rng.choice(names) if rng.random() < 0.2 else names[-1 if program.steps else 0]
        alike = [n for n in names if values[n].shape == values[source].shape]
        weights = writer.recipes(values[source].dim())
        tag = rng.choices(list(weights), list(weights.values()))[0]
        writer.parts, n = [], len(program.steps)
        text = "\n".join(getattr(writer, tag)(values[source]))
        text = text.replace("$a", source).replace("$b", rng.choice(alike))
        for letter in "vwqkuclfg":
            text = text.replace(f"${letter}", f"{letter}{n}")
        step = Step(tag, source, f"v{n}", tuple(text.split("\n")), tuple(writer.parts))
        longer = replace(program, steps=(*program.steps, step), outputs=(*names, step.result))
        with contextlib.suppress(Exception), torch.no_grad():
            results = longer.module()(*inputs_of(shape, seed))
            last = results[-1]
            if last.dim() >= 2 and is_small(last) and last.isfinite().all():
                program, values = longer, dict(zip(longer.outputs, results, strict=False))
    extra = rng.choices(list(values), k=rng.choice([0, 0, 0, 1, 2]))
    return replace(program, outputs=(list(values)[-1], *extra))
