"""``nn.LSTM``, ``nn.GRU`` and ``nn.RNN``, and the packed sequences that they take."""

import functools
from typing import Any

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Number, Value
from jitney.export.lowerings.linear_layers import linear
from jitney.export.lowerings.registry import lowers

# For each layer: ONNX's operator, torch's gates in ONNX's order, and the node's attributes.
_KINDS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


def _arranged(g: Builder, directions: list[list[Value]], gates: list[int]) -> Value:
    """Stacks weights as ``[directions, rows, ...]``, with the gates in ONNX's order."""
    flat = [x for direction in directions for x in direction]
    if all(x.constant is not None for x in flat):
        key = "gates", *(g.name_of(x) for x in flat)
        if key not in g.main.cache:
            rows = [
                x.constant.unflatten(0, (len(gates), -1))[gates]
                for x in flat
                if x.constant is not None
            ]
            g.main.cache[key] = g.constant(
                torch.stack(rows).view(len(directions), -1, *rows[0].shape[2:])
            )
        arranged: Value = g.main.cache[key]
        return arranged
    rest = g.sizes(flat[0])[1:]
    parts = [g.op("Gather", g.reshape(x, [len(gates), -1, *rest]), g.constant(gates)) for x in flat]
    return g.reshape(g.op("Concat", *parts, axis=0), [len(directions), -1, *rest])


def _layer(
    g: Builder,
    kind: str,
    x: Value,
    state: list[Value],
    weights: list[list[Value]],
    lengths: Value | None,
) -> list[Value]:
    """The outputs as ``[time, directions, batch, size]``, and the last state."""
    op, gates, attributes = _KINDS[kind]
    if "activations" in attributes:
        attributes = {"activations": attributes["activations"] * len(weights)}
    w, r = (_arranged(g, [own[i : i + 1] for own in weights], gates) for i in (0, 1))
    b = _arranged(g, [own[2:] for own in weights], gates) if len(weights[0]) > 2 else None
    direction = "bidirectional" if len(weights) == 2 else "forward"
    size = g.size(weights[0][1], 1)
    inputs = x, w, r, b, None if lengths is None else g.cast(lengths, torch.int32), *state
    return g.ops(op, 1 + len(state), *inputs, hidden_size=size, direction=direction, **attributes)


def _projected_layer(
    g: Builder, x: Value, state: list[Value], weights: list[list[Value]], lengths: Value | None
) -> list[Value]:
    """Lowers an LSTM with ``proj_size``, which ONNX's LSTM lacks, as a loop."""
    results, steps = [], g.size(x, 0)
    for backward, (w, r, *biases, projection) in enumerate(weights):
        input_gates = linear(g, x, w, biases[0] + biases[1] if biases else None)

        def step(
            index: Value, h: Value, c: Value, given: Any = (backward, input_gates, r, projection)
        ) -> list[Value]:
            backward, input_gates, r, projection = given
            time = steps - 1 - index if backward else index
            z = g.op("Gather", input_gates, time) + linear(g, h, r, None)
            i, f, candidate, o = g.ops("Split", 4, z, axis=1, num_outputs=4)
            new_c = g.op("Sigmoid", f) * c + g.op("Sigmoid", i) * g.op("Tanh", candidate)
            new_h = linear(g, g.op("Sigmoid", o) * g.op("Tanh", new_c), projection, None)
            if lengths is not None:
                live = g.unsqueeze(time < lengths, 1)
                new_h, new_c = g.op("Where", live, new_h, h), g.op("Where", live, new_c, c)
            return [new_h, new_c, new_h]

        h, c, outputs = g.loop(steps, [g.op("Gather", part, backward) for part in state], step)
        outputs = g.op("Gather", outputs, steps - 1 - g.arange(steps)) if backward else outputs
        results.append([g.unsqueeze(outputs, 1), g.unsqueeze(h, 0), g.unsqueeze(c, 0)])
    return [
        g.op("Concat", *parts, axis=int(i == 0))
        for i, parts in enumerate(zip(*results, strict=True))
    ]


