"""TorchScript's own constructs: constants, tuples, attributes, errors and types."""

import re
from collections.abc import Callable
from typing import Any

import torch

from jitney.export.graph.dtypes import dtype_of
from jitney.export.graph.value import Value
from jitney.export.script.context import Context
from jitney.export.script.heap import UNSET, Dict, List, Object, Tensor
from jitney.export.script.loading import CPU
from jitney.export.signals import ModelRaises, Restart, Unsupported
from jitney.torchscript import syntax
from jitney.torchscript.syntax import Block, Node

Handler = Callable[..., Any]
HANDLERS: dict[str, Handler] = {}


class DynamicString(str):
    """A string with a part that is known only at run time. It can be used only as an error
    message."""


def handles(*kinds: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(kinds, handler))
        return handler

    return register


def callee(node: Node, arguments: list[Any]) -> Block | None:
    """The graph that a call node runs, or None. A forked graph runs at once, as a plain call."""
    if node.kind in ("prim::fork", "prim::awaitable"):
        return node.blocks[0]
    if node.kind == "prim::CallMethod" and isinstance(arguments[0], Object):
        return syntax.parse(arguments[0].source._get_method(node.raw.s("name")).graph)
    return None


@handles("prim::Constant")
def _constant(vm: Context, node: Node) -> Any:
    output = node.raw.output()
    if output.type().kind() == "FunctionType":
        return None
    return vm.loader.to_heap(output.toIValue())


@handles("prim::Uninitialized")
def _uninitialized(vm: Context, node: Node) -> Any:
    return UNSET


@handles(
    *("prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::wait", "aten::cpu"),
    *("aten::cuda", "prim::data", "aten::requires_grad_", "prim::awaitable_wait", "aten::detach_"),
)
def _same(vm: Context, node: Node, value: Any, *_: Any) -> Any:
    return value


@handles("aten::_unwrap_optional")
def _unwrap(vm: Context, node: Node, value: Any) -> Any:
    if value is None:
        raise ModelRaises(f"{node.location()} is given None")
    return value


@handles(
    *("aten::warn", "prim::Print", "prim::Enter", "prim::Exit", "aten::set_grad_enabled"),
    *("aten::retain_grad", "aten::manual_seed", "prim::AddStatValue", "prim::grad"),
    *("profiler::_record_function_enter", "profiler::_record_function_enter_new"),
    "profiler::_record_function_exit",
)
def _nothing(vm: Context, node: Node, *_: Any) -> None:
    return None


@handles("aten::is_grad_enabled", "prim::requires_grad", "aten::has_torch_function")
def _false(vm: Context, node: Node, *_: Any) -> bool:
    return False


@handles("prim::device")
def _device(vm: Context, node: Node, tensor: Any) -> Any:
    return CPU


@handles("prim::RaiseException")
def _raise(vm: Context, node: Node, message: str, *_: Any) -> None:
    raise ModelRaises(f"the model raises an error: {message or 'no message'}")


@handles("aten::_assert_async")
def _assert(vm: Context, node: Node, tensor: Tensor, message: str = "an assertion fails") -> None:
    g = vm.g
    g.require(g.cast(g.reshape(vm.heap.read(tensor), []), torch.bool), message)


@handles("aten::format", "aten::percentFormat", "aten::str")
def _format(vm: Context, node: Node, *arguments: Any) -> str:
    def plain(value: Any) -> bool:
        return isinstance(value, int | str) and not isinstance(value, DynamicString)

    template, *values = ("{}", *arguments) if node.kind == "aten::str" else arguments
    supply = (str(value) if plain(value) else "..." for value in values)
    marks = r"%[dsi]" if node.kind == "aten::percentFormat" else r"\{\}"
    text = re.sub(marks, lambda _: next(supply, "..."), template)
    return text if all(map(plain, (template, *values))) else DynamicString(text)


@handles("prim::GetAttr")
def _get_attribute(vm: Context, node: Node, owner: Any) -> Any:
    return vm.heap.read(vm.loader.attribute(owner, node.raw.s("name")))


