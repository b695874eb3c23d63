"""Cuts a frozen graph into functions, each of which runs a range of its nodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from jitney.torchscript.freezing import FrozenModule
from jitney.torchscript.nodes import Graph, Node, Value

_SERIALIZABLE = {"Tensor", "Int", "Float", "Bool", "String", "None", "List", "Tuple", "Optional"}
# prim::Uninitialized is the placeholder for the result of a branch that raises.
_CONSTANTS = ("prim::Constant", "prim::Uninitialized")


def reads(node: Node) -> Iterator[Value]:
    """The values that a node reads, including inside its blocks."""
    yield from node.inputs()
    for block in node.blocks():
        for inner in (*block.nodes(), block.returnNode()):
            yield from reads(inner)


def is_constant(value: Value) -> bool:
    return value.node().kind() in _CONSTANTS


def can_cross_a_cut(kind: Any) -> bool:
    serializable = kind.kind().removesuffix("Type") in _SERIALIZABLE
    return serializable and all(map(can_cross_a_cut, kind.containedTypes()))


def may_be_unset(value: Value) -> bool:
    """Whether the value may be uninitialized, like the result of an early return that was not
    taken."""
    node, index = value.node(), value.offset()
    if node.kind() == "prim::Loop":
        return may_be_unset(node.inputsAt(index + 2))
    return node.kind() == "prim::Uninitialized" or any(
        may_be_unset(list(block.outputs())[index])
        for block in node.blocks()
        if node.kind() == "prim::If"
        and all(inner.kind() != "prim::RaiseException" for inner in block.nodes())
    )


class Steps:
    """A method's top-level nodes other than constants. Cut ``i`` lies before step ``i``."""

    def __init__(self, frozen: FrozenModule, inputs: Sequence[Value]) -> None:
        self._frozen = frozen  # Keeps the nodes, and the classes that they use, alive.
        (graph,) = frozen.graphs
        self.nodes = [node for node in graph.nodes() if node.kind() not in _CONSTANTS]
        last_use = {
            value.unique(): index
            for index, node in enumerate([*self.nodes, graph.return_node()])
            for value in reads(node)
        }
        #: The values that cross each cut, including skip connections.
        self.crossing: list[list[Value]] = [list(inputs)]
        for index, node in enumerate(self.nodes):
            alive = [*self.crossing[-1], *node.outputs()]
            self.crossing.append([v for v in alive if last_use.get(v.unique(), -1) > index])
        self.crossing[-1] = list(graph.outputs())

    def function(self, begin: int, end: int) -> Any:
        """A function that takes the values crossing cut ``begin``, and returns those crossing
        ``end`` as a tuple."""
        graph: Graph = torch._C.Graph()
        copies = {}
        for index, value in enumerate(self.crossing[begin]):
            copy = copies[value.unique()] = graph.addInput(f"value_{index}")
            is_tensor = value.type().kind() == "TensorType"
            copy.setType(torch._C.TensorType.get() if is_tensor else value.type())

        def copy_of(value: Value) -> Any:
            if value.unique() not in copies:
                constant = graph.prependNode(graph.createClone(value.node(), copy_of))
                copies[value.unique()] = constant.output()
            return copies[value.unique()]

        for node in self.nodes[begin:end]:
            clone = graph.appendNode(graph.createClone(node, copy_of))
            copies.update(zip((v.unique() for v in node.outputs()), clone.outputs(), strict=True))
        results = list(map(copy_of, self.crossing[end]))
        together = graph.appendNode(graph.create("prim::TupleConstruct", results, 1)).output()
        together.setType(torch._C.TupleType([value.type() for value in results]))
        graph.registerOutput(together)
        return torch._C._create_function_from_graph("forward", graph)
