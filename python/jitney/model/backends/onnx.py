"""ONNX files, run by ONNX Runtime's Python package."""

import itertools
import math
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError

from jitney._native import thread_budget
from jitney.errors import LoadError
from jitney.model.formats.interface import KEY
from jitney.model.signature import ValueSpec

_CUDA = "CUDAExecutionProvider"
_FATAL = 4  # Failures come back as exceptions, and need no log line as well.
#: An exported graph refuses an input by failing in a node whose name is this prefix and the reason.
REFUSAL = "refused: "
#: Ends such a name if the node tests each element alone. A batch then passes only if every one of
#: its samples would, so the test does not prevent batching.
PER_ELEMENT = " per element"
# For each operator, the inputs whose values choose a path or the size of a result.
_STEERING_INPUTS = {
    **dict.fromkeys(("If", "NonZero", "Unique", "ConstantOfShape"), slice(1)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "SequenceAt"), slice(1, 2)),
    **dict.fromkeys(("Resize", "Slice", "Split", "SplitToSequence", "Tile", "TopK"), slice(1, 5)),
    **dict.fromkeys(("NonMaxSuppression", "Range"), slice(None)),
    "Loop": slice(2),
}
_run_options: ContextVar[Any] = ContextVar("run_options", default=None)
_profiling: ContextVar[tuple[Path, list[Any]] | None] = ContextVar("profiling", default=None)


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise LoadError(
            "ONNX Runtime is not installed; run `pip install onnxruntime`, or "
            "`pip install onnxruntime-gpu` for a GPU"
        ) from None
    return onnxruntime


@contextmanager
def time_limit(seconds: float) -> Iterator[Any]:
    """Calls on this thread fail once the time is up. What it yields then has ``terminate``."""
    options = import_onnxruntime().RunOptions()
    timer, token = (
        threading.Timer(seconds, setattr, (options, "terminate", True)),
        _run_options.set(options),
    )
    timer.start()
    try:
        yield options
    finally:
        timer.cancel()
        _run_options.reset(token)


@contextmanager
def profiled_sessions(folder: Path) -> Iterator[list[Any]]:
    """Sessions that this thread opens meanwhile join the list, and write profiles in ``folder``."""
    sessions: list[Any] = []
    token = _profiling.set((folder, sessions))
    try:
        yield sessions
    finally:
        _profiling.reset(token)


def open_session(model: str | bytes, device: str = "cpu", threads: int | None = None) -> Any:
    """Takes a path, or a serialised model."""
    runtime = import_onnxruntime()
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", device)
    if match is None:
        raise LoadError(f"the device '{device}' is not one that ONNX files run on; use cpu or cuda")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device != "cpu":
        if _CUDA not in runtime.get_available_providers():
            raise LoadError(
                f"the device '{device}' needs ONNX Runtime's CUDA provider, which is missing; "
                "replace onnxruntime with onnxruntime-gpu (jitney's extra [gpu]), or use 'cpu'"
            )
        providers.insert(0, (_CUDA, {"device_id": int(match[1] or 0)}))
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads or min(torch.get_num_threads(), thread_budget())
    options.log_severity_level = _FATAL
    if profiling := _profiling.get():
        options.enable_profiling, options.profile_file_prefix = True, str(profiling[0] / "profile")
    try:
        session = runtime.InferenceSession(model, options, providers, enable_fallback=0)
    except Exception as error:
        raise LoadError(f"ONNX Runtime {runtime.__version__} refuses it: {error}") from None
    # It takes the CPU in silence if the provider's libraries do not load.
    if device != "cpu" and _CUDA not in session.get_providers():
        raise LoadError(
            "ONNX Runtime's CUDA provider did not start; check the driver and that CUDA and cuDNN "
            "match onnxruntime-gpu, or use 'cpu'"
        )
    if profiling:
        profiling[1].append(session)
    return session


class OnnxProgram:
    def __init__(self, path: Path, device: str, threads: int | None) -> None:
        try:
            model = onnx.load(path, "protobuf", load_external_data=False)
        except DecodeError:
            raise LoadError("the file is damaged; copy or download it again") from None
        graph = model.graph
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        # In jitney's files these are arguments with a default. In others they are mostly weights.
        defaults = {tensor.name for tensor in graph.initializer}
        inputs = [x for x in graph.input if x.name not in defaults or KEY in self.metadata]
        self.inputs = [_describe(value, value.name in defaults) for value in inputs]
        self.outputs = [_describe(value, False) for value in graph.output]
        self.warnings: list[str] = []
        nodes = [node for part in (graph, *model.functions) for node in _nested_nodes(part.node)]
        self.operators = sorted({f"{node.domain or 'onnx'}::{node.op_type}" for node in nodes})
        graphs = [graph, *(body for node in nodes for body in _subgraphs(node))]
        self.weight_bytes = sum(_bytes(tensor) for part in graphs for tensor in part.initializer)
        self.data_branch = _find_data_branch(
            model, {spec.name for spec in self.inputs if spec.shape != ()}
        )
        self._names = [spec.name for spec in self.inputs]
        self._text_shapes = {
            value.name: [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim]
            for value, spec in zip(inputs, self.inputs, strict=True)
            if spec.type != "Tensor"
        }
        del model, graph, graphs, nodes, inputs
        session = open_session(str(path), device, threads)
        # The session's own run() checks in Python what the runtime has checked already.
        self._run = getattr(session, "_sess", session).run
        self._output_names = [spec.name for spec in self.outputs]

    def run(self, values: list[Any]) -> list[Any]:
        feed = {}
        for name, value in zip(self._names, values, strict=True):
            if type(value) is list:
                feed[name] = self._texts(name, value)
            elif value is not None:
                try:
                    feed[name] = value.numpy()
                except (TypeError, RuntimeError):  # It is on a GPU, or a lazy negation.
                    feed[name] = value.numpy(force=True)
        outputs: list[Any] = self._run(self._output_names, feed, _run_options.get())
        for index, array in enumerate(outputs):
            outputs[index] = (
                array.ravel().tolist() if array.dtype.hasobject else torch.from_numpy(array)
            )
        return outputs

    def _texts(self, name: str, texts: list[str]) -> np.ndarray:
        """Text travels as a flat list, which fills the first free dimension."""
        shape = self._text_shapes[name]
        free = shape.index(-1) if -1 in shape else None
        fitted = [1 if size < 0 and axis != free else size for axis, size in enumerate(shape)]
        return np.array(texts, object).reshape(fitted if shape or len(texts) == 1 else -1)


