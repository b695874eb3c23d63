"""``torch.compile(module, backend="jitney")``, which an entry point registers."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

from jitney._native import native
from jitney.common.modules import quiet_torchscript
from jitney.errors import InputError, ModelWarning
from jitney.model import Model, load
from jitney.model.formats.archives import save_module
from jitney.model.fx.effects import written_placeholders
from jitney.model.fx.modules import MemoryFile, script_module
from jitney.model.fx.statements import Statements, Unscriptable

# Modules of one class share a graph, and each has its own weights.
_MAX_WEIGHT_SETS = 256


def backend(
    graph: fx.GraphModule, example_inputs: list[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Leaves a graph to torch if it needs gradients, is not on the CPU, runs under autocast, writes
    to its inputs or returns views of them.

    Args:
        options: ``precision``, as for :func:`jitney.load`.
    """
    if unknown := set(options or ()) - {"precision"}:
        raise ValueError(f"jitney's backend has no option {min(unknown)!r}; it takes 'precision'")
    traced = _trace(graph, example_inputs) if _is_plain_inference(graph, example_inputs) else None
    if traced is None:
        return graph.forward
    placeholders = graph.graph.find_nodes(op="placeholder")
    is_weight = [
        isinstance(x, torch.nn.Parameter)
        or "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
        for node, x in zip(placeholders, example_inputs, strict=True)
    ]
    return _CompiledGraph(graph.forward, traced, is_weight, options or {})


def _is_plain_inference(graph: fx.GraphModule, inputs: list[Any]) -> bool:
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return (
        not torch.is_autocast_enabled("cpu")
        and all(type(x) in (torch.Tensor, torch.nn.Parameter, torch.SymInt, int) for x in inputs)
        and all(x.is_cpu and x.layout == torch.strided for x in values if torch.is_tensor(x))
        and not any(torch.is_tensor(x) and x.requires_grad for x in results)
        and (not switches or switches[-1].args[0] == torch.is_grad_enabled())
    )


def _trace(graph: fx.GraphModule, inputs: list[Any]) -> fx.GraphModule | None:
    """The graph in ATen operators, with its sizes as free as they were."""
    mode: Any = detect_fake_mode(inputs)
    fakes = [mode.from_tensor(x) if torch.is_tensor(x) else x for x in inputs]
    try:
        with mode, enable_python_dispatcher(), torch.no_grad():
            traced = make_fx(graph, pre_dispatch=True)(*fakes)
    except Exception as error:
        _warn_of_torch(f"it cannot be traced ({type(error).__name__}: {str(error)[:200]})")
        return None

    def storages(nodes: Sequence[fx.Node]) -> list[StorageWeakRef]:
        values = (node.meta.get("val") for node in nodes)
        return [StorageWeakRef(x.untyped_storage()) for x in values if torch.is_tensor(x)]

    given = set(storages(traced.graph.find_nodes(op="placeholder")))
    returned = storages(traced.graph.output_node().all_input_nodes)
    if len(set(returned)) < len(returned) or given & {
        *returned,
        *storages([*written_placeholders(traced.graph)]),
    }:
        return None
    return traced


@dataclass
class _Version:
    """One set of weights, at one time."""

    watch: "native.WeightWatch"
    model: Model | None = None
    #: The calls that torch makes before these values are compiled.
    patience: int = 0
    compilations: int = 0


class _CompiledGraph:
    """The engine packs the weights, so they are compiled in, and watched for changes."""

    def __init__(
        self,
        eager: Callable[..., Any],
        traced: fx.GraphModule,
        is_weight: list[bool],
        options: dict[str, Any],
    ) -> None:
        self._eager, self._traced, self._options = eager, traced, options
        self._weights = [i for i, fixed in enumerate(is_weight) if fixed]
        self._inputs = [i for i, fixed in enumerate(is_weight) if not fixed]
        results: Any = traced.graph.output_node().args[0]
        self._orders = [_memory_order(getattr(node, "meta", {}).get("val")) for node in results]
        self._versions: OrderedDict[int, _Version] = OrderedDict()
        self._lock = threading.Lock()
        self._is_scriptable = True

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            model = self._model_for(args) if self._is_scriptable else None
        if model is None:
            return self._eager(*args)
        try:
            results = model(*[args[i] for i in self._inputs])
        except InputError:
            return self._eager(*args)  # It raises the error that the caller's code expects.
        return tuple(map(_in_memory_order, results, self._orders))

    def _model_for(self, args: Sequence[Any]) -> Model | None:
        weights = [args[i] for i in self._weights]
        key = hash(tuple(map(id, weights)))
        version = self._versions.get(key)
        if version is None:
            for gone in [k for k, old in self._versions.items() if old.watch.has_expired()]:
                del self._versions[gone]
            if len(self._versions) >= _MAX_WEIGHT_SETS:
                return None
            version = self._versions[key] = _Version(native.WeightWatch(weights))
        elif version.watch.has_changed(weights):
            # Weights that keep changing, as between steps of training, are not worth compiling.
            version.model, version.patience = None, 4**version.compilations
        if version.model is None:
            version.patience -= 1
            if version.patience < 0:
                version.model = self._compile(args)
                version.compilations += 1
        return version.model

    def _compile(self, args: Sequence[Any]) -> Model | None:
        body, file = Statements(), MemoryFile()
        names = [f"input_{i}" for i in range(len(args))]
        kinds = ["Tensor" if torch.is_tensor(x) else "int" for x in args]
        parameters = [f"{names[i]}: {kinds[i]}" for i in self._inputs]
        for i in self._weights:
            names[i] = body.weight(f"weight_{i}", torch.nn.Parameter(args[i].detach(), False))
        try:
            body.add(f"return ({''.join(f'{x}, ' for x in body.run(self._traced, names))})")
            with quiet_torchscript():
                save_module(script_module(parameters, body), file.path)
        except Unscriptable as error:
            self._is_scriptable = False
            _warn_of_torch(str(error))
            return None
        return load(file.path, **self._options)


def _warn_of_torch(reason: str) -> None:
    warnings.warn(f"a graph stays with torch, since {reason}", ModelWarning, stacklevel=3)


def _memory_order(value: Any) -> tuple[list[int], list[int]] | None:
    """The permutation that makes a tensor contiguous, and its inverse. None if it needs none."""
    if not torch.is_tensor(value):
        return None
    order = torch._prims_common.compute_elementwise_output_logical_to_physical_perm(value)[0]
    return None if order == sorted(order) else (order, [order.index(i) for i in sorted(order)])


def _in_memory_order(value: Any, order: tuple[list[int], list[int]] | None) -> Any:
    """Code that follows the graph may take views that only torch's layout allows."""
    if order is not None:
        return value.permute(order[0]).contiguous().permute(order[1])
    return value.contiguous() if torch.is_tensor(value) else value
