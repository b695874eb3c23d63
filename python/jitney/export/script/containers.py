"""Lists and dicts. Lists of known length exist only during conversion; dynamic lists become ONNX
values."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from jitney.export.graph import sizes
from jitney.export.graph.value import Value
from jitney.export.script import joining
from jitney.export.script.context import Context
from jitney.export.script.heap import UNSET, Cell, Columns, Dict, List, Tensor, may_alias, sharers
from jitney.export.script.primitives import DynamicString, Handler, handles
from jitney.export.signals import ModelRaises, Unmergeable, Unsupported
from jitney.torchscript.syntax import Node

_LISTS: dict[str, Handler] = {}
_DICTS: dict[str, Handler] = {}
_END = 2**63 - 1


def handler(node: Node, arguments: list[Any]) -> Handler | None:
    if node.kind in ("aten::eq", "aten::ne") and isinstance(arguments[0], enum.Enum):
        return lambda vm, node, a, b: (a.name == b.name) == (node.kind == "aten::eq")
    if not arguments or not isinstance(arguments[0], List | Dict):
        return None
    table = _LISTS if isinstance(arguments[0], List) else _DICTS
    return table.get(node.kind.partition("::")[2])


def _on(table: dict[str, Handler], *names: str) -> Callable[[Handler], Handler]:
    def register(function: Handler) -> Handler:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def members(vm: Context, cell: List) -> tuple[Any, ...]:
    """Returns a list's members. This fixes a dynamic list at its length in the example."""
    content = vm.heap.read(cell)
    if not isinstance(content, Columns):
        return tuple(map(vm.g.known, content))
    return tuple(
        _get(vm, None, cell, index) for index in range(vm.g.static(_length(vm, None, cell)))
    )


def unwrap(vm: Context, value: Any, sequences: bool = False) -> Any:
    """Converts a heap value to what a lowering takes: values, numbers and Python lists of them."""
    if isinstance(value, Tensor):
        return vm.heap.read(value)
    if isinstance(value, List):
        content = vm.heap.read(value)
        if sequences and isinstance(content, Columns) and not content.tupled:
            return content.parts[0]
        return [unwrap(vm, member) for member in members(vm, value)]
    if isinstance(value, list | tuple):
        return type(value)(unwrap(vm, member) for member in value)
    if isinstance(value, Cell) or value is UNSET:
        raise Unsupported("one of its arguments cannot be represented in ONNX")
    return vm.g.known(value)


def _columns(vm: Context, cell: List, like: Columns | None = None) -> Columns:
    """Returns any list as a dynamic list's columns. ``like`` gives the type for an empty list."""
    g, content = vm.g, vm.heap.read(cell)
    if isinstance(content, Columns):
        return content
    own = joining.describe_content(vm.heap, cell)
    if like is None and not content:
        raise ModelRaises(f"{g.location()} is given an empty list")
    try:
        other = (
            joining.describe_content(vm.heap, List(like)) if like else joining.AbstractValue("list")
        )
        abstract = joining.join(own, other)
    except Unmergeable as error:
        raise Unsupported(str(error)) from None
    parts = tuple(
        leaf.value(g).with_samples({run_id: leaf.sample(run_id) for run_id in g.sample_runs})
        for leaf in joining.leaves(abstract, own)
    )
    may_alias(cell, abstract.sources, vm.node)
    return Columns(parts, abstract.items[0].kind == "tuple", vm.node)


def _each(
    vm: Context,
    columns: Columns,
    on_samples: Callable[..., Any],
    lower: Callable[..., Value],
    member: Any = None,
    *numbers: Any,
) -> tuple[Value, ...]:
    """Calls ``lower(column, part of member, *numbers)`` for every column. ``on_samples`` does the
    same to Python lists, to compute the samples."""
    parts = (
        member if isinstance(member, tuple) and columns.tupled else [member] * len(columns.parts)
    )
    results = []
    for column, part in zip(columns.parts, parts, strict=True):
        part = vm.heap.read(part) if isinstance(part, Tensor) else part
        samples = vm.sample(on_samples, [column, part, *numbers])
        results.append(lower(column, part, *numbers).with_samples(samples))
    return tuple(results)