def _describe(value: onnx.ValueInfoProto, optional: bool) -> ValueSpec:
    name, tensor = value.name, value.type.tensor_type
    if tensor.elem_type == onnx.TensorProto.STRING:
        return ValueSpec(name, "List[str]", None, (f"{name}_length",), optional)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    if dtype is None:
        raise LoadError(
            f"'{name}' is not a tensor of ordinary numbers or strings; export the model with plain "
            "tensors (for skl2onnx, with zipmap=False)"
        )
    if dtype.kind not in "biuf" or not hasattr(torch, dtype.name):
        raise LoadError(
            f"'{name}' is a tensor of {dtype.name}, which ONNX Runtime cannot exchange with "
            "Python; export the model with float32 inputs and outputs"
        )
    shape: list[int | str] = []
    for axis, dim in enumerate(tensor.shape.dim):
        # Some producers give one name, such as "dynamic", to dimensions that are not equal.
        named = dim.dim_param not in ("", "?", *shape)
        fixed = dim.HasField("dim_value") and dim.dim_value >= 0
        shape.append(dim.dim_value if fixed else dim.dim_param if named else f"{name}_dim{axis}")
    known = tuple(shape) if tensor.HasField("shape") else None
    return ValueSpec(name, "Tensor", dtype.name, known, optional)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    single = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return single + [graph for attribute in node.attribute for graph in attribute.graphs]


def _nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in _subgraphs(node):
            yield from _nested_nodes(body.node)


def _find_data_branch(model: onnx.ModelProto, data: set[str]) -> str:
    """The first node that the values of ``data``, and not just their sizes, may steer."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    try:
        _follow_data(model.graph.node, data, functions)
    except _DataBranch as found:
        return f"onnx::{found}"
    return ""


class _DataBranch(Exception):
    """Ends the search, and names the operator that data steers."""


_Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def _follow_data(nodes: Iterable[onnx.NodeProto], data: set[str], functions: _Functions) -> None:
    """Adds to ``data`` every value that is computed from it. Raises :class:`_DataBranch`."""
    for node in nodes:
        if node.name.startswith(REFUSAL) and node.name.endswith(PER_ELEMENT):
            continue
        if not data.isdisjoint(node.input[_STEERING_INPUTS.get(node.op_type, slice(0))]):
            raise _DataBranch(node.op_type)
        data.update(filter(None, itertools.compress(node.output, _reached(node, data, functions))))


def _reached(node: onnx.NodeProto, data: set[str], functions: _Functions) -> Sequence[bool]:
    """For each of a node's outputs, whether it is computed from ``data``."""
    given, bodies = [name in data for name in node.input], _subgraphs(node)

    def through(body: onnx.GraphProto, inputs: Iterable[bool]) -> list[bool]:
        inner = data | {value.name for value in itertools.compress(body.input, inputs)}
        _follow_data(body.node, inner, functions)
        return [value.name in inner for value in body.output]

    if node.op_type == "If" and bodies:
        return list(map(any, zip(*(through(body, []) for body in bodies), strict=False)))
    if node.op_type == "Loop" and bodies:
        # What one iteration computes from data is data in the next.
        carried = given[2:]
        while True:
            results = through(bodies[0], [False, False, *carried])
            if any(results[:1]):
                raise _DataBranch("Loop")
            wider = list(map(any, zip(carried, results[1:], strict=False)))
            if wider == carried:
                return [*carried, *results[1 + len(carried) :]]
            carried = wider

    captured = [any(through(body, itertools.repeat(True))) for body in bodies]
    if (key := (node.domain, node.op_type, node.overload)) in functions:
        function = functions[key]
        inner = set(itertools.compress(function.input, given))
        # Leaving the function out keeps a recursive one, which no runtime takes, from looping.
        _follow_data(function.node, inner, {k: f for k, f in functions.items() if k != key})
        if not bodies:
            return [name in inner for name in function.output]
    measures = node.op_type in ("Shape", "Size", "SequenceLength")
    reads = given[:1] if node.op_type == "CastLike" else given + captured
    return [any(reads) and not measures] * len(node.output)


def _bytes(tensor: onnx.TensorProto) -> int:
    nibbles = tensor.data_type in (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
    size = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return math.prod(tensor.dims) * size // (2 if nibbles else 1)
