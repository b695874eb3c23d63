"""Runs the .jitney files that ``jitney compile`` writes. It needs only NumPy."""

import json
import operator
import os
import threading
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitney_engine import _engine

__all__ = ["Error", "InputError", "LoadError", "Model", "Port", "load"]


class Error(Exception):
    """The base of this package's errors."""


class LoadError(Error):
    """The file is missing, damaged, of another format, or too new."""


class InputError(Error, ValueError):
    """The inputs do not fit the model, or the model refuses them."""


# By their codes in <jitney/engine.h>.
_ERRORS = {1: LoadError, 2: InputError, 3: InputError}
_DTYPES = {0: "uint8", 4: "int64", 6: "float32", 7: "float64", 11: "bool"}
_engine.configure(
    lambda status, message: _ERRORS.get(status, Error)(message),
    np.empty,
    [np.dtype(_DTYPES.get(code, "void")) for code in range(max(_DTYPES) + 1)],
)


class Port(NamedTuple):
    """An input or an output. A number has the shape ``()``."""

    name: str
    dtype: np.dtype
    #: A string names a free dimension. ``None`` if the rank varies.
    shape: tuple[int | str, ...] | None


class Model:
    """A model with its own state, from :func:`load`. Calls from several threads run in turn."""

    def __init__(self, model: object, threads: int) -> None:
        self._model, self._threads = model, threads
        self._stream, self._lock = _engine.new_stream(model, threads), threading.Lock()
        inputs, outputs, state, interface = _engine.describe(model)
        self.inputs = tuple(_port(*port) for port in inputs)
        self.outputs = tuple(_port(*port) for port in outputs)
        #: The attributes that calls change.
        self.state = state
        try:
            described = json.loads(interface)
            self._result = _builder(described["result"], [y.name for y in self.outputs])
            self._defaults = {a["name"]: a.get("default") for a in described["arguments"]}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise LoadError(
                "its interface does not fit its graph; compile the model again"
            ) from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes :attr:`inputs` by position or by name. Returns what the original does, with arrays
        for its tensors."""
        return self._result(self._run(args, kwargs))

    def infer(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Takes and returns arrays under the names of :attr:`inputs` and :attr:`outputs`."""
        return {y.name: x for y, x in zip(self.outputs, self._run((), inputs), strict=True)}

    def stream(self, threads: int | None = None) -> "Model":
        """Returns a model that shares the weights, starts from the saved state, and can run at the
        same time as this one."""
        return Model(self._model, self._threads if threads is None else threads)

    def reset(self) -> None:
        """Restores the saved state."""
        with self._lock:
            _engine.reset(self._stream)

    def check(self) -> None:
        """Runs the file's generated input here, and raises unless that gives torch's answer."""
        _engine.check(self._model)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[np.ndarray]:
        if kwargs or len(args) != len(self.inputs):
            names = [x.name for x in self.inputs[len(args) :]]
            given = {n: x for n in names if (x := self._defaults.get(n)) is not None} | dict(kwargs)
            if len(args) > len(self.inputs) or set(given) != set(names):
                raise InputError(
                    f"the model takes {[x.name for x in self.inputs]}, and got {len(args)} by "
                    f"position and {list(kwargs)} by name"
                )
            args += tuple(given[name] for name in names)
        with self._lock:
            outputs = _engine.run(self._stream, args)
            if outputs is None:
                outputs = _engine.run(self._stream, tuple(map(_as_array, args, self.inputs)))
        if outputs is None:
            raise InputError("an input has over 8 dimensions, or a size of 2**31 or more")
        return outputs


def load(source: str | os.PathLike[str] | bytes, threads: int | None = None) -> Model:
    """Loads a ``.jitney`` file from its path, or from its bytes. Raises :class:`LoadError`.

    Args:
        threads: For each call. By default, every core that the process may use.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        model = _engine.load(bytes(source), True)
    else:
        try:
            model = _engine.load(os.fsencode(source), False)
        except LoadError as error:
            raise LoadError(f"cannot load '{os.fspath(source)}': {error}") from None
    return Model(model, _engine.usable_cores() if threads is None else threads)


def _port(name: str, code: int, sizes: tuple[int, ...] | None, names: tuple[str, ...]) -> Port:
    shape = tuple(n if n >= 0 else free for n, free in zip(sizes or (), names, strict=True))
    return Port(name, np.dtype(_DTYPES[code]), None if sizes is None else shape)


def _as_array(value: Any, port: Port) -> np.ndarray:
    """Python's numbers and lists take the port's dtype. An array must have it already."""
    try:
        array = np.asarray(value)
        kinds = {"f": "fiu", "i": "i", "u": "i", "b": "b"}[port.dtype.kind]
        if not hasattr(value, "dtype") and array.dtype.kind in kinds:
            array = np.asarray(value, port.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"input '{port.name}' is not an array of {port.dtype}: {error}") from None
    if array.dtype.newbyteorder("=") != port.dtype:
        raise InputError(f"input '{port.name}' is {array.dtype}, expected {port.dtype}; convert it")
    return np.require(array, port.dtype, ["C", "A"])


def _builder(template: Any, names: list[str]) -> Callable[[list[np.ndarray]], Any]:
    """A function that makes a part of the original's result from the outputs."""
    if not isinstance(template, dict):
        return lambda _: template
    if "output" in template:
        array = operator.itemgetter(names.index(template["output"]))
        return array if template["type"] == "Tensor" else lambda outputs: array(outputs).tolist()
    if "dict" in template:
        members = {key: _builder(member, names) for key, member in template["dict"]}
        return lambda outputs: {key: build(outputs) for key, build in members.items()}
    make: Any = list if "list" in template else tuple
    items = [_builder(item, names) for item in template[make.__name__]]
    if "fields" in template:
        make = namedtuple(template["name"].rpartition(".")[2], template["fields"])._make  # type: ignore[attr-defined]
    return lambda outputs: make(build(outputs) for build in items)
