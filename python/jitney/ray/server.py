"""The server of ``jitney serve --ray``: a gateway in this process, with replicas on a cluster."""

import asyncio
import contextlib
import logging
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray
import uvicorn
from ray import serve

from jitney._native import thread_budget
from jitney.errors import Error, LoadError
from jitney.ray.connections import limited_protocol
from jitney.ray.deploying import Deployment, pipelines_in, replica_range
from jitney.ray.gateway import Gateway
from jitney.ray.loopback import start_cluster
from jitney.ray.replica import Description
from jitney.ray.rollout import Rollout
from jitney.ray.unsupported import check_supported
from jitney.serving import layout
from jitney.serving.asgi import is_loopback
from jitney.serving.options import Options

#: In place of a cluster's address: start a new cluster on this machine.
LOCAL = "local"
# The default port of both Ray's proxy and jitney, and where the proxy goes if jitney has it.
_RAYS_PORT, _SPARE_PORT = 8000, 8080


class Started(NamedTuple):
    """A server that has begun to listen."""

    url: str
    grpc_port: int | None
    options: Options
    log: Callable[..., None]
    models: list[Description]


def serve_until_signal(
    address: str,
    paths: Sequence[Path],
    replicas: str,
    cpus: float | None,
    gpus: float,
    watch: float,
    drain_delay: float,
    progress: Callable[[str], None],
    on_start: Callable[[Started], None],
    **options: Any,
) -> None:
    """Serves until SIGINT or SIGTERM. ``options`` are those of :class:`Deployment`."""
    minimum, maximum = replica_range(replicas)
    check_supported(paths)  # Now, since a cluster takes long to start.
    found = len(list(layout.find_models(paths)))
    stages = [count for _, count in pipelines_in(paths).values()]
    groups = max(1, sum(stages) + (found > len(stages)))
    if cpus is None:
        share = thread_budget() / (maximum * groups) if address == LOCAL else 1
        cpus = share // 1 or share * 100 // 1 / 100

    with _listener(options["host"], options["port"]) as listener, _cluster(address, progress):
        for kind, each in {"CPU": cpus, "GPU": gpus}.items():
            needed, present = each * minimum * groups, ray.cluster_resources().get(kind, 0)
            if needed > present:
                shortage = f"the replicas need {needed:g} {kind}s, and the cluster has {present:g}"
                if address == LOCAL:
                    raise Error(f"{shortage}; ask for fewer")
                progress(f"Waiting for nodes: {shortage}")
        deployment = Deployment(paths, replicas, cpus, gpus, **options)
        name = f"jitney-{socket.gethostname()}-{listener.getsockname()[1]}"
        try:
            _start_serve(address, listener.getsockname()[1], progress)
            try:
                handle = serve.run(deployment.replicas(), name=name, route_prefix=None)
            except RuntimeError as error:
                raise LoadError(_why_it_failed(name) or str(error)) from error
            asyncio.run(_serve(deployment, handle, listener, watch, drain_delay, on_start))
        finally:
            if address != LOCAL:
                serve.delete(name)
                deployment.files.publish(None)


def _start_serve(address: str, port: int, progress: Callable[[str], None]) -> None:
    """The first program to start Serve on a cluster sets its HTTP proxy up for everyone."""
    if address == LOCAL:
        serve.start(proxy_location="Disabled")
    elif port == _RAYS_PORT:
        progress(f"If Serve is not running yet, its own HTTP proxy gets port {_SPARE_PORT}")
        serve.start(http_options={"port": _SPARE_PORT})
    else:
        serve.start()


def _why_it_failed(name: str) -> str:
    """Finds a deployment's error in its status, since Ray's exception names only the deployment."""
    application = serve.status().applications.get(name)
    for deployment in application.deployments.values() if application else ():
        if found := re.findall(r"^[\w.]+Error: (.*(?:\n  \S.*)*)", deployment.message, re.M):
            return str(found[-1])
    return ""


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise Error(
            f"cannot listen on {host} port {port}: {error.strerror}; choose another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def _cluster(address: str, progress: Callable[[str], None]) -> Iterator[None]:
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == LOCAL:
        progress("Starting Ray")
        start_cluster(num_cpus=thread_budget(), **quiet)
    else:
        progress(f"Connecting to Ray at {address}")
        ray.init(address, **quiet)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


async def _serve(
    deployment: Deployment,
    handle: Any,
    listener: socket.socket,
    watch: float,
    drain_delay: float,
    on_start: Callable[[Started], None],
) -> None:
    options = deployment.options
    gateway = Gateway(handle, options, public=not is_loopback(listener.getsockname()[0]))
    log = gateway.log
    grpc = None if options.grpc_port is None else gateway.start_grpc()
    config = uvicorn.Config(
        gateway,
        interface="asgi3",
        http=limited_protocol(options.timeout),
        lifespan="off",
        log_level="error",
        proxy_headers=False,
        limit_concurrency=options.max_connections,
        timeout_keep_alive=int(options.timeout),
        timeout_graceful_shutdown=int(options.shutdown_timeout),
    )
    server = uvicorn.Server(config)
    server.capture_signals = contextlib.nullcontext  # type: ignore[assignment,method-assign]
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    running = asyncio.create_task(server.serve([listener]))

    host = f"[{options.host}]" if ":" in options.host else options.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    models = await handle.describe.remote()
    done = threading.Event()
    if watch:
        _watch(deployment, handle, log, watch, done)
    on_start(Started(url, None if grpc is None else grpc.port(), options, log, models))

    await stopping.wait()
    done.set()
    gateway.ready = False
    log("info", "finishing the requests that were accepted")
    await asyncio.sleep(drain_delay)
    server.should_exit = True
    if grpc is not None:
        grpc.close()
    await running
    if grpc is not None:
        await asyncio.to_thread(grpc.wait)


def _watch(
    deployment: Deployment, handle: Any, log: Any, interval: float, done: threading.Event
) -> None:
    rollout = Rollout(deployment, handle, log)

    def run() -> None:
        while not done.wait(interval):
            try:
                rollout.refresh()
            except Exception as error:  # The next poll tries again.
                log("warning", f"cannot roll the change out: {error}")

    threading.Thread(target=run, name="jitney-rollout", daemon=True).start()
