"""jitney serve --ray"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jitney
from jitney.ray.server import Started, serve_until_signal

from jitney_cli.announcing import describe_model, print_address
from jitney_cli.inputs import with_inputs


def serve_on_ray(address: str, paths: Sequence[Path], specs: Sequence[str], **options: Any) -> None:
    if specs:
        loading = {key: options[key] for key in ("op_libraries", "method")}
        model = with_inputs(jitney.load(paths[0], optimize=False, **loading), specs)
        options["interface"] = model.signature, model.example
        del model  # Frees the weights, which only the replicas need.
    progress = functools.partial(click.echo, err=True)
    serve_until_signal(address, paths, progress=progress, on_start=_announce, **options)


def _announce(server: Started) -> None:
    for model in server.models:
        describe_model(server.url, server.options, server.log, *model)
    print_address(server.url, "Ray Serve", server.grpc_port)
