"""Prints what a server serves."""

from collections.abc import Callable, Mapping
from typing import Any

import click
import jitney
from jitney.serving.blueprint import Blueprint
from jitney.serving.options import Options
from jitney.serving.service import Deployed

from jitney_cli.curl import curl_line
from jitney_cli.display import printable

Log = Callable[[str, str, str], None]


def print_address(url: str, detail: str, grpc_port: int | None) -> None:
    grpc = "" if grpc_port is None else f", and gRPC on port {grpc_port}"
    click.echo(f"Serving on {url} ({detail}){grpc}")


def describe_model(
    url: str,
    options: Options,
    log: Log,
    name: str,
    version: int,
    signature: jitney.Signature,
    example: Mapping[str, Any],
    deployed: Deployed,
    is_archive: bool = False,
) -> None:
    """Describes a model at start-up, with a sample curl command unless the log is JSON."""
    if options.log_format == "json":
        _log(log, name, version, signature, deployed)
        return
    click.echo(f"{printable(name)}{signature}, version {version}", err=True)
    click.echo(f"  SHA-256: {deployed.sha256}", err=True)
    click.echo(f"  {_batching(deployed)}", err=True)
    keyed = options.api_key is not None
    click.echo(f"  {curl_line(url, name, signature, example, keyed, is_archive)}", err=True)


class Announcer:
    """Announces each deployed model. Those that are loaded at the start are described together,
    once all are."""

    def __init__(self) -> None:
        self._log: Log | None = None
        self._early: list[tuple[str, int, jitney.Model | Blueprint, Deployed]] = []
        self._early_notes: list[str] = []

    def note(self, message: str) -> None:
        if self._log is None:
            self._early_notes.append(message)
        else:
            self._log("info", message, "")

    def __call__(
        self, name: str, version: int, model: jitney.Model | Blueprint, deployed: Deployed
    ) -> None:
        if self._log is None:
            self._early.append((name, version, model, deployed))
        else:
            _log(self._log, name, version, model.signature, deployed)

    def begin(self, server: jitney.Server) -> None:
        self._log = log = server.service.log
        for message in self._early_notes:
            self.note(message)
        while self._early:
            name, version, model, deployed = self._early.pop(0)
            is_archive = isinstance(model, Blueprint) and bool(model.archive)
            details = name, version, model.signature, model.example, deployed
            describe_model(server.url, server.service.options, log, *details, is_archive)


def _log(
    log: Log, name: str, version: int, signature: jitney.Signature, deployed: Deployed
) -> None:
    log(
        "info",
        f"serving version {version}, SHA-256 {deployed.sha256}: {signature}. {_batching(deployed)}",
        name,
    )


def _batching(deployed: Deployed) -> str:
    return f"{'Batches' if deployed.batches else 'Does not batch'}: {deployed.reason}"
