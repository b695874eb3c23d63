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
    #: Values of 1, each from a node that fails on the inputs to refuse. An output depends on them,
    #: so that no optimiser removes them.
    checks: list[Value] = field(default_factory=list)
    #: The outputs of earlier nodes, so that an identical node is not added twice.
    cache: ChainMap[Any, Any] = field(default_factory=ChainMap)
    #: The scalars whose value a branch or a check has fixed, by name.
    facts: ChainMap[str, Any] = field(default_factory=ChainMap)

    def child(self) -> Scope:
        return Scope(cache=self.cache.new_child(), facts=self.facts.new_child())


def attribute_proto(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, torch.Tensor):
        value = tensor_proto("", value)
    empty = isinstance(value, list | tuple) and not value
    return onnx.helper.make_attribute(
        name, value, attr_type=onnx.AttributeProto.INTS if empty else None
    )
