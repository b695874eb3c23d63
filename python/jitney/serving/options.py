"""Settings for batchers and servers. Times are in seconds."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from jitney.errors import Error

_LARGEST = 2**40
_MAY_BE_ZERO = ("port", "grpc_port", "shutdown_timeout")
_CHOICES = {"log_requests": ("none", "failures", "all"), "log_format": ("text", "json")}
#: The JSON parser recurses, so its depth is bounded by the stack.
_MAX_JSON_DEPTH = 256


@dataclass(frozen=True)
class QueueOptions:
    """How one model's requests wait and run."""

    #: By default, where a check finds that no answer depends on its neighbours.
    batching: bool | None = None
    #: In rows. A request is never split: one with more runs by itself.
    max_batch_size: int = 64
    #: Waiting requests past this are refused.
    max_queue_requests: int = 1024
    #: How long a request may wait, unless it says otherwise.
    queue_timeout: float = 60.0
    max_sequences: int = 1024
    #: A sequence that is idle for longer loses its state.
    sequence_idle: float = 60.0

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if name in _CHOICES and value not in _CHOICES[name]:
                raise Error(f"{name} is {value!r}; use one of {', '.join(_CHOICES[name])}")
            if type(value) not in (int, float) or name in ("port", "workers"):
                continue
            most = _MAX_JSON_DEPTH if name == "max_json_depth" else _LARGEST
            if not (0 < value <= most or (value == 0 and name in _MAY_BE_ZERO)):
                raise Error(f"{name} is {value}; it must be positive, and at most {most}")
            if setting.type is float:
                object.__setattr__(self, name, float(value))

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        known = [setting.name for setting in fields(cls)]
        if unknown := [name for name in settings if name not in known]:
            raise Error(f"there is no setting '{unknown[0]}'; the settings are: {', '.join(known)}")
        return cls(**settings)


@dataclass(frozen=True)
class Options(QueueOptions):
    host: str = "127.0.0.1"
    #: 0 asks the system for a free one.
    port: int = 8000
    #: gRPC starts only if this is set.
    grpc_port: int | None = None
    #: Batches that run at once; they share the thread budget equally. By default there is one for
    #: every four threads and at least two, and a request that is alone gets the whole budget.
    workers: int | None = None
    #: For all models together.
    max_queue_bytes: int = 1 << 30
    #: After decompression too.
    max_body_bytes: int = 64 << 20
    max_tensor_bytes: int = 256 << 20
    max_image_pixels: int = 50_000_000
    max_json_depth: int = 32
    max_connections: int = 10_000
    #: For a request to arrive or a reply to leave. It also ends idle connections.
    timeout: float = 60.0
    #: After this long, stopping refuses what is still waiting.
    shutdown_timeout: float = 30.0
    #: Every route but health needs this key. The default is the environment's ``JITNEY_API_KEY``.
    api_key: str | None = field(default=None, repr=False)
    #: Which requests get a line on stderr: ``none``, ``failures`` or ``all``. Only ``all`` logs
    #: errors' messages, which may quote what a client sent.
    log_requests: str = "none"
    log_format: str = "text"
    #: The origins whose web pages may call the server, such as ``https://app.example.com``, or
    #: ``*``. A server on loopback also accepts their hosts as the ``Host`` header, and an entry may
    #: be a bare host for that purpose. Any other ``Origin`` or ``Host`` gets 403.
    allow_origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        # The key is read here too, so that it reaches Ray's replicas on other machines.
        if self.api_key is None:
            object.__setattr__(self, "api_key", os.environ.get("JITNEY_API_KEY"))
        origins = self.allow_origins
        origins = (origins,) if isinstance(origins, str) else tuple(origins)
        object.__setattr__(self, "allow_origins", origins)
