"""A model on any server of the Open Inference Protocol, over HTTP."""

import http.client
import json
import re
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote, urlsplit

import numpy as np
import torch

from jitney.bench.calls import rows_of
from jitney.bench.measurement import Measurement
from jitney.errors import Error
from jitney.model.formats.datatypes import datatype_of, dtype_of
from jitney.model.signature import Signature, ValueSpec
from jitney.verify.probes import Values

# Above this many values, a JSON request would mostly measure JSON parsing.
_MAX_JSON_VALUES = 16_384
_MAX_REPLY = 1 << 24


class RemoteModel:
    """A client that benchmarks one served model.

    Args:
        url: As in ``http://host:8000/v2/models/NAME``, or the URL of a server that has one model.
        timeout: Seconds that a request may take.
    """

    def __init__(
        self, url: str, headers: Mapping[str, str] | None = None, timeout: float = 60.0
    ) -> None:
        self._url, self._headers, self._timeout = urlsplit(url), dict(headers or {}), timeout
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise Error(f"'{url}' is not an HTTP address such as http://127.0.0.1:8000")
        path = quote(self._url.path, safe="/%").rstrip("/")
        prefix, _, model = re.sub(r"/v2(/models)?$", "", path).partition("/v2/models/")
        self._root = f"{prefix}/v2"
        name = model.removesuffix("/infer") or quote(self._only_model(), safe="")
        self._path = f"{self._root}/models/{name}"
        try:
            inputs = tuple(map(_spec, self._request("GET", self._path)["inputs"]))
        except (LookupError, TypeError):
            raise Error(
                f"{url} does not describe the model's inputs as the protocol asks"
            ) from None
        #: The model's inputs. Its outputs are not read.
        self.signature = Signature(inputs, ())

    def prefers_binary(self, inputs: Values) -> bool:
        large = sum(x.numel() for x in inputs.values() if torch.is_tensor(x)) > _MAX_JSON_VALUES
        return large and "binary_tensor_data" in self._request("GET", self._root).get(
            "extensions", ()
        )

    def measure(
        self,
        inputs: Values,
        *,
        binary: bool = False,
        concurrency: int = 1,
        rate: float | None = None,
        seconds: float = 3.0,
        warm_up: float = 0.5,
    ) -> Measurement:
        """Sends ``inputs`` on ``concurrency`` connections."""
        from jitney.bench.sockets import generate_load

        body, headers = _encode(self.signature, inputs, binary)
        self._request("POST", f"{self._path}/infer", body, headers, parse=False)
        fields = {"Host": self._url.netloc, **self._headers, **headers, "Content-Length": len(body)}
        lines = [f"POST {self._path}/infer HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items())]
        request = "\r\n".join([*lines, "", ""]).encode("latin-1") + body
        load = {"connections": concurrency, "rate": rate, "seconds": seconds, "warm_up": warm_up}
        with ThreadPoolExecutor(1) as pool:  # This thread may have an event loop already.
            timings = pool.submit(generate_load, self._url, request, self._timeout, **load).result()
        return timings.summary(rows_of(self.signature, inputs), concurrency, rate)

    def _only_model(self) -> str:
        advice = f"name one, as in {self._url.scheme}://{self._url.netloc}{self._root}/models/NAME"
        try:
            index = self._request("POST", f"{self._root}/repository/index", b'{"ready":true}')
            names = sorted({str(entry["name"]) for entry in index})
        except (Error, LookupError, TypeError) as error:
            raise Error(f"cannot list the server's models ({error}); {advice}") from None
        if len(names) != 1:
            raise Error(f"the server's models are: {', '.join(names) or 'none'}; {advice}")
        return names[0]

    def _request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        parse: bool = True,
    ) -> Any:
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        connection = kind(self._url.netloc, timeout=self._timeout)
        try:
            connection.request(method, path, body, {**self._headers, **(headers or {})})
            response = connection.getresponse()
            reply = response.read(_MAX_REPLY)
            if response.status != 200:
                text = ascii(reply[:500].decode(errors="replace"))[1:-1]
                raise Error(f"{path} answers with status {response.status}: {text}")
            return json.loads(reply) if parse else None
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Error(f"no usable answer from {self._url.netloc}: {error}") from None
        finally:
            connection.close()


def _spec(entry: Mapping[str, Any]) -> ValueSpec:
    name, dtype = entry["name"], dtype_of(entry["datatype"])
    shape = tuple(
        size if size >= 0 else f"dim{axis}" if axis else "batch"
        for axis, size in enumerate(entry["shape"])
    )
    return ValueSpec(name, "Tensor" if dtype else "List[str]", dtype, shape)


def _encode(signature: Signature, inputs: Values, binary: bool) -> tuple[bytes, dict[str, str]]:
    specs = {spec.name: spec for spec in signature.inputs}
    entries, blobs = [], []
    for name, value in inputs.items():
        if torch.is_tensor(value):
            dtype: str | None = str(value.dtype).removeprefix("torch.")
            shape, flat = list(value.shape), value.contiguous().view(-1)
            data = flat.view(torch.uint8).numpy().tobytes() if binary else _numbers(flat)
        else:
            texts = [value] if isinstance(value, str) else list(map(str, value))
            rank = len(specs[name].shape or ()) if name in specs else 1
            dtype, shape = None, [len(texts), *[1] * (rank - 1)]
            coded = [text.encode() for text in texts]
            data = b"".join(struct.pack("<I", len(c)) + c for c in coded) if binary else texts
        entry: dict[str, Any] = {"name": name, "datatype": datatype_of(dtype), "shape": shape}
        if isinstance(data, bytes):
            blobs.append(data)
        entries.append(
            entry | ({"parameters": {"binary_data_size": len(data)}} if binary else {"data": data})
        )
    request = {"inputs": entries} | ({"parameters": {"binary_data_output": True}} if binary else {})
    text = json.dumps(request, separators=(",", ":")).encode()
    if not binary:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream"}
    return b"".join([text, *blobs]), headers | {"Inference-Header-Content-Length": str(len(text))}


def _numbers(flat: torch.Tensor) -> list[Any]:
    """Converts to a list whose floats print with the fewest digits that their dtype needs."""
    if not flat.is_floating_point() or flat.dtype == torch.float64:
        return flat.tolist()
    return list(map(float, np.asarray(flat.float()).astype(str)))
