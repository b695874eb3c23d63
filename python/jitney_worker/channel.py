"""The way to the server. runtime/serving/servables/runners/process.h describes the protocol."""

import functools
import json
import mmap
import os
import struct
import threading
from typing import Any

import numpy as np

_SOCKET, _MEMORY = 3, 4
_HEAD, _LENGTH = struct.Struct("=QQ"), struct.Struct("<I")
_ALIGNMENT = 64
# Up to this size, a second copy of an array takes less time than making a view of the memory.
_SMALL_BYTES = 8192
_DTYPES = {
    name: np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
#: NumPy has no bfloat16, so its bits travel under this dtype.
BFLOAT16 = np.dtype([("bfloat16", "u2")])
_DTYPES["bfloat16"], _NAMES[BFLOAT16] = BFLOAT16, "bfloat16"


def can_send(dtype: np.dtype) -> bool:
    return dtype in _NAMES or dtype.kind in "OSU"


def pack_strings(array: np.ndarray) -> bytes:
    """Each element's length in four bytes, and then its bytes."""
    parts = []
    for item in array.ravel().tolist():
        data = item if isinstance(item, bytes | bytearray) else str(item).encode()
        parts += [_LENGTH.pack(len(data)), data]
    return b"".join(parts)


def unpack_strings(data: Any, start: int, end: int) -> np.ndarray:
    strings = []
    while start < end:
        first = start + _LENGTH.size
        start = first + _LENGTH.unpack_from(data, start)[0]
        strings.append(bytes(data[first:start]))
    return np.array(strings, object)


class Channel:
    def __init__(self) -> None:
        self._memory = mmap.mmap(_MEMORY, 0)
        self._memory.madvise(mmap.MADV_DONTDUMP)
        os.set_inheritable(_SOCKET, False)
        os.close(_MEMORY)
        self._used = 0
        self._encode = json.JSONEncoder(
            ensure_ascii=False,
            check_circular=False,
            separators=(",", ":"),
            default=self._write_array,
        ).encode
        # A model's own threads may ask questions too, but only while the server waits for this
        # process. The main thread holds the lock at all other times.
        self._turn = threading.Lock()

    def receive(self) -> Any:
        head = os.read(_SOCKET, _HEAD.size)
        if len(head) < _HEAD.size:
            os._exit(0)
        offset, size = _HEAD.unpack(head)
        return json.loads(self._memory[offset : offset + size].decode(errors="replace"))

    def finish(self, answer: Any) -> Any:
        """Answers the server's order, and returns the next. Each :class:`Outgoing` in the answer is
        written to the shared memory. The requests of an order to execute have their inputs read."""
        with self._turn:
            self._send("done", answer)
            order, content = self.receive()
            for request in content if order == "execute" else ():
                request[0] = self._read_arrays(request[0])
            return order, content

    def ask(self, kind: str, question: Any) -> Any:
        """Returns the server's reply, with any ``outputs`` in it read."""
        with self._turn:
            self._send(kind, question)
            reply = self.receive()
            if isinstance(reply, dict) and "outputs" in reply:
                reply["outputs"] = self._read_arrays(reply["outputs"])
            return reply

    def _read_arrays(self, references: list[Any]) -> list[tuple[str, np.ndarray]]:
        """Copies them, since a model may keep its inputs, or write to them."""
        memory = self._memory
        return [
            (
                name,
                unpack_strings(memory, offset, offset + size).reshape(shape)
                if dtype == "text"
                else np.ndarray(shape, _DTYPES[dtype], memory, offset).copy(),
            )
            for name, dtype, shape, offset, size in references
        ]

    def _send(self, kind: str, content: Any) -> None:
        self._used = 0
        text = self._encode((kind, content)).encode(errors="replace")
        self._memory[self._used : self._used + len(text)] = text
        os.write(_SOCKET, _HEAD.pack(self._used, len(text)))

    def _write_array(self, outgoing: "Outgoing") -> Any:
        array, offset = outgoing.array, self._used
        if dtype := _NAMES.get(array.dtype):
            size = array.nbytes
            if size <= _SMALL_BYTES:
                self._memory[offset : offset + size] = array.tobytes()
            else:
                np.ndarray(array.shape, array.dtype, self._memory, offset)[...] = array
        else:
            data = pack_strings(array)
            dtype, size = "text", len(data)
            self._memory[offset : offset + size] = data
        self._used = offset + size + -size % _ALIGNMENT
        shape = array.shape or ((1,) if dtype == "text" else ())
        return outgoing.label, dtype, shape, offset, size


class Outgoing:
    """A named array in a message to the server. Its dtype must pass :func:`can_send`."""

    __slots__ = ("array", "label")

    def __init__(self, name: str, array: np.ndarray) -> None:
        self.label, self.array = name, array


@functools.cache
def connect() -> Channel:
    return Channel()
