"""Copies TorchScript graphs into plain Python objects, which are much faster to walk than
torch's."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch

from jitney._native import native


class Variable:
    """Identifies a value in a graph."""


@dataclass(eq=False)
class Block:
    inputs: list[Variable]
    nodes: list[Node]
    outputs: list[Variable]

    @property
    def depth(self) -> int:
        """How many levels of blocks are nested in it."""
        blocks, depth = [self], 0
        while blocks := [inner for block in blocks for n in block.nodes for inner in n.blocks]:
            depth += 1
        return depth

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()


@dataclass(eq=False)
class Node:
    kind: str
    inputs: list[Variable]
    outputs: list[Variable]
    blocks: list[Block]
    raw: Any
    graph: Any  # Owns `raw`.
    #: The variables that nothing reads afterwards.
    last_uses: list[Variable] = field(default_factory=list)

    @functools.cached_property
    def operator(self) -> Any:
        """The overload in ``torch.ops`` that the node calls, or None."""
        match = re.match(r"(\w+)::(\w+)(?:\.(\w+))?\(", self.raw.schema())
        if match is None:
            return None
        return getattr(getattr(getattr(torch.ops, match[1]), match[2]), match[3] or "default")

    @functools.cached_property
    def source(self) -> tuple[str, int, str] | None:
        """The file, the line's number and its text, if the model's file has them."""
        text = self.raw.sourceRange()
        # A trace records the whole stack, innermost first.
        if frames := re.findall(r"^(.*)\((\d+)\): \S+$", text, re.MULTILINE):
            own = [frame for frame in frames if "/torch/" not in frame[0]]
            file, line = (
                own[0] if own and "/torch/jit/" in text.partition(own[0][0])[2] else frames[0]
            )
            return file, int(line), ""
        match = re.search(r'File "(.*)", line (\d+)', text)
        marked = re.search(r"(.*)\n.*<--- HERE", text)
        # Code that jitney wrote for an FX graph names the user's line in a comment.
        if marked and (origin := re.search(r"  # from (.*):(\d+)$", marked[1])):
            return origin[1], int(origin[2]), ""
        return match and (match[1], int(match[2]), marked[1].strip() if marked else "")

    def location(self) -> str:
        """The operator and its source line, such as ``aten::sort (model.py:12)``."""
        if self.source is None:
            return self.kind
        return f"{self.kind} ({PurePath(self.source[0]).name}:{self.source[1]})"


def parse(graph: Any) -> Block:
    """Copies a graph, with every call inlined except those through a module interface."""
    graph = graph.copy()
    native.inline_calls(graph)
    variables: dict[int, Variable] = {}

    def named(values: Any) -> list[Variable]:
        return [variables.setdefault(value.unique(), Variable()) for value in values]

    def parse_node(raw: Any) -> Node:
        blocks = [parse_block(block) for block in raw.blocks()]
        if raw.hasAttribute("Subgraph"):
            blocks = [parse(raw.g("Subgraph"))]
        return Node(raw.kind(), named(raw.inputs()), named(raw.outputs()), blocks, raw, graph)

    def parse_block(raw: Any) -> Block:
        block = Block(named(raw.inputs()), list(map(parse_node, raw.nodes())), named(raw.outputs()))
        own = {variable for node in block.nodes for variable in node.outputs}
        own.difference_update(block.outputs)
        for node in reversed(block.nodes):
            node.last_uses = list(own.intersection([*_reads(node), *node.outputs]))
            own.difference_update(node.last_uses)
        return block

    return parse_block(graph)


def _reads(node: Node) -> Iterator[Variable]:
    yield from node.inputs
    for block in node.blocks:
        yield from block.outputs
        for inner in block.nodes:
            yield from _reads(inner)
