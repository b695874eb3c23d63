"""A command that calls a served model."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import jitney
import numpy as np
from jitney.model.formats.datatypes import datatype_of
from jitney.model.formats.images import image_layout

# More values than this are written by the shell.
_MAX_SPELLED = 16
_FREE_SIZE = 32


def curl_line(
    url: str, name: str, signature: jitney.Signature, example: Mapping[str, Any], keyed: bool
) -> str:
    """The line goes into logs, so it takes only its shapes from the example, and no values."""
    host = url.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")
    curl = "curl" + (' -H "Authorization: Bearer $JITNEY_API_KEY"' if keyed else "")
    route = shlex.quote(f"{host}/v2/models/{quote(name, safe='')}")
    infer = shlex.quote(f"{host}/v2/models/{quote(name, safe='')}/infer")
    needed = [spec for spec in signature.inputs if not spec.optional]
    if len(needed) == 1 and image_layout(needed[0]):
        return f"{curl} {infer} --data-binary @photo.jpg"
    if any(spec.shape is None for spec in needed):
        return f"{curl} {route}  # Its inputs are not known; --input describes them."

    inputs = [_input(spec, example.get(spec.name)) for spec in needed]
    counts = [entry["data"] for entry in inputs if isinstance(entry["data"], int)]
    marked = [
        entry | {"data": "\0"} if isinstance(entry["data"], int) else entry for entry in inputs
    ]
    first, *rest = json.dumps({"inputs": marked}, separators=(",", ":")).split('"\\u0000"')
    if not counts:
        return f"{curl} {infer} -d {shlex.quote(first)}"
    parts = [shlex.quote(first)]
    for count, text in zip(counts, rest, strict=True):
        parts.append(f'"[$(yes 1 | head -n {count} | paste -sd, -)]"{shlex.quote(text)}')
    return f"printf %s {''.join(parts)} | {curl} {infer} -d @-"


def _input(spec: jitney.ValueSpec, example: Any) -> dict[str, Any]:
    """Its data is made up: a list of values, or a count of ones."""
    if example is None:
        dims = enumerate(spec.shape or ())
        shape = [dim if isinstance(dim, int) else _FREE_SIZE if axis else 1 for axis, dim in dims]
    else:
        shape = list(np.shape(example))
    count = math.prod(shape)
    # A one is valid as a token id, in a mask, as a size and as a divisor.
    data = (
        ["text"] * count if spec.dtype is None else [1] * count if count <= _MAX_SPELLED else count
    )
    return {"name": spec.name, "datatype": datatype_of(spec.dtype), "shape": shape, "data": data}
