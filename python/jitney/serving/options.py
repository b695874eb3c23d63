"""Settings for batchers and servers. Times are in seconds."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from jitney._native import native
from jitney.errors import Error
from jitney.serving.archives import DEFAULT_MAX_BYTES

#: The C++ runtime owns the defaults.
_DEFAULTS = native.default_options()
_LARGEST = 2**40
_MAY_BE_ZERO = (
    "port",
    "grpc_port",
    "inference_port",
    "management_port",
    "metrics_port",
    "shutdown_timeout",
)
_CHOICES = {"log_requests": ("none", "failures", "all"), "log_format": ("text", "json")}
#: The JSON parser recurses, so its depth is bounded by the stack.
_MAX_JSON_DEPTH = 256


@dataclass(frozen=True)
class QueueOptions:
    """How one model's requests wait and run."""

    #: Whether to merge requests. By default, only if a check finds that rows are independent.
    batching: bool | None = _DEFAULTS["batching"]
    #: The most rows in a batch. A request is never split: a larger one runs by itself.
    max_batch_size: int = _DEFAULTS["max_batch_size"]
    #: The most requests that may wait. Further ones are refused.
    max_queue_requests: int = _DEFAULTS["max_queue_requests"]
    #: How long a request may wait in the queue, unless the request sets its own timeout.
    queue_timeout: float = _DEFAULTS["queue_timeout"]
    max_sequences: int = _DEFAULTS["max_sequences"]
    #: A sequence that is idle for longer loses its state.
    sequence_idle: float = _DEFAULTS["sequence_idle"]
    #: A call that runs for longer is stopped, and fails with :class:`jitney.TimedOut`.
    run_timeout: float = field(default=_DEFAULTS["run_timeout"], kw_only=True)
    #: Whether a request may set its own timeout for the queue.
    allow_timeout_override: bool = field(default=_DEFAULTS["allow_timeout_override"], kw_only=True)
    #: Whether a request whose timeout has passed goes to the back of the queue, and is not refused.
    delay_on_timeout: bool = field(default=_DEFAULTS["delay_on_timeout"], kw_only=True)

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
    host: str = _DEFAULTS["host"]
    #: Pass 0 for any free port.
    port: int = _DEFAULTS["port"]
    #: gRPC starts only if this is set.
    grpc_port: int | None = None
    #: The number of batches that run at once; they share the thread budget equally. By default
    #: there is one worker for every four threads, and at least two, and a lone request gets the
    #: whole budget.
    workers: int | None = _DEFAULTS["workers"]
    #: One budget for the bodies, decoded inputs and unsent replies of all models.
    max_queue_bytes: int = _DEFAULTS["max_queue_bytes"]
    #: Applies both before and after decompression.
    max_body_bytes: int = _DEFAULTS["max_body_bytes"]
    max_tensor_bytes: int = _DEFAULTS["max_tensor_bytes"]
    max_image_pixels: int = 50_000_000
    max_json_depth: int = _DEFAULTS["max_json_depth"]
    max_connections: int = _DEFAULTS["max_connections"]
    #: The time allowed for reading a request or writing a response. Idle connections close after it
    #: too.
    timeout: float = _DEFAULTS["timeout"]
    #: After this long, stopping ends the requests that are still arriving, waiting or running.
    shutdown_timeout: float = _DEFAULTS["shutdown_timeout"]
    #: Every route but health needs this key. The default is the environment's ``JITNEY_API_KEY``.
    api_key: str | None = field(default=None, repr=False)
    #: Which requests get a line on stderr: ``none``, ``failures`` or ``all``. Only ``all`` logs
    #: errors' messages, which may quote what a client sent.
    log_requests: str = _DEFAULTS["log_requests"]
    log_format: str = _DEFAULTS["log_format"]
    #: The origins whose web pages may call the server, such as ``https://app.example.com``, or
    #: ``*``. A server on loopback also accepts their hosts as the ``Host`` header, and an entry may
    #: be a bare host for that purpose. Any other ``Origin`` or ``Host`` gets 403.
    allow_origins: Sequence[str] = ()
    #: More ports, each with only those routes of TorchServe's. The main port has all routes.
    inference_port: int | None = None
    management_port: int | None = None
    metrics_port: int | None = None
    #: How long users' Python may take to load.
    start_timeout: float = 600.0
    #: The most that a TorchServe archive may unpack to.
    max_archive_bytes: int = DEFAULT_MAX_BYTES

    def __post_init__(self) -> None:
        super().__post_init__()
        # The key is read here too, so that it reaches Ray's replicas on other machines.
        if self.api_key is None:
            object.__setattr__(self, "api_key", os.environ.get("JITNEY_API_KEY"))
        origins = self.allow_origins
        origins = (origins,) if isinstance(origins, str) else tuple(origins)
        object.__setattr__(self, "allow_origins", origins)
