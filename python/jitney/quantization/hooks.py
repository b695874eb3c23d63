"""Moves a root module's forward hooks into its ``forward``.

A submodule's hooks are compiled into its caller. The root's are run only by whoever calls the
module, and torch's freezing drops them.
"""

from typing import Any

import torch

from jitney.errors import Error
from jitney.quantization.matching import Value


def inline_root_hooks(module: Any) -> None:
    """Changes the graph of ``forward``, so the module must be frozen next, and not be called."""
    before, after = module._c._get_forward_pre_hooks(), module._c._get_forward_hooks()
    if not (before or after):
        return
    graph = module._c._get_method("forward").graph
    own, *given = graph.inputs()
    arguments = given
    with graph.insert_point_guard(next(iter(graph.nodes()), graph.return_node())):
        for hook in before:
            result = _call(graph, hook, own, _tuple(graph, arguments))
            arguments = arguments if result is None else _members(graph, result)
        end_of_hooks = graph.insertConstant(None).node()
    for old, new in zip(given, arguments, strict=True):
        old.replaceAllUsesAfterNodeWith(end_of_hooks, new)

    (output,) = graph.outputs()
    with graph.insert_point_guard(graph.return_node()):
        for hook in after:
            result = _call(graph, hook, own, _tuple(graph, arguments), output)
            output = output if result is None else result
    declared = module._c._get_method("forward").schema.returns[0].type
    if not output.type().isSubtypeOf(declared):  # torch has no way to change a method's schema.
        raise Error(
            f"a forward hook of the root module returns {output.type()} where forward() returns "
            f"{declared}, so it cannot be moved into the graph; do that step in forward() itself"
        )
    graph.eraseOutput(0)
    graph.registerOutput(output)


def _call(graph: Any, hook: Any, *arguments: Value) -> Value | None:
    """``None`` for a hook that returns nothing, which leaves the values as they are."""
    (result,) = graph.insertGraph(hook.graph, list(arguments))
    if result.type().kind() in ("OptionalType", "UnionType", "AnyType"):
        raise Error(
            f"the hook {hook.name} returns {result.type()}, which cannot be moved into the graph; "
            "make it always return a value of one type, or always None"
        )
    return None if result.type().kind() == "NoneType" else result


def _tuple(graph: Any, values: list[Value]) -> Value:
    together = graph.insertNode(graph.create("prim::TupleConstruct", values, 1)).output()
    return together.setType(torch._C.TupleType([value.type() for value in values]))


def _members(graph: Any, value: Value) -> list[Value]:
    """A pre-hook returns a tuple of the arguments, or the only one."""
    if value.type().kind() != "TupleType":
        return [value]
    types = value.type().elements()
    node = graph.insertNode(graph.create("prim::TupleUnpack", [value], len(types)))
    return [member.setType(kind) for member, kind in zip(node.outputs(), types, strict=True)]
