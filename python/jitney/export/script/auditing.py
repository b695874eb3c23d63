"""Tries one operator's lowering in ONNX Runtime, on the inputs that the operator really had."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from jitney.errors import LoadError
from jitney.export.graph.builder import Builder
from jitney.export.graph.dtypes import FROM_ONNX
from jitney.export.graph.serializing import Serializer
from jitney.export.graph.value import Value, World
from jitney.export.script.heap import UNSET
from jitney.export.signals import Unsupported
from jitney.model.backends.onnx import REFUSAL, open_session
from jitney.verify.comparison import difference

_FED = set(FROM_ONNX.values()) - {torch.bfloat16}


def check(
    outer: Builder,
    lower: Callable[[Builder, list[Any]], Any],
    arguments: list[Any],
    samples: dict[World, Any],
    alternatives: Callable[[World], Iterable[Any]],
    lossy: bool,
) -> None:
    """Raises :class:`Unsupported` unless it gives the operator's results.

    Args:
        alternatives: Gives other results that the operator has an equal right to.
    """
    if any(isinstance(x, Value) and x.name.startswith("_missing") for x in tree_leaves(arguments)):
        return
    if not samples:
        return
    # Those that ONNX Runtime cannot be fed are covered by the check of the whole model alone.
    data = [x.sample(outer.worlds[0]) for x in tree_leaves(arguments) if isinstance(x, Value)]
    if any(torch.is_tensor(x) and x.dtype not in _FED for x in tree_leaves((data, samples))):
        return
    g = Builder(outer.opset, outer.target)
    g.worlds, g.precise_gates = list(samples), True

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
        compare(actual, samples[world], alternatives(world), lossy)


def compare(actual: Any, expected: Any, others: Iterable[Any], lossy: bool = False) -> None:
    if isinstance(expected, tuple):
        rows = zip(actual, expected, itertools.tee(others, len(expected)), strict=True)
        for index, (got, wanted, results) in enumerate(rows):
            if got is not None and got is not UNSET:
                compare(got, wanted, map(operator.itemgetter(index), results), lossy)
        return
    if isinstance(expected, list) and isinstance(actual, torch.Tensor):
        actual = actual.tolist()
    if torch.is_tensor(actual) and torch.is_tensor(expected):
        actual = actual.to(expected.dtype)
    if problem := difference(actual, expected, shaken=others, rounds=lossy):
        raise Unsupported(f"its lowering is not faithful: {problem}")


def _array(value: Value, sample: Any) -> Any:
    if value.sequence:
        return [member.numpy(force=True) for member in sample]
    return torch.as_tensor(sample, dtype=value.dtype).numpy(force=True)