def _inserted(vm: Context, column: Value, part: Any, index: Any = None) -> Value:
    g = vm.g
    if not column.sequence:
        at = _END if index is None else index
        pieces = (
            [column, part]
            if index is None
            else [g.slice(column, 0, 0, at), part, g.slice(column, 0, at, _END)]
        )
        return g.vector(pieces, column.dtype)
    if (part.dtype, part.rank) != (column.dtype, column.rank):
        raise Unsupported("a list of varying length holds tensors of several dtypes or ranks")
    result = g.op(
        "SequenceInsert", column, part, None if index is None else g.cast(index, torch.int64)
    )
    return replace(result, shape=sizes.common(column.dims, part.dims))


def _erased(vm: Context, column: Value, index: Any) -> Value:
    g = vm.g
    if column.sequence:
        return replace(
            g.op("SequenceErase", column, g.cast(index, torch.int64)), shape=column.shape
        )
    at = index % g.size(column, 0)
    return g.vector([g.slice(column, 0, 0, at), g.slice(column, 0, at + 1, _END)], column.dtype)


def _store(
    vm: Context, cell: List, columns: Columns, parts: Sequence[Value], member: Any = None
) -> None:
    vm.heap.write(cell, replace(columns, parts=tuple(parts)))
    for part in member if isinstance(member, tuple) else [member]:
        if isinstance(part, Tensor):
            may_alias(cell, sharers(part), columns.origin)


def _is_dynamic(vm: Context, cell: List, index: Any = None) -> bool:
    return isinstance(index, Value) or isinstance(vm.heap.read(cell), Columns)


@handles("prim::ListConstruct")
def _list(vm: Context, node: Node, *items: Any) -> List:
    return List(items)


@handles("prim::ListUnpack")
def _unpack(vm: Context, node: Node, cell: List) -> Any:
    count = len(node.outputs)
    fits = vm.g.equal(_length(vm, node, cell), count)
    vm.g.require(fits, f"{node.location()} expects a list of {count}")
    items = [_get(vm, node, cell, index) for index in range(count)]
    return items[0] if count == 1 else items


@handles("prim::tolist")
def _tolist(vm: Context, node: Node, tensor: Tensor, *_: Any) -> Any:
    value = vm.heap.read(tensor)
    if value.constant is not None:
        return vm.loader.to_heap(value.constant.tolist())
    if value.rank == 0:
        return vm.call(torch.ops.aten.item.default, [tensor])
    if value.rank > 1:
        rows = members(vm, vm.call(torch.ops.aten.unbind.int, [tensor, 0]))
        return List(tuple(_tolist(vm, node, row) for row in rows))
    dtype = torch.float64 if value.dtype.is_floating_point else torch.int64
    column = vm.g.cast(value, torch.bool if value.dtype == torch.bool else dtype)
    samples = vm.sample(torch.Tensor.tolist, [value])
    return List(Columns((column.with_samples(samples),), False, node))


@_on(_LISTS, "len")
def _length(vm: Context, node: Node | None, cell: List) -> Any:
    content = vm.heap.read(cell)
    if not isinstance(content, Columns):
        return len(content)
    first = content.parts[0]
    length = (
        vm.g.op("SequenceLength", first)
        if first.sequence
        else vm.g.size(replace(first, samples=None), 0)
    )
    if not isinstance(length, Value):
        return length
    return length.with_samples(vm.sample(len, [first]))


@_on(_LISTS, "__getitem__", "select")
def _get(vm: Context, node: Node | None, cell: List, index: Any) -> Any:
    g = vm.g
    if not _is_dynamic(vm, cell, index):
        return vm.heap.read(cell)[index]
    try:
        columns = _columns(vm, cell)
    except Unsupported:  # The list holds strings, modules or tensors of several ranks.
        items = vm.heap.read(cell)
        return items[g.one_of(index, range(-len(items), len(items)))]

    def lower(column: Value, _: None, at: Any) -> Value:
        if not column.sequence:
            length = g.size(replace(column, samples=None), 0)
            return g.op("Gather", column, g.index_within(at, length, from_end=True))
        member = g.op("SequenceAt", column, g.cast(at, torch.int64))
        return replace(member, shape=sizes.name_unknowns(column.dims))

    items = []
    values = _each(vm, columns, lambda column, _, at: column[at], lower, None, index)
    for column, value in zip(columns.parts, values, strict=True):
        items.append(Tensor(value) if column.sequence else value)
        if column.sequence:
            may_alias(items[-1], {cell, *cell.members}, columns.origin)
    return tuple(items) if columns.tupled else items[0]


