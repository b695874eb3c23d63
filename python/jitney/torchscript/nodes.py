"""Helpers for the nodes and values of torch's graphs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# torch's type stubs cover too little of these classes.
Graph = Any
Node = Any
Value = Any

#: What :func:`constant` returns for a value that is computed at run time.
NOT_CONSTANT = object()


def walk(block: Any) -> Iterator[Node]:
    """The nodes of a graph or block, including nested blocks. The caller may destroy each one."""
    for node in list(block.nodes()):
        for inner in node.blocks():
            yield from walk(inner)
        yield node


def constant(value: Value) -> Any:
    return value.toIValue() if value.node().kind() == "prim::Constant" else NOT_CONSTANT


def storage_of(tensor: Tensor) -> int:
    """An identifier that is equal for all views of one tensor."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def insert(graph: Graph, kind: str, *arguments: Any) -> Value:
    """Adds a node at the graph's insert point. Arguments that are not values become constants."""
    values = [a if isinstance(a, torch._C.Value) else graph.insertConstant(a) for a in arguments]
    return graph.insertNode(graph.create(kind, values)).output()


def replace_with_constant(graph: Graph, value: Value, data: Any) -> None:
    with graph.insert_point_guard(next(iter(graph.nodes()), graph.return_node())):
        value.replaceAllUsesWith(graph.insertConstant(data))
