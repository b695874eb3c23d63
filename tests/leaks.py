"""Looks for a user's data in what jitney wrote."""

import base64
import zipfile


def holds(path, tensor):
    """Whether a file or folder holds the tensor's first values: raw, zipped or as base64."""
    if path.is_dir():
        return any(holds(file, tensor) for file in path.iterdir())
    contents, start = [path.read_bytes()], tensor.numpy().tobytes()[:24]
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            contents += map(archive.read, archive.namelist())
    return any(form in data for form in (start, base64.b64encode(start)) for data in contents)
