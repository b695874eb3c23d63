"""Adds a module's own forward hooks to its graph. Those of its submodules are in there already."""

from typing import Any

import torch

from jitney.errors import ExportError


def graph_with_hooks(module: torch._C.ScriptModule, method: str) -> Any:
    """The graph of a method. For ``forward`` it is that of calling the module, hooks included."""
    untyped: Any = module
    own = untyped._get_method(method).graph
    before, after = untyped._get_forward_pre_hooks(), untyped._get_forward_hooks()
    if method != "forward" or not (before or after):
        return own

    graph: Any = torch._C.Graph()
    owner, *arguments = (graph.addInput().setType(value.type()) for value in own.inputs())

    def call(hook: Any, *output: Any) -> Any:
        packed = graph.insertNode(graph.create("prim::TupleConstruct", arguments, 1)).output()
        packed.setType(torch._C.TupleType([value.type() for value in arguments]))
        return graph.insertGraph(hook.graph, [owner, packed, *output])[0]

    for hook in before:
        result = call(hook)
        if result.type().kind() == "TupleType":
            unpacking = graph.insertNode(
                graph.create("prim::TupleUnpack", [result], len(arguments))
            )
            pairs = zip(unpacking.outputs(), result.type().elements(), strict=True)
            arguments = [value.setType(kind) for value, kind in pairs]
        elif result.type().kind() != "NoneType":
            arguments = [result]
    (output,) = graph.insertGraph(own, [owner, *arguments])
    for hook in after:
        output = _unless_none(graph, call(hook, output), output, hook.name)
    graph.registerOutput(output)
    return graph


def _unless_none(graph: Any, result: Any, output: Any, hook: str) -> Any:
    """A hook's result, or the output that it was given where it returns None."""
    kind = result.type()
    if kind.kind() != "OptionalType":
        return output if kind.kind() == "NoneType" else result
    if not output.type().isSubtypeOf(kind):
        raise ExportError(
            f"the forward hook '{hook}' leaves a {output.type().annotation_str} on some paths and "
            f"gives a {kind.getElementType().annotation_str} on others; make it return one type"
        )
    is_none = graph.insert("aten::__is__", [result, graph.insertConstant(None)])
    choice = graph.insertNode(graph.create("prim::If", [is_none], 1))
    for value in (output, result):
        choice.addBlock().registerOutput(value)
    return choice.output().setType(output.type())
