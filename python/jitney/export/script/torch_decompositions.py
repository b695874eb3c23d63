"""Converts an operator through torch's own decomposition of it into simpler operators.

The decomposition is traced with symbolic sizes, and the trace's guards become checks in the graph.
"""

import functools
import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import SampleRun, Value
from jitney.export.script import containers, operators
from jitney.export.script.context import Context
from jitney.export.script.heap import List
from jitney.export.script.operators import OperatorInfo
from jitney.export.signals import Unsupported

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _decomposition_of(op: Any) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    # This decomposition picks a kernel for the traced sizes, which crashes on empty inputs.
    if op is torch.ops.aten.scaled_dot_product_attention.default:
        return None
    if op in decomposition_table:
        return decomposition_table[op]
    dispatched = torch._C._dispatch_has_kernel(op.name())
    return op.decompose if dispatched and op.has_kernel_for_dispatch_key(_COMPOSITE) else None


def exists(op: Any) -> bool:
    return _decomposition_of(op) is not None


def replay(
    vm: Context,
    info: OperatorInfo,
    positional: list[Any],
    keywords: dict[str, Any],
    to_cell: Callable[[Any], Any],
) -> Any:
    g = vm.g
    positional = [_typed(info, name, x) for name, x in zip(info.names, positional, strict=False)]
    keywords = {name: _typed(info, name, x) for name, x in keywords.items()}
    flat, tree = tree_flatten((positional, keywords))
    is_tensor = [isinstance(x, Value) and torch.is_tensor(x.sample(g.sample_runs[0])) for x in flat]
    flat = [x if tensor else g.static(x) for x, tensor in zip(flat, is_tensor, strict=True)]
    tensors = [x for x, tensor in zip(flat, is_tensor, strict=True) if tensor]

    def definition(*fakes: torch.Tensor) -> Any:
        supply = iter(fakes)
        given = [next(supply) if tensor else x for x, tensor in zip(flat, is_tensor, strict=True)]
        args, kwargs = tree_unflatten(given, tree)
        result = (_decomposition_of(info.op) or info.op)(*args, **kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    # Tracing specializes sizes of 0 and 1, so use the sample run that has the fewest.
    run_id = max(
        g.sample_runs,
        key=lambda run_id: sum(n > 1 for x in tensors for n in x.sample(run_id).shape),
    )
    module, fakes, guards = _trace(definition, tensors, run_id)
    reason = f"{g.location()} was exported for other sizes"
    pairs = [
        (size.node._expr if isinstance(size, torch.SymInt) else size, g.size(x, axis))
        for x, fake in zip(tensors, fakes, strict=True)
        for axis, size in enumerate(fake.shape)
    ]
    symbols = {symbol: size for symbol, size in pairs if not isinstance(symbol, int)}
    for symbol, size in pairs:
        if isinstance(symbol, int):
            g.require(g.equal(size, symbol), reason, original_fails=False)
    for guard in guards:
        g.require(_evaluate(g, guard, symbols), reason, original_fails=False)
    return _run(vm, module, list(map(to_cell, tensors)), symbols)


def _typed(info: OperatorInfo, name: str, value: Any) -> Any:
    """Converts dtypes, layouts and memory formats from TorchScript's integers to Python's
    objects."""
    kind = str(info.schema.arguments[info.names.index(name)].real_type)
    if value is None or isinstance(value, Value):
        return value
    if "ScalarType" in kind:
        return torch.ops.aten.empty([], dtype=value).dtype
    if "MemoryFormat" in kind:
        return torch.contiguous_format
    return torch.strided if "Layout" in kind else value


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def _trace(
    function: Callable[..., Any], tensors: list[Value], run_id: SampleRun
) -> tuple[torch.fx.GraphModule, list[Any], list[Any]]:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental import symbolic_shapes
    from torch.fx.experimental.proxy_tensor import make_fx

    kinds = symbolic_shapes.DimDynamic
    shapes = symbolic_shapes.ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    fakes = [
        mode.from_tensor(
            torch.empty(x.sample(run_id).shape, dtype=x.dtype),
            symbolic_context=symbolic_shapes.StatelessSymbolicContext(
                [kinds.STATIC if isinstance(dim, int) else kinds.DYNAMIC for dim in x.dims]
            ),
        )
        for x in tensors
    ]
    with _quiet(), mode:
        module = make_fx(function, tracing_mode="symbolic")(*fakes)
    return module, fakes, [guard.expr for guard in shapes.guards]


def _evaluate(g: Builder, expression: Any, symbols: dict[Any, Any]) -> Any:
    """Builds the nodes that compute a sympy expression over sizes."""
    if expression.is_Symbol:
        if expression not in symbols:
            raise Unsupported("a size in torch's decomposition depends on data")
        return symbols[expression]
    if not expression.args:
        kind = bool if expression.is_Boolean else int if expression.is_Integer else float
        return kind(expression)
    name = type(expression).__name__
    parts = [_evaluate(g, part, symbols) for part in expression.args]
    if name == "Not":
        return g.negate(parts[0])
    if name == "ToFloat":
        return g.known(g.cast(parts[0], torch.float64))
    if name in ("TruncToInt", "FloorToInt", "CeilToInt"):
        x = g.cast(parts[0], torch.float64)
        return g.cast(
            x if name == "TruncToInt" else g.op(name.removesuffix("ToInt"), x), torch.int64
        )
    functions: dict[str, Callable[[Any, Any], Any]] = {
        "Add": operator.add,
        "Mul": operator.mul,
        "And": operator.and_,
        "Or": operator.or_,
        "Equality": g.equal,
        "Unequality": lambda a, b: ~g.equal(a, b),
        "StrictLessThan": operator.lt,
        "LessThan": operator.le,
        "StrictGreaterThan": operator.gt,
        "GreaterThan": operator.ge,
        "Max": functools.partial(g.op, "Max"),
        "Min": functools.partial(g.op, "Min"),
        **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
        **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
        **dict.fromkeys(
            ("IntTrueDiv", "FloatTrueDiv"),
            lambda a, b: g.cast(a, torch.float64) / g.cast(b, torch.float64),
        ),
    }
    if name in ("Pow", "PowByNatural") and type(parts[1]) is int and parts[1] > 0:
        name, parts = "Mul", [parts[0]] * parts[1]
    if name not in functions:
        raise Unsupported(f"torch's decomposition computes {name} of a size")
    if any(isinstance(x, float) or getattr(x, "dtype", None) == torch.float64 for x in parts):
        parts = [g.cast(part, torch.float64) for part in parts]
    return g.known(functools.reduce(functions[name], parts))


def _run(vm: Context, module: Any, inputs: list[Any], symbols: dict[Any, Any]) -> Any:
    values: dict[Any, Any] = dict(
        zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    )

    def read(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return List(tuple(map(read, argument)))
        if not isinstance(argument, torch.fx.Node):
            return argument
        if argument not in values:
            values[argument] = _number(vm, argument.meta["val"], symbols)
        return values[argument]

    for node in module.graph.nodes:
        if node.op == "output":
            result = node.args[0]
            return [read(x) for x in result] if isinstance(result, list | tuple) else read(result)
        symbolic = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
        if node.op == "get_attr":
            values[node] = vm.loader.to_heap(getattr(module, node.target))
        elif node.target is operator.getitem:
            source = values[node.args[0]]
            members = containers.members(vm, source) if isinstance(source, List) else source
            values[node] = members[node.args[1]]
        elif node.op == "call_function" and not symbolic:
            info = operators.info_of(node.target)
            named = dict(zip(info.names, node.args, strict=False)) | node.kwargs
            given = [named.get(*pair) for pair in zip(info.names, info.defaults, strict=True)]
            values[node] = vm.call(node.target, list(map(read, given)))
    raise Unsupported("torch's decomposition has no result")


def _number(vm: Context, number: Any, symbols: dict[Any, Any]) -> Any:
    """Builds a symbolic number of the trace, with its samples."""
    value = _evaluate(vm.g, number.node.expr, symbols)
    if not isinstance(value, Value):
        return value
    kind = {torch.bool: bool, torch.int64: int}.get(value.dtype, float)
    used = list(number.node.expr.free_symbols)

    def compute(*sizes: int) -> Any:
        return kind(number.node.expr.xreplace(dict(zip(used, sizes, strict=True))))

    return value.with_samples(vm.sample(compute, [symbols[symbol] for symbol in used]))
