"""A replica: the C++ runtime and its batcher, on its own copy of the repository."""

import asyncio
import functools
import re
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray import serve

from jitney._native import native, set_thread_budget
from jitney.common.folders import SPLIT
from jitney.errors import LoadError
from jitney.model import Model, load
from jitney.model.backends.pipeline import Pipeline, read_split
from jitney.model.signature import Signature
from jitney.ray.config import LIBRARIES, ReplicaConfig
from jitney.ray.messages import LOST_OWNER, Request, Step
from jitney.ray.stage import run_stages
from jitney.ray.store import Release
from jitney.serving import Repository
from jitney.serving.blueprint import Blueprint
from jitney.serving.responses import Response, refusal
from jitney.serving.service import Deployed
from jitney.verify.probes import Values

_POLL_SECONDS = 1.0

#: A served model's name, version, signature and example, and whether its requests are batched.
Description = tuple[str, int, Signature, Values, Deployed]


class Replica:
    """Serves the models. ``stages`` maps each pipeline's manifest path to its stages' handles."""

    async def __init__(self, config: ReplicaConfig, stages: Mapping[str, Sequence[Any]]) -> None:  # type: ignore[misc]
        # Warming a pipeline up waits for its stages, which Ray forbids on the event loop.
        await asyncio.to_thread(self._start, config, stages)

    def _start(self, config: ReplicaConfig, stages: Mapping[str, Sequence[Any]]) -> None:
        # Pillow warns about malformed metadata, with which clients could flood the log.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        self._config, self._stages = config, stages
        self._id = serve.get_replica_context().replica_id.unique_id
        self._folder, self._libraries = config.set_up(self)
        if stages:  # A worker that waits for a stage uses no core.
            set_thread_budget(max(config.threads, config.options["workers"]))
        self._lock, self._in_flight = threading.Lock(), 0
        self._present: dict[str, str] = {}
        self._served: dict[str, tuple[int, Model, Deployed]] = {}
        self._release = config.files.release() or {}
        self._mirror(self._release)
        try:
            self._repository = Repository(
                [
                    self._folder / str(index) / path_name
                    for index, path_name in enumerate(config.path_names)
                ],
                announce=self._announce,
                load=self._load,
                **config.options,
            )
        except LoadError as error:
            raise LoadError(self._with_users_paths(str(error))) from None
        threading.Thread(target=self._poll_releases, name="jitney-releases", daemon=True).start()

    async def answer(self, requests: list[Request]) -> tuple[list[Response], float]:
        """Returns the responses, and the time for one request, without its wait in the queue."""
        start, service = time.perf_counter(), self._repository.service
        concurrent = self._in_flight = self._in_flight + len(requests)
        try:
            responses = await asyncio.gather(
                *(asyncio.wrap_future(service.handle(*request)) for request in requests)
            )
        finally:
            self._in_flight -= len(requests)
        return responses, (time.perf_counter() - start) / concurrent

    async def step(self, request: Request, step: Step, owner: str | None) -> tuple[Response, str]:
        """Answers a step of a sequence that ``owner`` holds. Also returns this replica's id."""
        stateful = step.model in self._served and self._served[step.model][1].stateful
        if stateful and not step.starts and owner != self._id:
            # This replica does not own the sequence, so any state under that id here is stale.
            what = "was lost with the replica that held its state"
            status, what = (410, what) if owner else (400, f"has not begun, has ended, or {what}")
            message = f"the sequence '{step.sequence}' {what}; begin it with sequence_start"
            return refusal(status, message), LOST_OWNER
        return (await self.answer([request]))[0][0], self._id

    async def metrics(self, request: Request) -> Response:
        return await asyncio.wrap_future(self._repository.service.handle(*request))

    async def try_release(self, release: Release) -> dict[str, str]:
        """Serves ``release`` here, and returns the error of each model that failed to load."""
        return await asyncio.to_thread(self._switch, release)

    async def describe(self) -> list[Description]:
        return [
            (name, version, model.signature, model.example, deployed)
            for name, (version, model, deployed) in self._served.items()
        ]

    def _poll_releases(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                if (release := self._config.files.release()) and release != self._release:
                    self._switch(release)
                    self._release = release
            except Exception as error:  # The head may be restarting.
                self._repository.service.log("warning", f"cannot fetch the models: {error}")

    def _switch(self, release: Release) -> dict[str, str]:
        with self._lock:
            self._mirror(release)
            problems = self._repository.catch_up()
            self._served = {name: v for name, v in self._served.items() if name in release}
            return {name: self._with_users_paths(text) for name, text in problems.items()}

    def _with_users_paths(self, message: str) -> str:
        return re.sub(rf"{re.escape(str(self._folder))}/\d+/", "", message)

    def _mirror(self, release: Release) -> None:
        wanted: dict[str, str] = {}
        for name, files in release.items():
            # A pipeline's weights go only to its stages.
            manifests = {file: digest for file, digest in files.items() if file in self._stages}
            wanted |= {} if name == LIBRARIES else manifests or files
        for file, digest in wanted.items():
            if self._present.get(file) != digest:
                self._config.files.download(digest, self._folder / file)
        for file in self._present.keys() - wanted.keys():
            (self._folder / file).unlink()
            for parent in Path(file).parents[:-3]:  # An empty folder would look like a version.
                if not any((self._folder / parent).iterdir()):
                    (self._folder / parent).rmdir()
        self._present = wanted

    def _load(self, path: Path, threads: int, allow_native_code: bool, device: str = "") -> Model:
        config = self._config
        if not (path / SPLIT).is_file():
            model = load(
                path,
                device or config.device,
                self._libraries,
                config.method,
                threads=threads,
                optimize=config.optimize,
                allow_native_code=allow_native_code,
            )
            return model.with_signature(*config.interface) if config.interface else model
        manifest = read_split(path)
        handles = self._stages.get(str(path.relative_to(self._folder) / SPLIT), ())
        if len(handles) < len(manifest["files"]):
            raise LoadError("it has more stages than there are deployments; restart the server")
        seconds = self._config.options["queue_timeout"] + self._config.options["run_timeout"]
        run = functools.partial(run_stages, handles, manifest["sha256"], seconds)
        self._latest_pipeline = Pipeline(manifest, run)

        def host(*_: object) -> Pipeline:
            return self._latest_pipeline

        return Model(native.Model(path, "cpu", [], "", None, host, True, allow_native_code, False))

    def _announce(
        self, name: str, version: int, model: Model | Blueprint, deployed: Deployed
    ) -> None:
        assert isinstance(model, Model)  # The store refuses the other kinds.
        self._served[name] = version, model, deployed
        if model.info.format == "pipeline" and deployed.batches:
            self._latest_pipeline.has_rows = [bool(spec.shape) for spec in model.signature.inputs]
