"""Reads input files. The suffix decides the format."""

import json
import threading
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jitney import InputError
from jitney.model.formats import images
from jitney.model.formats.labels import without_repeated_keys

DATA_SUFFIXES = (".npy", ".npz", ".json")
# NumPy reads a header with Python's own parser, which in 3.11 fails if two threads overlap in it.
_NUMPY_HEADERS = threading.Lock()


@dataclass(frozen=True)
class Image:
    #: RGB ``uint8`` ``[1, 3, height, width]``.
    pixels: np.ndarray


def read_file(path: Path) -> Any:
    """Returns an array, a dict of arrays, a JSON value or an image. Nothing is unpickled."""
    readers = {".npy": _read_numpy, ".npz": _read_numpy, ".json": _read_json}
    try:
        return readers.get(path.suffix.lower(), _read_image)(path)
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror}; check the path") from error
    except (ValueError, InputError) as error:
        raise InputError(f"cannot read '{path}': {error}") from error


def _read_numpy(path: Path) -> Any:
    try:
        with _NUMPY_HEADERS:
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


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=without_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error


def _read_image(path: Path) -> Image:
    pixels = images.decode(path.read_bytes())
    if pixels is None:
        raise ValueError(
            "it is not an image in a supported format; if it holds other data, end its name with "
            f"one of {', '.join(DATA_SUFFIXES)}"
        )
    return Image(pixels[None].transpose(0, 3, 1, 2))
