"""The options of `jitney serve`."""

from collections.abc import Callable
from typing import Any

import click

_PORT = click.IntRange(0, 65535)
_COUNT = click.IntRange(1, 2**30)
_MEGABYTES = click.IntRange(1, 2**20)
_THREADS = click.IntRange(1, 4096)
_SECONDS = click.FloatRange(0, 1e9, min_open=True)
_DELAY = click.FloatRange(0, 1e9)


def _option(names: str, kind: Any, default: Any, help: str, **more: Any) -> Any:
    metavar = (
        "N"
        if isinstance(kind, click.IntRange)
        else "SECONDS"
        if kind in (_SECONDS, _DELAY)
        else None
    )
    shown = default is not None
    return click.option(
        *names.split(),
        type=kind,
        default=default,
        help=help,
        show_default=shown,
        metavar=metavar,
        **more,
    )


_OPTIONS = [
    _option("--host", str, "127.0.0.1", "The address to listen on."),
    _option("--port", _PORT, 8000, "0 picks one."),
    _option("--grpc-port", _PORT, None, "Serve gRPC too."),
    _option(
        "--api-key",
        str,
        None,
        "Require it of clients. Better set JITNEY_API_KEY.",
        envvar="JITNEY_API_KEY",
    ),
    click.option(
        "--allow-model-control",
        "allow_control",
        is_flag=True,
        help="Let clients load and unload the repository's models.",
    ),
    click.option("--allow-native-code", is_flag=True, help="Load .pt2 files from repositories."),
    _option("--watch", _DELAY, 1.0, "How often to look for changed files; 0 for never."),
    click.option(
        "--optimize/--no-optimize",
        default=True,
        help="Off, TorchScript runs its graph as it is.  [default: on]",
    ),
    _option("--threads", _THREADS, None, "For all models.  [default: the cores]"),
    _option(
        "--workers", _THREADS, None, "Batches that run at once.  [default: threads / 4, at least 2]"
    ),
    _option(
        "--batching",
        click.Choice(["auto", "on", "off"]),
        "auto",
        "auto batches where a check finds it safe.",
    ),
    _option("--max-batch-size", _COUNT, 64, "In rows."),
    _option("--max-queue-requests", _COUNT, 1024, "For each model. More get 503."),
    _option("--max-queue-mb", _MEGABYTES, 1024, "For all models. More get 503."),
    _option("--queue-timeout", _SECONDS, 60.0, "How long a request may wait."),
    _option("--max-sequences", _COUNT, 1024, "For each stateful model."),
    _option("--sequence-idle", _SECONDS, 60.0, "A sequence that is idle for longer ends."),
    _option("--max-body-mb", _MEGABYTES, 64, "After decompression too."),
    _option("--max-tensor-mb", _MEGABYTES, 256, "A request's tensors together."),
    _option("--max-image-pixels", _COUNT, 50_000_000, "Of an uploaded picture."),
    _option("--max-json-depth", click.IntRange(1, 256), 32, "How deep JSON may nest."),
    _option("--max-connections", _COUNT, 10_000, "More get 429."),
    _option("--io-timeout timeout", _SECONDS, 60.0, "For a request to arrive or a reply to leave."),
    _option("--drain-delay", _DELAY, 0.0, "How long to go on serving, unready, after SIGTERM."),
    _option("--shutdown-timeout", _DELAY, 30.0, "How long accepted requests then have to start."),
    _option(
        "--log-requests",
        click.Choice(["none", "failures", "all"]),
        "failures",
        "Which get a line on stderr.",
    ),
    _option("--log-format", click.Choice(["text", "json"]), "text", "Of the lines on stderr."),
]


def serve_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
