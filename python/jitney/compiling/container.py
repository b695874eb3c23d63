"""The outer layer of a .jitney file: safetensors with a version and a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

VERSION = "1"
DTYPES = {
    torch.float32: "F32",
    torch.float64: "F64",
    torch.int64: "I64",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_NO_CHECKSUM = "0" * 32
_CHECKED_FROM = 88
_ALIGNMENT = 64
_CHUNK_BYTES = 1 << 22


def write_container(
    path: Path, metadata: Mapping[str, str], tensors: Mapping[str, torch.Tensor]
) -> None:
    # The widest elements come first, so that every tensor is aligned without gaps.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    entries: dict[str, object] = {
        "__metadata__": {"jitney": VERSION, "checksum": _NO_CHECKSUM, **metadata}
    }
    offset = 0
    for name, tensor in ordered:
        place = [offset, offset := offset + tensor.numel() * tensor.element_size()]
        entries[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": place,
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    with path.open("w+b") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, tensor in ordered:
            file.write(tensor.detach().resolve_neg().contiguous().view(-1).numpy().data)
        file.seek(_CHECKED_FROM)
        total = running = 0
        while chunk := file.read(_CHUNK_BYTES):
            words = np.frombuffer(chunk + bytes(-len(chunk) % 4), "<u4").cumsum(dtype=np.uint64)
            running += total * len(words) + int(words.sum())
            total += int(words[-1])
        file.seek(8 + header.index(_NO_CHECKSUM.encode()))
        file.write(b"%016x%016x" % (total % 2**64, running % 2**64))
