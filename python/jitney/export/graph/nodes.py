"""Nodes, and the graphs that hold them."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

import onnx
import torch

from jitney.export.graph.dtypes import tensor_proto
from jitney.export.graph.value import Value


@dataclass
class Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    domain: str = ""
    name: str = ""


@dataclass
class Scope:
    """The main graph, a branch or a loop's body."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    #: Ones, each from a node that fails on inputs to refuse. An output depends on them, so that
    #: no optimiser drops them.
    checks: list[Value] = field(default_factory=list)
    #: The outputs of nodes that need not be added twice.
    made: ChainMap[Any, Any] = field(default_factory=ChainMap)
    #: The numbers that a branch or a check has settled, by name.
    facts: ChainMap[str, Any] = field(default_factory=ChainMap)

    def child(self) -> Scope:
        return Scope(made=self.made.new_child(), facts=self.facts.new_child())


def attribute_proto(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, torch.Tensor):
        value = tensor_proto("", value)
    empty = isinstance(value, list | tuple) and not value
    return onnx.helper.make_attribute(
        name, value, attr_type=onnx.AttributeProto.INTS if empty else None
    )
