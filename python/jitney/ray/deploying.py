"""Builds a Ray Serve application from a model repository."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.requests import Request
from starlette.responses import Response

from jitney.common.files import StrPath
from jitney.common.folders import SPLIT
from jitney.errors import Error, LoadError
from jitney.model.backends.pipeline import read_split
from jitney.model.signature import Signature
from jitney.ray.config import LIBRARIES, ReplicaConfig
from jitney.ray.gateway import Gateway, screening_service
from jitney.ray.loopback import keep_replica_on_loopback
from jitney.ray.replica import Replica
from jitney.ray.routing import PinningRouter
from jitney.ray.stage import Stage
from jitney.ray.store import ON_THE_HEAD, FileStore
from jitney.ray.unsupported import check_supported
from jitney.serving import layout
from jitney.serving.options import Options
from jitney.verify.probes import Values

Replicas = int | str | Sequence[int]

_COMMON: dict[str, Any] = {
    "health_check_period_s": 2,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False},
}
# The gateway never blocks, so Ray's extra threads would only add handoffs to each request.
_ONE_THREAD = {
    "env_vars": {
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    }
}
# The autoscaler adds replicas when each has more than this many calls in flight.
_TARGET_LOAD = 4


def replica_range(replicas: Replicas) -> tuple[int, int]:
    text = str(replicas) if isinstance(replicas, int | str) else ":".join(map(str, replicas))
    match = re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", text)
    minimum, maximum = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= minimum <= maximum:
        raise Error(f"replicas is {replicas!r}; give N or MIN:MAX, from 1 up")
    return minimum, maximum


def pipelines_in(paths: Sequence[Path]) -> dict[str, tuple[Path, int]]:
    """Maps the name of each split model to its folder and its number of stages."""
    folders = {name: path for name, path in layout.find_models(paths) if (path / SPLIT).is_file()}
    return {name: (path, len(read_split(path)["files"])) for name, path in folders.items()}


class Deployment:
    """Uploads a repository to the cluster. :func:`application` describes the arguments."""

    def __init__(
        self,
        paths: StrPath | Sequence[StrPath],
        replicas: Replicas = 1,
        cpus: float = 1,
        gpus: float = 0,
        *,
        op_libraries: Iterable[StrPath] = (),
        method: str | None = None,
        optimize: bool = True,
        allow_native_code: bool = False,
        strict_readiness: bool = True,
        interface: tuple[Signature, Values] | None = None,
        **options: Any,
    ) -> None:
        given = layout.local_paths([paths] if isinstance(paths, str | PathLike) else paths)
        self.paths = [layout.absolute(path) for path in given]
        self.options = Options.of(options)
        screening_service(self.options).stop()  # A bad key or origin fails here, not in a replica.
        self._range, self._resources = replica_range(replicas), {"num_cpus": cpus, "num_gpus": gpus}
        if not (0 <= cpus < 2**16 and 0 <= gpus < 2**16):
            raise Error(f"cpus is {cpus} and gpus is {gpus}; neither may be negative")
        if missing := [path for path in self.paths if not path.exists()]:
            raise LoadError(f"cannot load '{missing[0]}': there is no such file or folder")
        check_supported(self.paths)
        self._pipelines = pipelines_in(self.paths)

        self.files = FileStore(":".join(map(str, self.paths)))
        self.release = self.files.upload_models(self.paths)
        self._only_pipelines = self.release.keys() == self._pipelines.keys()
        if not self.release:
            raise LoadError(
                "there is no model to serve; a repository has NAME.pt or NAME/1/model.pt"
            )
        self.release[LIBRARIES] = {
            f"libraries/{index}/{Path(library).name}": self.files.upload(Path(library))
            for index, library in enumerate(op_libraries)
        }
        self.files.publish(self.release)
        settings = asdict(self.options) | {
            "allow_native_code": allow_native_code,
            "strict_readiness": strict_readiness,
        }
        # A pipeline's workers only wait for its stages.
        if self._pipelines and not self.options.workers:
            settings["workers"] = 1 + self._range[1] * max(n for _, n in self._pipelines.values())
        self._config = ReplicaConfig(
            self.files,
            [path.name for path in self.paths],
            max(1, math.floor(cpus)),
            "cuda" if gpus else "cpu",
            method,
            optimize,
            interface,
            settings,
        )

    def replicas(self) -> serve.Application:
        """The application of the replicas and stages. It has no HTTP route: a gateway calls it."""
        minimum, maximum = self._range
        scaling: dict[str, Any] = {"num_replicas": minimum}
        if minimum < maximum:
            bounds = {"min_replicas": minimum, "max_replicas": maximum}
            delays = {"upscale_delay_s": 5, "look_back_period_s": 10, "metrics_interval_s": 2}
            scaling = {
                "autoscaling_config": bounds | delays | {"target_ongoing_requests": _TARGET_LOAD}
            }
        scaling |= _COMMON | {"graceful_shutdown_timeout_s": self.options.shutdown_timeout}
        stages = {}
        for number, (name, (_, count)) in enumerate(self._pipelines.items()):
            manifest = next(file for file in self.release[name] if Path(file).name == SPLIT)
            deployment = serve.deployment(Stage).options(
                ray_actor_options=self._resources, max_ongoing_requests=2 * _TARGET_LOAD, **scaling
            )
            stages[manifest] = [
                deployment.options(name=f"Stage_{number}_{index}").bind(self._config, name, index)
                for index in range(count)
            ]
        router: Any = f"{PinningRouter.__module__}:{PinningRouter.__name__}"
        return (
            serve.deployment(Replica)
            .options(
                ray_actor_options={"num_cpus": 0} if self._only_pipelines else self._resources,
                max_ongoing_requests=2 * self.options.max_batch_size,
                request_router_config=RequestRouterConfig(request_router_class=router),
                **scaling,
            )
            .bind(self._config, stages)
        )


class Ingress:
    """The gateway, behind Ray's HTTP proxy."""

    async def __init__(self, replicas: Any, options: Options) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        self._gateway = Gateway(replicas, options)
        if options.grpc_port is not None:
            self._grpc = self._gateway.start_grpc()

    async def __call__(self, request: Request) -> Response:
        sent: dict[str, Any] = {"status": 499, "headers": []}
        parts: list[bytes] = []

        async def send(event: Mapping[str, Any]) -> None:
            sent.update(event)
            parts.append(event.get("body", b""))

        await self._gateway(request.scope, request.receive, send)
        headers = {name.decode(): value.decode() for name, value in sent["headers"]}
        return Response(b"".join(parts), sent["status"], headers)


