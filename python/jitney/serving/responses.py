"""A service's replies."""

import json
from collections.abc import Mapping
from typing import NamedTuple

Headers = Mapping[str, str | bytes]


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def refusal(status: int, message: str) -> Response:
    headers = {"Content-Type": "application/json"} | ({"Retry-After": "1"} if status == 503 else {})
    return Response(status, headers, json.dumps({"error": message}).encode())
