"""Shows torch's passes the aliases that operators' schemas leave out.

In eval mode ``dropout`` returns its input, though its schema promises a new tensor. torch would
then take a write to the result for dead code, or fold the input into a constant that every call
writes to.
"""

from typing import Any

import torch

from jitney.errors import Error
from jitney.quantization.matching import Node, constant, walk

_CALLS = ("prim::CallFunction", "prim::CallMethod")
_DROPOUTS = {
    f"aten::{name}{suffix}"
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    for suffix in ("", "_")
}
#: These, too, may return their input or a view of it.
_HIDE_AN_ALIAS = _DROPOUTS | {
    f"aten::{name}"
    for name in (
        *("type_as", "atleast_1d", "atleast_2d", "atleast_3d", "meshgrid", "einsum"),
        *("broadcast_tensors", "sum_to_size", "to_dense", "cartesian_prod", "conj_physical"),
        *("dequantize", "_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),
    )
}

# torch assumes that this operator may write to its argument and keep it. It never runs.
_MARK = "jitney_freezing::may_be_shared"
_library = torch.library.Library("jitney_freezing", "DEF")
for _overload, _type in {"one": "Tensor", "many": "Tensor[]"}.items():
    _library.define(f"may_be_shared.{_overload}({_type} x) -> ()", alias_analysis="CONSERVATIVE")


def inline_calls(graph: Any) -> None:
    """Inlines the callees as they are. torch would optimize each first, and lose such writes."""
    with torch.jit.optimized_execution(False):
        calls: set[int] = set()
        while calls != (calls := {n.output().unique() for n in walk(graph) if n.kind() in _CALLS}):
            torch._C._jit_pass_inline(graph)


def expose_aliases(graph: Any) -> None:
    """Removes the dropouts that do nothing, and marks the other operators whose result may be
    written to. Takes an inlined graph, before any pass that reasons about writes."""
    for node in walk(graph):
        if node.kind() in _HIDE_AN_ALIAS:
            _mark(graph, node)
    # This pass also removes dead code, hence the marks around it.
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    _unmark(graph)
    for node in walk(graph):
        if node.kind() in _DROPOUTS and 0 in map(constant, list(node.inputs())[1:]):
            node.output().replaceAllUsesWith(node.inputsAt(0))
            node.destroy()
    # A mark counts as a write, so a chain of such operators is marked from its end.
    left = [node for node in walk(graph) if node.kind() in _HIDE_AN_ALIAS]
    while left and (written := _with_written_results(graph, left)):
        for node in written:
            _mark(graph, node)
        left = [node for node in left if node not in written]


def remove_marks(graph: Any) -> None:
    """Call it after the last pass. Raises if a write would be lost when torch loads the graph."""
    if not graph.findAllNodes(_MARK):
        return
    torch._C._jit_pass_dce_graph(graph)  # As on loading, this removes writes that nothing reads.
    writes = _count_writes(graph)
    _unmark(graph)
    torch._C._jit_pass_dce_graph(graph)
    if _count_writes(graph) < writes:
        raise Error(
            "the model writes in place to the result of an operator such as type_as, which may be "
            "that operator's input, and torch would drop the write from a frozen graph; write to "
            "the input itself"
        )


def _mark(graph: Any, node: Node) -> None:
    for value in (node.inputsAt(int(node.kind() == "aten::einsum")), node.output()):
        graph.create(_MARK, [value], 0).insertAfter(node)


def _unmark(graph: Any) -> None:
    for node in graph.findAllNodes(_MARK):
        node.destroy()


def _with_written_results(graph: Any, nodes: list[Node]) -> list[Node]:
    aliases = graph.alias_db()
    return [node for node in nodes if aliases.has_writers(node.output())]


def _count_writes(graph: Any) -> int:
    return sum(node.kind().endswith("_") and not node.kind().endswith("__") for node in walk(graph))