@handles("prim::SetAttr")
def _set_attribute(vm: Context, node: Node, owner: Any, value: Any) -> None:
    vm.heap.write(vm.loader.attribute(owner, node.raw.s("name")), value)


@handles("prim::ModuleContainerIndex")
def _index_modules(vm: Context, node: Node, owner: Any, key: Any) -> Any:
    count = len(torch._C.ModuleDict(owner.source).items())
    return vm.heap.read(vm.loader.attribute(owner, str(vm.g.one_of(key, range(count)))))


@handles("prim::CreateObject")
def _create(vm: Context, node: Node) -> Object:
    return Object(None, "", {})


@handles("prim::EnumValue", "prim::EnumName")
def _enum(vm: Context, node: Node, member: Any) -> Any:
    return member.value if node.kind == "prim::EnumValue" else member.name


@handles("prim::TupleConstruct")
def _tuple(vm: Context, node: Node, *members: Any) -> tuple[Any, ...]:
    return members


@handles("prim::TupleUnpack")
def _unpack(vm: Context, node: Node, members: Any) -> Any:
    members = (UNSET,) * len(node.outputs) if members is UNSET else members
    return members[0] if len(node.outputs) == 1 else members


@handles("prim::TupleIndex")
def _tuple_index(vm: Context, node: Node, members: tuple[Any, ...], index: Any) -> Any:
    return members[vm.g.one_of(index, range(-len(members), len(members)))]


@handles("prim::TupleSlice")
def _tuple_slice(vm: Context, node: Node, members: tuple[Any, ...]) -> Any:
    return members[node.raw.i("beg") : node.raw.i("end")]


@handles("aten::__is__", "aten::__isnot__")
def _is(vm: Context, node: Node, a: Any, b: Any) -> Any:
    wanted = node.kind == "aten::__is__"
    if a is not None and b is not None and (isinstance(a, Value) or isinstance(b, Value)):
        same = vm.g.equal(a, b)
        return same if wanted else ~same
    if isinstance(a, Tensor) and b in a.aliases:
        raise Restart(a.aliases[b])
    return (a is b) == wanted


@handles("prim::isinstance")
def _isinstance(vm: Context, node: Node, value: Any) -> bool:
    types = re.search(r"types=\[(.*?)\]\]\(", str(node.raw))
    if types is None:
        raise Unsupported("its types cannot be read")
    name = _type_name(vm, value)
    wanted = re.split(r", (?![^()]*\))", types[1])
    general = {"AnyListType": name.endswith("[]"), "AnyTupleType": name.startswith("(")}
    return any(general.get(kind, kind == name) for kind in wanted)


def _type_name(vm: Context, value: Any) -> str:
    """The value's type, as TorchScript prints it in a graph."""
    if isinstance(value, Value | bool | int | float):
        return {torch.bool: "bool", torch.int64: "int"}.get(dtype_of(value), "float")
    if isinstance(value, tuple):
        return f"({', '.join(_type_name(vm, member) for member in value)})"
    if isinstance(value, List) and isinstance(members := vm.heap.read(value), tuple) and members:
        return f"{_type_name(vm, members[0])}[]"
    if isinstance(value, Dict) and (items := vm.heap.read(value)):
        return f"Dict{_type_name(vm, next(iter(items.items())))}"
    if isinstance(value, Tensor | str | None):
        return "str" if isinstance(value, str) else type(value).__name__
    raise Unsupported("the type of its argument is not known")


@handles("prim::is_nested")
def _is_nested(vm: Context, node: Node, tensor: Tensor) -> bool:
    return vm.heap.read(tensor).padding is not None


@handles("prim::ConstantChunk")
def _constant_chunk(vm: Context, node: Node, tensor: Tensor) -> Any:
    chunks = vm.call(
        torch.ops.aten.chunk.default, [tensor, node.raw.i("chunks"), node.raw.i("dim")]
    )
    return vm.heap.read(chunks)


@handles("aten::size", "prim::shape")
def _size(vm: Context, node: Node, tensor: Tensor, axis: Any = None) -> Any:
    value = vm.heap.read(tensor)
    if axis is None:
        return List(tuple(vm.g.sizes(value)))
    return vm.g.size(value, range(value.rank)[vm.g.static(axis)])
