"""Finds what an FX graph of ATen operators writes to."""

from typing import Any

import torch

from jitney.common.nested import leaves


def trains(node: Any) -> bool:
    names = [argument.name for argument in node.target._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    if given.get("training") is True:
        return given.get("running_mean") is not None
    return given.get("train") is True and bool(given.get("p", given.get("dropout")))


def written_placeholders(graph: torch.fx.Graph) -> set[Any]:
    """The placeholders that the graph may write to, through views too."""
    sources: dict[Any, set[Any]] = {}
    written: set[Any] = set()
    for node in graph.nodes:
        sources[node] = {node} if node.op == "placeholder" else set()
        schema = getattr(node.target, "_schema", None)
        for index, argument in enumerate(schema.arguments if schema else ()):
            given = node.args[index] if index < len(node.args) else node.kwargs.get(argument.name)
            reached = set().union(*(sources.get(leaf, ()) for leaf in leaves(given)))
            if argument.alias_info is not None:
                sources[node] |= reached
            writes = argument.alias_info is not None and argument.alias_info.is_write
            if writes or (argument.name.startswith("running_") and trains(node)):
                written |= reached
        if schema is None and node.op == "call_function":
            reached = set().union(*(sources[source] for source in node.all_input_nodes))
            sources[node] |= reached
            # If a subgraph, such as a `no_grad` block, writes anything, count all its inputs.
            for inner in node.all_input_nodes:
                body: Any = getattr(graph.owning_module, str(inner.target), None)
                if (
                    inner.op == "get_attr"
                    and hasattr(body, "graph")
                    and written_placeholders(body.graph)
                ):
                    written |= reached
    return written
