"""The LLTM beside plain PyTorch and nn.LSTM. Limit: its matrix products at the cores' peak."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jitney
import torch
from harness import Row, Work, compare, peak_rate
from torch import Tensor
from torch.nn import functional as F

FEATURES, STATE, STEPS = 32, 128, 100


def cell(x: Tensor, weight: Tensor, bias: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, o, g = F.linear(torch.cat([h, x], 1), weight, bias).chunk(3, 1)
    c = c + F.elu(g) * torch.sigmoid(i)
    return torch.tanh(c) * torch.sigmoid(o), c


def sequence(xs: Tensor, weight: Tensor, bias: Tensor, h: Tensor, c: Tensor) -> Tensor:
    hs = []
    for x in xs.unbind(0):
        h, c = cell(x, weight, bias, h, c)
        hs.append(h)
    return torch.stack(hs)


@functools.cache
def _ways(function: Callable[..., Any], threads: int) -> dict[str, Callable[..., Any]]:
    # The C++ wrapper is torch.compile's fastest setting for many small operations.
    compiled = torch.compile(function, dynamic=False, options={"cpp_wrapper": True})
    return {"eager": function, "script": torch.jit.script(function), "torch.compile": compiled}


def _peers(function: Callable[..., Any], arguments: list[Tensor]) -> dict[str, Work]:
    ways = _ways(function, torch.get_num_threads())
    return {name: functools.partial(way, *arguments) for name, way in ways.items()}


def _at_peak(rows: int) -> float:
    return rows * 3 * STATE * (STATE + FEATURES) / peak_rate("float") / torch.get_num_threads()


def _rows_for(batch: int) -> Iterator[Row]:
    layer, lstm = jitney.nn.LLTMCell(FEATURES, STATE), torch.nn.LSTM(FEATURES, STATE)
    xs = torch.randn(STEPS, batch, FEATURES)
    rest = [layer.weights, layer.bias, torch.randn(batch, STATE), torch.randn(batch, STATE)]
    one_step = functools.partial(torch.ops.jitney.lltm, xs[0], *rest)
    all_steps = functools.partial(torch.ops.jitney.lltm_sequence, xs, *rest)
    name, limit = f"{STEPS} steps, batch {batch}", _at_peak(STEPS * batch)
    with torch.no_grad():
        step_peers = _peers(cell, [xs[0], *rest])
        rows = [
            compare(f"cell, batch {batch}", one_step, step_peers, 2.0, _at_peak(batch)),
            compare(
                name, all_steps, _peers(sequence, [xs, *rest]), 4 if batch == 1 else 2.5, limit
            ),
            compare(name, all_steps, {"nn.LSTM": lambda: lstm(xs)}, 1.33, limit),
        ]
    yield from rows

    wanted, incoming = (xs.requires_grad_(), *rest[:2]), torch.randn(STEPS, batch, STATE)
    yield compare(
        f"{name}, forward and backward",
        lambda: torch.autograd.grad(all_steps()[0], wanted, incoming),
        {"eager": lambda: torch.autograd.grad(sequence(xs, *rest), wanted, incoming)},
        2.0,
        3 * limit,
    )


def rows() -> Iterator[Row]:
    yield from _rows_for(1)
    yield from _rows_for(16)
