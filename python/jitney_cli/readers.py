"""Reads input files. The content decides the format, not the name."""

import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jitney import InputError
from jitney.model.formats import images
from jitney.model.formats.labels import without_repeated_keys


@dataclass(frozen=True)
class Picture:
    #: RGB ``uint8`` ``[1, 3, height, width]``.
    pixels: np.ndarray


def read_file(path: Path) -> Any:
    """An array, a dict of arrays, a picture, or what a JSON file holds. Nothing is unpickled."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
        if start.startswith((b"\x93NUMPY", b"PK")):
            return _read_numpy(path)
        data = path.read_bytes()
        image = images.decode(data)
        return _read_json(data) if image is None else Picture(image[None].transpose(0, 3, 1, 2))
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror}; check the path") from error
    except (ValueError, InputError) as error:
        raise InputError(f"cannot read '{path}': {error}") from error


def _read_numpy(path: Path) -> Any:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"it is damaged or holds Python objects ({error}); save plain arrays with np.save"
        ) from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("it is an archive, but not of NumPy arrays; write it with np.savez")
    return arrays


def _read_json(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=without_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is not .npy, .npz or a whole image, and not valid JSON ({error})"
        ) from error
