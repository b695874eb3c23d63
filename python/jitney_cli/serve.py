"""jitney serve"""

import os
import resource
import signal
import threading
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jitney
import torch
from jitney.serving import Repository, layout

from jitney_cli.announcing import Announcer
from jitney_cli.inputs import with_inputs

# Past the shutdown's timeout: for clients to read their replies.
_LAST_SECONDS = 6


def serve_models(
    paths: Sequence[Path],
    specs: Sequence[str],
    threads: int | None,
    watch: float,
    drain_delay: float,
    optimize: bool,
    device: str,
    op_libraries: Sequence[str],
    method: str | None,
    ray: str | None,
    **options: Any,
) -> None:
    paths = layout.local_paths(paths)
    if specs and (len(paths) > 1 or paths[0].is_dir()):
        raise click.UsageError("--input describes one model; serve its file alone")
    stems = [path.stem for path in paths if not path.is_dir()]
    if twice := [stem for stem in stems if stems.count(stem) > 1]:
        raise click.UsageError(f"two models would be named '{twice[0]}'; rename one file")
    scaling = {key: options.pop(key) for key in ("replicas", "cpus", "gpus")}
    if ray is None and scaling != {"replicas": "1", "cpus": None, "gpus": 0}:
        raise click.UsageError("--replicas and their CPUs and GPUs need --ray")
    if ray is not None and (options.pop("allow_control") or threads or device != "cpu"):
        raise click.UsageError(
            "--ray takes --cpus-per-replica and --gpus-per-replica for --threads and --device, "
            "and has no --allow-model-control"
        )
    if threads is not None:
        jitney.set_thread_budget(threads)
        torch.set_num_threads(threads)
    _allow_descriptors(options["max_connections"])
    for name in ("body", "tensor", "queue"):
        options[f"max_{name}_bytes"] = options.pop(f"max_{name}_mb") << 20
    options["batching"] = {"auto": None, "on": True, "off": False}[options["batching"]]
    loading: dict[str, Any] = {"op_libraries": op_libraries, "method": method, "optimize": optimize}
    if ray is not None:
        from jitney_cli.serve_on_ray import serve_on_ray

        timing: dict[str, Any] = {"watch": watch, "drain_delay": drain_delay}
        serve_on_ray(ray, paths, specs, **scaling | timing | loading | options)
        return

    # Pillow warns about malformed metadata, with which clients could flood the log.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    announcer = Announcer()

    def load(path: Path, threads: int) -> jitney.Model:
        model = jitney.load(path, device, threads=threads, **loading)
        return with_inputs(model, specs) if specs else model

    repository = Repository(paths, announce=announcer, load=load, **options)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    server = jitney.Server(repository.service)
    announcer.begin(server)
    grpc = "" if server.grpc_port is None else f", and gRPC on port {server.grpc_port}"
    click.echo(f"Serving on {server.url} ({jitney.cpu_capability()} kernels){grpc}")
    if watch:
        repository.watch(watch)
    # A signal may land on any thread, and Python runs its handler only once this one wakes.
    while not signals:
        time.sleep(0.1)
    for number in (signal.SIGINT, signal.SIGTERM):  # A second one ends it at once.
        signal.signal(number, signal.SIG_DFL)
    repository.close()
    _shut_down(server, drain_delay)


def _shut_down(server: jitney.Server, drain_delay: float) -> None:
    service = server.service
    service.set_ready(False)
    service.log("info", "finishing the requests that were accepted")
    time.sleep(drain_delay)
    stopping = threading.Thread(target=server.stop, daemon=True)
    stopping.start()
    stopping.join(service.options.shutdown_timeout + _LAST_SECONDS)
    if stopping.is_alive():
        service.log("warning", "a call of a model has not ended; leaving without it")
    # Neither a call nor a load can be interrupted, and the interpreter cannot end under one.
    os._exit(0)


def _allow_descriptors(connections: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + 1024
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )
