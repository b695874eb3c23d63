"""jitney serve"""

import signal
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import click
import jitney
import torch

from jitney_cli.inputs import with_inputs


def serve_models(
    paths: Sequence[Path],
    host: str,
    port: int,
    specs: Sequence[str],
    threads: int | None,
    workers: int | None,
    max_body_mb: int,
    op_libraries: Sequence[str],
    method: str | None,
) -> None:
    if specs and len(paths) > 1:
        raise click.UsageError("--input describes one model; serve it alone")
    if threads is not None:
        jitney.set_thread_budget(threads)
        torch.set_num_threads(threads)
    models: dict[str, jitney.Model] = {}
    for path in paths:
        if path.stem in models:
            raise click.UsageError(f"two models would be named '{path.stem}'; rename one file")
        model = jitney.load(path, op_libraries=op_libraries, method=method)
        models[path.stem] = with_inputs(model, specs) if specs else model

    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    with jitney.Server(
        models, host, port, workers=workers, max_body_bytes=max_body_mb << 20
    ) as server:
        for name, model in models.items():
            click.echo(f"{name}{model.signature}", err=True)
            click.echo(f"  POST {server.url}/v2/models/{quote(name)}/infer", err=True)
        click.echo(f"Serving on {server.url} ({jitney.cpu_capability()} kernels)")
        # A signal may land on any thread, and Python runs its handler only once this one wakes.
        while not signals:
            time.sleep(0.1)
        for number in (signal.SIGINT, signal.SIGTERM):  # A second one ends it at once.
            signal.signal(number, signal.SIG_DFL)
        click.echo("Finishing the requests that were accepted", err=True)
