"""Tries one operator's lowering in ONNX Runtime, on the inputs that the operator really had."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from jitney.comparison import difference
from jitney.engines.onnx import open_session
from jitney.errors import LoadError
from jitney.export.graph.builder import REFUSAL, Builder
from jitney.export.graph.dtypes import FROM_ONNX
from jitney.export.graph.serializing import Serializer
from jitney.export.graph.value import Value, World
from jitney.export.script.heap import UNSET
from jitney.export.signals import Unsupported

_FED = set(FROM_ONNX.values()) - {torch.bfloat16}


def check(
    outer: Builder,
    lower: Callable[[Builder, list[Any]], Any],
    arguments: list[Any],
    samples: dict[World, Any],
    lossy: bool,
) -> None:
    """Raises :class:`Unsupported` unless it gives the operator's results."""
    if any(isinstance(x, Value) and x.name.startswith("_missing") for x in tree_leaves(arguments)):
        return
    if not samples:
        return
    # Those that ONNX Runtime cannot be fed are covered by the check of the whole model alone.
    data = [x.sample(outer.worlds[0]) for x in tree_leaves(arguments) if isinstance(x, Value)]
    if any(torch.is_tensor(x) and x.dtype not in _FED for x in tree_leaves((data, samples))):
        return
    g = Builder(outer.opset, outer.target)
    g.worlds = list(samples)

    def rebuild(value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        if value.constant is not None:
            return g.constant(value.constant)
        g.main.inputs.append(g.variable(value.dtype, value.shape, value.sequence))
        return g.main.inputs[-1].with_samples(value.samples or {})

    given = tree_map(rebuild, arguments)
    result = lower(g, given)
    inputs = [x for x in tree_leaves(given) if isinstance(x, Value) and x.constant is None]
    outputs = [x for x in tree_leaves(result) if isinstance(x, Value)]
    if not outputs:
        return
    model = Serializer(g, {f"output{i}": value for i, value in enumerate(outputs)}).model()
    try:
        session = open_session(model.SerializeToString(), threads=1)
    except LoadError as error:
        raise Unsupported(str(error)) from None
    for world in g.worlds:
        try:
            arrays = session.run(None, {x.name: _array(x, x.sample(world)) for x in inputs})
        except Exception as error:
            if REFUSAL in str(error) or outer.speculative:
                continue
            raise Unsupported(f"ONNX Runtime fails on its lowering: {error}") from None
        supply = iter(tree_map(torch.from_numpy, arrays))
        actual = tree_map(
            lambda x, supply=supply: next(supply) if isinstance(x, Value) else x, result
        )
        compare(actual, samples[world], lossy)


def compare(actual: Any, expected: Any, lossy: bool = False) -> None:
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            if pair[0] is not None and pair[0] is not UNSET:
                compare(*pair, lossy)
        return
    if isinstance(expected, list) and isinstance(actual, torch.Tensor):
        actual = actual.tolist()
    if torch.is_tensor(actual) and torch.is_tensor(expected):
        actual = actual.to(expected.dtype)
    if problem := difference(actual, expected, rounds=lossy):
        raise Unsupported(f"its lowering is not faithful: {problem}")


def _array(value: Value, sample: Any) -> Any:
    if value.sequence:
        return [member.numpy(force=True) for member in sample]
    return torch.as_tensor(sample, dtype=value.dtype).numpy(force=True)
