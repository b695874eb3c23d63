"""Rewrites deeply nested ``If`` nodes, as from a long ``elif`` chain, into a series of shallow
ones.

Protobuf reads at most 100 nested messages, and each subgraph takes three. So the nodes of a deep
branch move out to the enclosing graph. Each group of consecutive nodes goes inside an ``If`` of its
own, whose condition says whether the branch is taken. A skipped group produces empty placeholders,
which only other skipped groups read.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.nodes import Node, Scope
from jitney.export.graph.value import Value

# Protobuf would take 30, but the time that ONNX Runtime needs to load a file grows with the depth.
_MAX_DEPTH = 10


def flattened(g: Builder, scope: Scope, depth: int = 0) -> Scope:
    """Returns an equivalent scope with less nesting. ``depth`` counts the graphs around the
    scope."""
    nodes: list[Node] = []
    for node in scope.nodes:
        for part in _hoisted(g, node, None, depth) if _too_deep(node, depth) else [node]:
            inner = {key: flattened(g, body, depth + 1) for key, body in _bodies(part).items()}
            nodes.append(replace(part, attributes=part.attributes | inner) if inner else part)
    return replace(scope, nodes=nodes)


def _bodies(node: Node) -> dict[str, Scope]:
    return {key: value for key, value in node.attributes.items() if isinstance(value, Scope)}


def _height(node: Node) -> int:
    """The number of graphs that are nested in a node."""
    heights = (1 + max(map(_height, body.nodes), default=0) for body in _bodies(node).values())
    return max(heights, default=0)


def _too_deep(node: Node, depth: int) -> bool:
    """Whether the node is an ``If`` that nests too deeply, and contains an ``If`` to move out."""
    nests = any(inner.op == "If" for body in _bodies(node).values() for inner in body.nodes)
    return node.op == "If" and nests and depth + _height(node) > _MAX_DEPTH


def _hoisted(g: Builder, node: Node, reached: str | None, depth: int) -> Iterator[Node]:
    """The nodes that replace an ``If``. ``reached`` names the condition under which it runs."""
    for key, branch in _bodies(node).items():
        taken = node.inputs[0]
        if key == "else_branch":
            yield Node("Not", [taken], [taken := g.new_name()], {})
        if reached is not None:
            yield Node("And", [reached, taken], [taken := g.new_name()], {})

        for deep, run in itertools.groupby(
            branch.nodes, lambda inner: inner.op == "If" and depth + 1 + _height(inner) > _MAX_DEPTH
        ):
            if deep:
                for inner in run:
                    yield from _hoisted(g, inner, taken, depth)
            else:
                yield _guarded(g, list(run), taken)
    choice = {key: Scope(outputs=branch.outputs) for key, branch in _bodies(node).items()}
    yield replace(node, attributes=choice)


def _guarded(g: Builder, nodes: list[Node], condition: str) -> Node:
    """An ``If`` that has the outputs of ``nodes``, and runs them only if the condition holds."""
    values = [g.variables[name] for node in nodes for name in node.outputs]
    names = {x.name: g.variable(x.dtype, x.shape, x.sequence).name for x in values}
    with g.within(Scope()) as skipped:
        skipped.outputs = [_placeholder(g, value) for value in values]
    branches = {
        "then_branch": _renamed(Scope(nodes, outputs=values), names),
        "else_branch": skipped,
    }
    return Node("If", [condition], list(names), branches)


def _placeholder(g: Builder, value: Value) -> Value:
    if value.sequence:
        return g.sequence([], value.dtype, value.shape or ())
    # A condition may have any rank, so a size of 1 stays.
    shape = [int(dim == 1) for dim in value.shape or ()]
    return g.constant(torch.zeros(shape, dtype=value.dtype))


def _renamed(scope: Scope, names: Mapping[str, str]) -> Scope:
    def rename(node: Node) -> Node:
        return replace(
            node,
            inputs=[names.get(name, name) for name in node.inputs],
            outputs=[names.get(name, name) for name in node.outputs],
            attributes=node.attributes | {k: _renamed(v, names) for k, v in _bodies(node).items()},
        )

    outputs = [replace(value, name=names.get(value.name, value.name)) for value in scope.outputs]
    return replace(scope, nodes=list(map(rename, scope.nodes)), outputs=outputs)