def application(
    paths: StrPath | Sequence[StrPath],
    replicas: Replicas = 1,
    cpus: float = 1,
    gpus: float = 0,
    **options: Any,
) -> serve.Application:
    """Builds an application for ``serve.run`` or ``serve deploy``. It connects to Ray to upload the
    files.

    Args:
        paths: As for ``jitney serve``.
        replicas: A number, or ``"MIN:MAX"`` to autoscale. Each stage of a pipeline gets that many.
        cpus: The CPUs of each replica. ``gpus`` is its GPUs; with any, models run on ``cuda``.
        options: ``op_libraries``, ``method``, ``optimize``, ``allow_native_code``,
            ``strict_readiness``, and the fields of :class:`jitney.serving.Options`. ``host`` is
            for gRPC only: HTTP is Ray's.
    """
    deployment = Deployment(paths, replicas, cpus, gpus, **options)
    return (
        serve.deployment(Ingress)
        .options(
            # The gateway runs on the head node, whose loss ends the cluster anyway.
            ray_actor_options={"num_cpus": 0, "resources": ON_THE_HEAD, "runtime_env": _ONE_THREAD},
            max_ongoing_requests=deployment.options.max_connections,
            **_COMMON,
        )
        .bind(deployment.replicas(), deployment.options)
    )


def build(args: Mapping[str, Any]) -> serve.Application:
    """For a config file's ``import_path``. Its ``args`` are those of :func:`application`."""
    return application(**args)
