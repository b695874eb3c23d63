"""jitney serve --ray"""

import asyncio
import contextlib
import logging
import re
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import jitney
from jitney.serving.asgi import is_loopback

from jitney_cli.announcing import describe_model
from jitney_cli.inputs import with_inputs

LOCAL = "local"


def serve_on_ray(
    address: str,
    paths: Sequence[Path],
    specs: Sequence[str],
    replicas: str,
    cpus: float | None,
    gpus: float,
    watch: float,
    drain_delay: float,
    **options: Any,
) -> None:
    from jitney.ray.deploying import Deployment, pipelines_in, replica_range

    least, most = replica_range(replicas)
    found = len(list(jitney.serving.layout.find_models(paths)))
    stages = [count for _, count in pipelines_in(paths).values()]
    groups = max(1, sum(stages) + (found > len(stages)))
    if cpus is None:
        share = jitney.thread_budget() / (most * groups) if address == LOCAL else 1
        cpus = share // 1 or share * 100 // 1 / 100
    if specs:
        loading = {key: options[key] for key in ("op_libraries", "method")}
        model = with_inputs(jitney.load(paths[0], optimize=False, **loading), specs)
        options["interface"] = model.signature, model.example
        del model

    with _listener(options["host"], options["port"]) as listener, _cluster(address):
        import ray
        from ray import serve

        for kind, each in {"CPU": cpus, "GPU": gpus}.items():
            needed, present = each * least * groups, ray.cluster_resources().get(kind, 0)
            if needed > present:
                lack = f"the replicas need {needed:g} {kind}s, and the cluster has {present:g}"
                if address == LOCAL:
                    raise jitney.Error(f"{lack}; ask for fewer")
                click.echo(f"Waiting for nodes: {lack}", err=True)
        deployment = Deployment(paths, replicas, cpus, gpus, **options)
        name = f"jitney-{socket.gethostname()}-{listener.getsockname()[1]}"
        try:
            serve.start(proxy_location="Disabled")
            try:
                handle = serve.run(deployment.replicas(), name=name, route_prefix=None)
            except RuntimeError as error:
                raise jitney.LoadError(_why_it_failed(name) or str(error)) from error
            asyncio.run(_serve(deployment, handle, listener, watch, drain_delay))
        finally:
            if address != LOCAL:
                serve.delete(name)
                deployment.files.publish(None)


def _why_it_failed(name: str) -> str:
    """Ray's own error names only the deployment, whose status has the traceback."""
    from ray import serve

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
        raise jitney.Error(
            f"cannot listen on {host} port {port}: {error.strerror}; choose another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def _cluster(address: str) -> Iterator[None]:
    import ray
    from jitney.ray.loopback import start_cluster

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == LOCAL:
        click.echo("Starting Ray", err=True)
        start_cluster(num_cpus=jitney.thread_budget(), **quiet)
    else:
        click.echo(f"Connecting to Ray at {address}", err=True)
        ray.init(address, **quiet)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


async def _serve(
    deployment: Any, handle: Any, listener: socket.socket, watch: float, drain_delay: float
) -> None:
    import uvicorn
    from jitney.ray.gateway import Gateway
    from jitney.serving.grpc_server import GrpcServer

    options = deployment.options
    gateway = Gateway(handle, options, public=not is_loopback(listener.getsockname()[0]))
    log = gateway.log
    grpc = None if options.grpc_port is None else GrpcServer(gateway)
    config = uvicorn.Config(
        gateway,
        interface="asgi3",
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
    for name, version, signature, example, deployed in await handle.describe.remote():
        describe_model(url, options, log, name, version, signature, example, deployed)
    more = "" if grpc is None else f", and gRPC on port {grpc.port}"
    done = threading.Event()
    if watch:
        _watch(deployment, handle, log, watch, done)
    click.echo(f"Serving on {url} (Ray Serve){more}")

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
        await asyncio.to_thread(grpc.stop, options.shutdown_timeout if gateway.busy else 1)


def _watch(deployment: Any, handle: Any, log: Any, interval: float, done: threading.Event) -> None:
    from jitney.ray.rollout import Rollout

    rollout = Rollout(deployment, handle, log)

    def run() -> None:
        while not done.wait(interval):
            try:
                rollout.refresh()
            except Exception as error:  # It is tried again at the next look.
                log("warning", f"cannot roll the change out: {error}")

    threading.Thread(target=run, name="jitney-rollout", daemon=True).start()
