"""Finds where a module's Python code reads data, which a trace records as a constant."""

import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These methods pass a tensor's values to Python.
_VALUE_READS = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__", "__array__"}
    | {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__dlpack__"}
)
# These pass a size to Python, which depends on the data after an operator such as nonzero.
_SIZE_READS = frozenset({"__len__", "__iter__", "unbind"})
# While tracing, these return sizes as tensors. `__get__` is the property `shape`.
_SIZE_QUERIES = frozenset({"size", "numel", "nelement", "__get__"})


def first_data_read(trace: Callable[[], Any], sources: Iterable[Tensor]) -> str | None:
    """The source line where ``trace()`` first reads values derived from ``sources``, if any."""
    flow = _DataFlow(sources)
    with flow, _Reads(flow) as reads:
        trace()
    return reads.first


def _storages(values: Any) -> set[StorageWeakRef]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return {StorageWeakRef(x.untyped_storage()) for x in tensors if x.layout == torch.strided}


class _DataFlow(TorchDispatchMode):
    """Tracks which storages hold data derived from the sources, through views and writes too."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.data = _storages(list(sources))
        self.sized_by_data: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        given, made = _storages((args, kwargs)), _storages(result)
        takes_only_sizes = name.startswith("new_") or name.endswith("_like")
        if given & self.data and not takes_only_sizes:
            self.data |= made
        selectors = given if name != "index" else _storages(_masks_among(args[1]))
        selects = torch.Tag.dynamic_output_shape in func.tags and selectors & self.data
        if selects or given & self.sized_by_data:
            self.sized_by_data |= made
        return result


def _masks_among(indices: Iterable[Tensor | None]) -> list[Tensor]:
    return [x for x in indices if x is not None and x.dtype in (torch.bool, torch.uint8)]


class _Reads(TorchFunctionMode):
    def __init__(self, flow: _DataFlow) -> None:
        super().__init__()
        self._flow = flow
        self.first: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, given, flow = getattr(func, "__name__", ""), _storages(args), self._flow
        sized_by_data = bool(given & flow.sized_by_data)
        if name in _SIZE_QUERIES and sized_by_data:
            flow.data |= _storages(tuple(result) if isinstance(result, torch.Size) else result)
        if (name in _VALUE_READS and given & flow.data) or (name in _SIZE_READS and sized_by_data):
            self.first = self.first or f"{name} at {_users_line()}"
        return result


def _users_line() -> str:
    own = (str(Path(torch.__file__).parent), __file__)
    frame = next(f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(own))
    return f"{frame.filename}:{frame.lineno}"