def _stack(
    g: Builder,
    kind: str,
    x: Value,
    hidden: Value | list[Value],
    weights: list[Value],
    layers: int,
    directions: int,
    lengths: Value | None = None,
) -> tuple[Value, ...]:
    # ONNX Runtime crashes on an empty input, so the layers must run after this check.
    filled = (g.size(x, 0) > 0) & (g.size(x, 1) > 0)
    x = g.after(g.require(filled, f"{g.location()} is given an empty batch or no steps", False), x)
    each = len(weights) // (layers * directions)
    cells = [weights[at : at + each] for at in range(0, len(weights), each)]
    finals = []
    for first in range(0, layers * directions, directions):
        state = [
            g.slice(part, 0, first, first + directions) if layers > 1 else part
            for part in (hidden if isinstance(hidden, list) else [hidden])
        ]
        own = cells[first : first + directions]
        run = (
            functools.partial(_projected_layer, g)
            if each % 2
            else functools.partial(_layer, g, kind)
        )
        outputs, *final = run(x, state, own, lengths)
        shape = [*g.sizes(x)[:2], directions * g.size(state[0], 2)]
        x = g.reshape(g.move(outputs, 1, 2) if directions > 1 else outputs, shape)
        finals.append(final)
    return x, *(g.op("Concat", *parts, axis=0) for parts in zip(*finals, strict=True))


def _present(g: Builder, counts: Value) -> Value:
    """The ``[time, batch]`` mask of the steps in a packed sequence with these batch sizes."""
    return g.arange(g.op("Gather", counts, 0)) < g.unsqueeze(counts, 1)


def _pack(g: Builder, padded: Value, present: Value) -> Value:
    return g.op("GatherND", padded, g.permute(g.op("NonZero", present), [1, 0]))


def _unpack(g: Builder, data: Value, present: Value, fill: Number) -> Value:
    padded = g.full([*g.sizes(present), *g.sizes(data)[1:]], fill, data.dtype)
    return g.op("ScatterND", padded, g.permute(g.op("NonZero", present), [1, 0]), data)


def _lengths(g: Builder, present: Value) -> Value:
    return g.op("ReduceSum", g.cast(present, torch.int64), [0], keepdims=0)


def _register(kind: str) -> None:
    @lowers(f"{kind}.input")
    def padded(
        g: Builder,
        x: Value,
        hidden: Value | list[Value],
        weights: list[Value],
        biased: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Value, ...]:
        order = [1, 0, 2] if batch_first else [0, 1, 2]
        y, *state = _stack(g, kind, g.permute(x, order), hidden, weights, layers, 1 + bidirectional)
        return g.permute(y, order), *state

    @lowers(f"{kind}.data")
    def packed(
        g: Builder,
        data: Value,
        counts: Value,
        hidden: Value | list[Value],
        weights: list[Value],
        biased: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
    ) -> tuple[Value, ...]:
        present = _present(g, counts)
        x, lengths = _unpack(g, data, present, 0), _lengths(g, present)
        y, *state = _stack(g, kind, x, hidden, weights, layers, 1 + bidirectional, lengths)
        return _pack(g, y, present), *state


for _kind in _KINDS:
    _register(_kind)


@lowers("_pack_padded_sequence")
def _pack_padded(g: Builder, x: Value, lengths: Value, batch_first: bool) -> tuple[Value, Value]:
    lengths = g.cast(lengths, torch.int64)
    # Each length must be at least the next one, and the last at least 1.
    falls = lengths - g.vector([g.slice(lengths, 0, 1, 2**63 - 1), 1])
    ordered = g.op("ReduceMin", falls, keepdims=0) >= 0
    g.require(
        ordered, f"{g.location()}: the lengths must be positive, and sorted from long to short"
    )
    present = g.unsqueeze(g.arange(g.op("Gather", lengths, 0)), 1) < lengths
    counts = g.op("ReduceSum", g.cast(present, torch.int64), [1], keepdims=0)
    return _pack(g, g.move(x, 0, 1) if batch_first else x, present), counts


@lowers("_pad_packed_sequence")
def _pad_packed(
    g: Builder, data: Value, counts: Value, batch_first: bool, fill: Number, steps: Int
) -> tuple[Value, Value]:
    missing = g.op("Max", g.cast(steps - g.size(counts, 0), torch.int64), 0)
    present = _present(g, g.op("Pad", counts, [0, missing]))
    padded = _unpack(g, data, present, fill)
    return g.move(padded, 0, 1) if batch_first else padded, _lengths(g, present)
