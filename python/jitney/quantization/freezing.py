"""Brings a saved model to the form that is rewritten: weights as constants, batch norm folded,
and attention opened up into plain linear layers."""

import functools
from typing import Any

import torch
from torch import Tensor

from jitney.errors import Error
from jitney.quantization.aliasing import expose_aliases, inline_calls, remove_marks
from jitney.quantization.fused import DECOMPOSITIONS
from jitney.quantization.hooks import inline_root_hooks
from jitney.quantization.matching import Node, Value, constant, is_constant, storage_of, walk

_VIEWS = {"aten::t", "aten::transpose", "aten::permute", "aten::slice", "aten::select"}
_SPLITS = {"aten::chunk", "aten::split", "aten::split_with_sizes"}


def freeze(module: Any, methods: list[str], state: list[str]) -> tuple[Any, list[Any]]:
    """The frozen module, and the graph of each method. ``module`` is in eval mode, and is changed
    so that it cannot be called afterwards."""
    kept = [name for name in methods + state if name != "forward"]
    graphs = [module._c._get_method(name).graph for name in methods]
    for graph in graphs:  # First, since a method that calls `self.forward` runs no hooks.
        inline_calls(graph)
    if "forward" in methods:
        inline_root_hooks(module)
    for graph in graphs:
        inline_calls(graph)
        if not any(path.rpartition(".")[2] == "training" for path in state):
            _fix_eval_mode(graph)
        expose_aliases(graph)

    def once(module: Any) -> tuple[Any, list[Any]]:
        # Freezing would add the casts of an autocast block, which only torch's optimiser does.
        casts = torch._C._jit_set_autocast_mode(False)
        try:
            frozen = torch._C._freeze_module(module._c, kept)
        except RuntimeError as error:
            raise Error(f"torch cannot freeze this model: {error}".strip()) from error
        finally:
            torch._C._jit_set_autocast_mode(casts)
        graphs = [frozen._get_method(name).graph for name in methods]
        return torch.jit._recursive.wrap_cpp_module(frozen), graphs

    # torch leaves alone each attribute that its coarse alias analysis cannot clear, such as
    # attention's weights. The runtime knows which are really written; a second pass drops the rest.
    module, graphs = once(module)
    written = [functools.reduce(getattr, path.split("."), module) for path in state]
    shared = {storage_of(value) for value in written if isinstance(value, Tensor)}
    for graph in graphs:
        _inline_attributes(graph, module, shared)
    module, graphs = once(module)
    for graph in graphs:
        _open_attention(graph)
        _fold_views(graph)
        torch._C._jit_pass_constant_propagation(graph)
        torch._C._jit_pass_optimize_frozen_graph(graph, True)
        torch._C._jit_pass_dce(graph)
        remove_marks(graph)
    return module, graphs


def freeze_method(module: Any, path: str) -> tuple[Any, Any]:
    """As :func:`freeze`, for one method without state, which may be ``encoder.forward``."""
    *owners, name = path.split(".")
    frozen, (graph,) = freeze(functools.reduce(getattr, owners, module), [name], [])
    return frozen, graph


def _fix_eval_mode(graph: Any) -> None:
    for node in graph.findAllNodes("prim::GetAttr"):
        if node.s("name") == "training" and node.output().type().kind() == "BoolType":
            with graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(graph.insertConstant(False))


def _replace(graph: Any, node: Node, tensors: Any) -> None:
    with graph.insert_point_guard(node):
        for output, tensor in zip(node.outputs(), tensors, strict=True):
            output.replaceAllUsesWith(graph.insertConstant(tensor.detach()))


def _inline_attributes(graph: Any, module: Any, written: set[int]) -> None:
    known = {next(graph.inputs()).unique(): module}
    for node in walk(graph):
        if node.kind() != "prim::GetAttr" or node.input().unique() not in known:
            continue
        value = getattr(known[node.input().unique()], node.s("name"), None)
        if isinstance(value, torch.jit.ScriptModule):
            known[node.output().unique()] = value
        elif isinstance(value, Tensor) and storage_of(value) not in written:
            _replace(graph, node, [value])


def _open_attention(graph: Any) -> None:
    for node in walk(graph):
        if node.kind() not in DECOMPOSITIONS:
            continue
        callee = torch.jit.script(DECOMPOSITIONS[node.kind()]).inlined_graph
        torch._C._jit_pass_lower_all_tuples(callee)
        with graph.insert_point_guard(node):
            outputs = graph.insertGraph(callee, list(node.inputs()))
            # The operator's weights are typed as a tensor. A graph that asks for them relies on it.
            if len(outputs) == 2 and constant(node.namedInput("need_weights")) is True:
                outputs[1] = graph.insert("aten::_unwrap_optional", [outputs[1]])
        for old, new in zip(node.outputs(), outputs, strict=True):
            old.replaceAllUsesWith(new)
        node.destroy()


def _fold_views(graph: Any) -> None:
    """Views of weights become constants too. torch's own folding fears a write through them."""
    for node in walk(graph):
        unpacks = node.kind() == "prim::ListUnpack"
        source = node.input().node() if unpacks else node
        if source.kind() not in (_SPLITS if unpacks else _VIEWS):
            continue
        tensor, *rest = map(constant, source.inputs())
        if not isinstance(tensor, Tensor):
            continue
        if unpacks and not is_constant(rest[0]) and rest[1] == 0:
            rest[0] = _split_sizes(source.inputsAt(1), len(tensor)) or rest[0]
        if all(map(is_constant, rest)):
            result = getattr(torch.ops.aten, source.kind().removeprefix("aten::"))(tensor, *rest)
            _replace(graph, node, result if unpacks else [result])


def _split_sizes(sizes: Value, total: int) -> list[int] | None:
    """Attention splits by ``[E, 2 * E]``, where E comes from the input. Multiples of one unknown
    must still add up to ``total``."""
    if sizes.node().kind() != "prim::ListConstruct":
        return None
    unknowns, factors = zip(*map(_as_multiple, sizes.node().inputs()), strict=True)
    if len(set(unknowns)) != 1 or total % sum(factors):
        return None
    return [total // sum(factors) * factor for factor in factors]


def _as_multiple(value: Value) -> tuple[int, int]:
    node = value.node()
    if node.kind() in ("aten::Int", "prim::NumToTensor"):
        return _as_multiple(node.input())
    if node.kind() == "aten::mul" and is_constant(factor := constant(node.inputsAt(1))):
        unknown, inner = _as_multiple(node.inputsAt(0))
        if factor == int(factor) > 0:
            return unknown, inner * int(factor)
    return value.unique(), 1
