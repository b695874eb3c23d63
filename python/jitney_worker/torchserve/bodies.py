"""Turns a request's body into a handler's data, and the handler's result into a reply."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any
from urllib.parse import unquote_plus, unquote_to_bytes

_MAX_FIELDS = 1000
# curl calls any body a form unless it is told otherwise, also a picture or JSON.
_FORM_START = re.compile(rb"[\w%.\[\]+~-]{1,200}=")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# These belong to the connection, or the server sets them itself.
_SERVERS_HEADERS = {
    "connection",
    "content-length",
    "date",
    "keep-alive",
    "transfer-encoding",
    "upgrade",
}


@dataclass(frozen=True)
class Failure:
    """Takes the place of one request's result."""

    status: int
    message: str


def fields_of(body: bytes, content_type: str) -> Iterator[tuple[str, str, Any]]:
    """Each field's name, type and value. Raises ``ValueError`` for a malformed form."""
    kind = content_type.partition(";")[0].strip()
    if kind.lower() == "multipart/form-data":
        yield from _multipart_fields(body, content_type)
    elif kind.lower() == "application/x-www-form-urlencoded" and _FORM_START.match(body):
        for pair in _split(body, b"&"):
            name, _, value = pair.partition(b"=")
            decoded = unquote_to_bytes(value.replace(b"+", b" "))
            yield unquote_plus(name.decode(errors="replace")), "", bytearray(decoded)
    else:
        yield "body", kind, _value_of(body, kind)


def _split(body: bytes, separator: bytes) -> list[bytes]:
    parts = body.split(separator, _MAX_FIELDS + 1)
    if len(parts) > _MAX_FIELDS + 1:
        raise ValueError(f"the form has {_MAX_FIELDS} fields or more; send fewer")
    return parts


def _multipart_fields(body: bytes, content_type: str) -> Iterator[tuple[str, str, Any]]:
    header = Message()
    header["Content-Type"] = content_type
    parts = _split(b"\r\n" + body, f"\r\n--{header.get_boundary()}".encode())
    if len(parts) < 2 or not parts[-1].startswith(b"--"):
        raise ValueError("the form is cut short, or does not use the boundary in its Content-Type")
    for part in parts[1:-1]:
        head, _, content = part.partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(head[:16384].lstrip())
        name = collapse_rfc2231_value(headers.get_param("name", "", "Content-Disposition"))
        # TorchServe reads the type only of a file.
        is_file = headers.get_filename() is not None
        kind = str(headers.get("Content-Type", "application/octet-stream")) if is_file else ""
        kind = kind.partition(";")[0].strip()
        yield name, kind, _value_of(content, kind)


def _value_of(content: bytes, kind: str) -> Any:
    with suppress(ValueError, RecursionError):  # As in TorchServe, the handler then gets the bytes.
        if kind == "application/json":
            return json.loads(content.decode())
        if kind.startswith("text"):
            return content.decode()
    return bytearray(content)


def encode_result(result: Any) -> bytes:
    """Raises ``TypeError`` or ``ValueError`` for what JSON cannot hold."""
    if isinstance(result, bytes | bytearray):
        return bytes(result)
    if isinstance(result, str):
        return result.encode()
    if (torch := sys.modules.get("torch")) and isinstance(result, torch.Tensor):
        torch.save(result, buffer := io.BytesIO())
        return buffer.getvalue()
    return json.dumps(result, indent=2).encode()


def checked_headers(headers: dict[str, str]) -> dict[str, str]:
    """Raises ``ValueError`` for a header with a line break, which a client may have sent."""
    if any(not _TOKEN.fullmatch(name) or _CONTROL.search(value) for name, value in headers.items()):
        raise ValueError("the handler set a header with characters that HTTP does not allow")
    return {name: value for name, value in headers.items() if name.lower() not in _SERVERS_HEADERS}