@_on(_LISTS, "append")
def _append(vm: Context, node: Node, cell: List, member: Any) -> List:
    content = vm.heap.read(cell)
    if isinstance(content, Columns):
        lower = functools.partial(_inserted, vm)
        parts = _each(vm, content, lambda column, part: [*column, part], lower, member)
        _store(vm, cell, content, parts, member)
    else:
        vm.heap.write(cell, (*content, member))
    return cell


@_on(_LISTS, "insert")
def _insert(vm: Context, node: Node, cell: List, index: Any, member: Any) -> None:
    if not _is_dynamic(vm, cell):
        content, at = vm.heap.read(cell), vm.g.static(index)
        vm.heap.write(cell, (*content[:at], member, *content[at:]))
        return
    columns, lower = _columns(vm, cell), functools.partial(_inserted, vm)
    parts = _each(vm, columns, lambda c, part, at: [*c[:at], part, *c[at:]], lower, member, index)
    _store(vm, cell, columns, parts, member)


def _without(items: Sequence[Any], index: int) -> list[Any]:
    copy = list(items)
    del copy[index]
    return copy


@_on(_LISTS, "pop", "Delete")
def _pop(vm: Context, node: Node, cell: List, index: Any) -> Any:
    member = _get(vm, node, cell, index)
    if not _is_dynamic(vm, cell, index):
        vm.heap.write(cell, tuple(_without(vm.heap.read(cell), index)))
        return member
    columns = _columns(vm, cell)
    parts = _each(
        vm,
        columns,
        lambda c, _, at: _without(c, at),
        lambda c, _, at: _erased(vm, c, at),
        None,
        index,
    )
    _store(vm, cell, columns, parts)
    return member


def _replaced(items: Sequence[Any], member: Any, index: int) -> list[Any]:
    copy = list(items)
    copy[index] = member
    return copy


@_on(_LISTS, "_set_item")
def _set(vm: Context, node: Node, cell: List, index: Any, member: Any) -> List:
    if not _is_dynamic(vm, cell, index):
        vm.heap.write(cell, tuple(_replaced(vm.heap.read(cell), member, index)))
        return cell
    length = _length(vm, node, cell)
    vm.g.require(
        (index < length) & (index >= -length), f"{node.location()}: the index is out of range"
    )

    def lower(column: Value, part: Any, at: Any) -> Value:
        return _inserted(vm, _erased(vm, column, at), part, at % length)

    columns = _columns(vm, cell)
    _store(vm, cell, columns, _each(vm, columns, _replaced, lower, member, index), member)
    return cell


@_on(_LISTS, "copy", "list")
def _copy(vm: Context, node: Node, cell: List) -> List:
    copy = List(vm.heap.read(cell))
    may_alias(copy, cell.members, node)
    return copy


@_on(_LISTS, "extend", "add_")
def _extend(vm: Context, node: Node, cell: List, other: List) -> List:
    more = vm.heap.read(other)
    if not isinstance(more, Columns):
        for member in more:
            _append(vm, node, cell, member)
        return cell
    g, columns = vm.g, _columns(vm, cell, more)

    def lower(column: Value, tail: Value) -> Value:
        if not column.sequence:
            return g.vector([column, tail], column.dtype)
        order = g.arange(g.op("SequenceLength", tail))
        return g.gather_sequence(tail, order, onto=column)

    parts = [
        lower(*pair).with_samples(vm.sample(operator.add, list(pair)))
        for pair in zip(columns.parts, more.parts, strict=True)
    ]
    _store(vm, cell, columns, parts)
    may_alias(cell, other.members, columns.origin)
    return cell


@_on(_LISTS, "add")
def _add(vm: Context, node: Node, cell: List, other: List) -> List:
    result: List = _extend(vm, node, _copy(vm, node, cell), other)
    return result


@_on(_LISTS, "slice")
def _slice(vm: Context, node: Node, cell: List, start: Any, end: Any, step: Any) -> List:
    g, step = vm.g, vm.g.static(step)
    if not any(_is_dynamic(vm, cell, bound) for bound in (start, end)):
        return List(vm.heap.read(cell)[start:end:step])

    def lower(column: Value, _: None, first: Any, last: Any) -> Value:
        first = (0 if step > 0 else _END) if first is None else first
        last = (_END if step > 0 else -_END) if last is None else last
        if not column.sequence:
            return g.slice(column, 0, first, last, step)
        order = g.slice(g.arange(g.op("SequenceLength", column)), 0, first, last, step)
        return g.gather_sequence(column, order)

    columns = _columns(vm, cell)
    parts = _each(vm, columns, lambda c, _, a, b: c[a:b:step], lower, None, start, end)
    result = List(replace(columns, parts=parts))
    may_alias(result, cell.members, columns.origin)
    return result


@_on(_LISTS, "reverse")
def _reverse(vm: Context, node: Node, cell: List) -> None:
    vm.heap.write(cell, _slice(vm, node, cell, None, None, -1).content)


@_on(_LISTS, "mul", "mul_")
def _repeat(vm: Context, node: Node, cell: List, count: Any) -> List:
    g, items = vm.g, members(vm, cell)
    if isinstance(count, Value) and items:
        columns = _columns(vm, List(items))

        def lower(column: Value, _: None, times: Value) -> Value:
            order = g.arange(times * len(items)) % len(items)
            return (
                g.gather_sequence(column, order)
                if column.sequence
                else g.op("Gather", column, order)
            )

        content: Any = replace(
            columns, parts=_each(vm, columns, lambda c, _, n: c * n, lower, None, count)
        )
    else:
        content = items * count if items else ()
    result = cell if node.kind.endswith("_") else List(())
    vm.heap.write(result, content)
    if isinstance(content, Columns):
        may_alias(
            result, {c for item in items if isinstance(item, Tensor) for c in sharers(item)}, node
        )
    return result


@_on(_LISTS, "clear")
def _clear(vm: Context, node: Node, cell: List) -> None:
    vm.heap.write(cell, ())


@_on(_LISTS, "sort")
def _sort(vm: Context, node: Node, cell: List, reverse: Any) -> None:
    vm.heap.write(cell, tuple(sorted(vm.g.static(members(vm, cell)), reverse=vm.g.static(reverse))))


@_on(_LISTS, "remove")
def _remove(vm: Context, node: Node, cell: List, member: Any) -> None:
    items = vm.g.static(members(vm, cell))
    if (member := vm.g.static(member)) not in items:
        raise ModelRaises(f"{node.location()}: the value is not in the list")
    vm.heap.write(cell, tuple(_without(items, items.index(member))))


def _key(vm: Context, key: Any) -> Any:
    if isinstance(key, Tensor | DynamicString):
        raise Unsupported("a dict's key is known only when the graph runs")
    return vm.g.static(key)


@handles("prim::DictConstruct")
def _dict(vm: Context, node: Node, *items: Any) -> Dict:
    return Dict({_key(vm, key): item for key, item in zip(items[::2], items[1::2], strict=True)})


@handles("aten::dict")
def _dict_from(vm: Context, node: Node, source: Any = None) -> Dict:
    if isinstance(source, List):
        return Dict({_key(vm, key): item for key, item in members(vm, source)})
    return Dict({} if source is None else vm.heap.read(source))


@_on(_DICTS, "len", "__getitem__", "__contains__", "get", "keys", "values", "items", "copy")
def _read_dict(vm: Context, node: Node, cell: Dict, *arguments: Any) -> Any:
    name = node.kind.partition("::")[2].replace("len", "__len__")
    given = [_key(vm, arguments[0]), *arguments[1:]] if arguments else []
    result = getattr(vm.heap.read(cell), name)(*given)
    if name in ("keys", "values", "items"):
        return List(tuple(result))
    return Dict(result) if name == "copy" else result


@_on(_DICTS, "_set_item", "Delete", "pop", "popitem", "setdefault", "update", "clear")
def _write_dict(vm: Context, node: Node, cell: Dict, *arguments: Any) -> Any:
    name = node.kind.partition("::")[2]
    name = {"_set_item": "__setitem__", "Delete": "__delitem__"}.get(name, name)
    given = [vm.heap.read(a) if name == "update" else _key(vm, a) for a in arguments[:1]]
    content = dict(vm.heap.read(cell))
    result = getattr(content, name)(*given, *arguments[1:])
    vm.heap.write(cell, content)
    return result
