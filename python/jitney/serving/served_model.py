"""Keeps the served versions of one model in line with its files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from jitney.common.folders import manifest_in, tuned_settings
from jitney.errors import LoadError
from jitney.model import Model
from jitney.serving import layout
from jitney.serving.archives import is_archive
from jitney.serving.blueprint import Blueprint, Prepared
from jitney.serving.fingerprints import Fingerprint, content_hash, fingerprint
from jitney.serving.instances import require_permission
from jitney.serving.options import QueueOptions
from jitney.serving.service import Deployed, Service
from jitney.serving.versions import State, Version

if TYPE_CHECKING:
    from jitney.serving.triton_config import Config

_FILE_NAMES = ("model.pt", "model.onnx", "model.pt2", "model.jitney", "model.py")
# Stands for a failure that concerns all versions, such as a config that does not parse.
_WHOLE_MODEL = -1

Announce = Callable[[str, int, Model | Blueprint, Deployed], None]


@dataclass(frozen=True)
class ModelSettings:
    """What one model of a repository does not share with the others."""

    #: The model's file or folder, if it is not one of those that the repository finds.
    path: Path | None = None
    #: In place of the repository's ``load``.
    load: Callable[..., Model] | None = None
    #: Fields of :class:`QueueOptions`. They also override a Triton config.
    queue: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Loader:
    """How a model's files come to be served."""

    service: Service
    #: Opens a file. It also takes ``device``, where a config asks for a GPU.
    load: Callable[..., Model]
    announce: Announce
    queue: Mapping[str, Any]
    #: Whether users' Python may run.
    allows_code: bool
    #: Loads another model of the repository, if it can, before an ensemble that needs it.
    require: Callable[[str], None]


class ServedModel:
    def __init__(self, name: str, path: Path, loader: Loader) -> None:
        self.name, self.path, self._loader, self._service = name, path, loader, loader.service
        self.serving: dict[int, Version] = {}
        #: The versions that the policy wants and that could not be loaded.
        self._failed: dict[int, Version] = {}
        #: The files at the last call of :meth:`update`.
        self.files: Fingerprint | None = None
        self.is_updating = False
        #: For an archive: the settings that a client has registered it with.
        self.overrides: Mapping[str, int] = {}

    @property
    def problem(self) -> str | None:
        return "; ".join(version.problem or "" for version in self._failed.values()) or None

    def size_of(self, files: Fingerprint) -> int:
        """The bytes of the files that :meth:`update` would load."""
        try:
            _, numbers, count = self._read_policy()
        except Exception:  # Loading will report it.
            return 0
        return sum(mark.size for n in numbers[:count] for mark in self._files_of(n, files))

    def override(self, settings: Mapping[str, int]) -> None:
        """Has the next :meth:`update` load the model again, if that changes a setting."""
        if (merged := {**self.overrides, **settings}) != self.overrides:
            self.overrides = merged
            for version in self.serving.values():
                version.files = frozenset()

    def has_retry_due(self, scan: int) -> bool:
        return any(version.is_due(scan) for version in self._failed.values())

    def update(
        self, scan: int, files: Fingerprint, *, retry: bool = False, fatal: bool = False
    ) -> None:
        """Serves the newest versions that load, as many as the policy wants. If none does, what was
        served stays.

        Args:
            files: The files as they were when seen to be complete. Only these are served.
            retry: Also try the versions that have failed before.
            fatal: Raise the error if nothing can be served.
        """
        self.files = files
        before, self._failed = {} if retry else self._failed, {}
        self._error: Exception | None = None
        try:
            config, numbers, count = self._read_policy()
        except Exception as error:  # A bad file must not stop the server.
            self._fail(_known(before, _WHOLE_MODEL, files), error, scan)
            config, numbers, count = None, [], 0
        kept: list[int] = []
        for number in numbers:
            if len(kept) < count:
                own = self._files_of(number, files)
                if number not in self.serving or self.serving[number].files != own:
                    self._try(_known(before, number, own), config, scan)
                kept += [number] if number in self.serving else []
        for number in self.serving.keys() - kept if kept else ():
            self._service.retire(self.name, number)
            self._retired(number, "another version has taken its place")
        if fatal and self._error and not self.serving:
            raise self._error

    def retire(self, why: str) -> None:
        self._service.retire(self.name)
        for number in list(self.serving):
            self._retired(number, why)
        self._failed, self.files = {}, None

    def _retired(self, number: int, why: str) -> None:
        self.serving.pop(number).state = State.RETIRED
        self._service.log("info", f"version {number} is no longer served: {why}", self.name)

    @property
    def _has_version_folders(self) -> bool:
        return self.path.is_dir() and not manifest_in(self.path) and not is_archive(self.path)

    def _read_policy(self) -> tuple["Config | None", list[int], int]:
        """Returns the config, the versions that may be served from the newest on, and how many to
        serve."""
        if not self._has_version_folders:
            return None, [1], 1
        config, numbers, count = None, layout.versions_in(self.path)[::-1], 1
        if (self.path / layout.CONFIG).exists():
            from jitney.serving.triton_config import Config

            config = Config(self.path)
            # An ensemble's version is an empty folder, which git and object stores leave out.
            numbers, count = config.choose(numbers or [1] * config.is_ensemble)
        if not numbers:
            raise LoadError(
                f"'{self.path}' has no version to serve; put the model in its folder 1/"
            )
        return config, numbers, count

    def _files_of(self, number: int, files: Fingerprint) -> Fingerprint:
        """All of the model's files but those of its other versions."""
        if not self._has_version_folders:
            return files
        tops = {mark: mark.path.relative_to(self.path).parts[0] for mark in files}
        return frozenset(
            mark for mark, top in tops.items() if top == str(number) or not top.isdigit()
        )

    def _try(self, version: Version, config: "Config | None", scan: int) -> None:
        if not version.is_due(scan):
            self._failed[version.number] = version
            return
        self.is_updating = True
        try:
            self._load(version, config)
        except Exception as error:  # A bad file must not stop the server.
            self._fail(version, error, scan)
        finally:
            self.is_updating = False

    def _fail(self, version: Version, error: Exception, scan: int) -> None:
        known = version.problem
        version.fail(error, scan)
        self._failed[version.number], self._error = version, self._error or error
        if version.problem != known:
            which = "" if version.number == _WHOLE_MODEL else f"version {version.number} is "
            kept = "; the version before it is still served" if self.serving else ""
            self._service.log("error", f"{which}not loaded: {version.problem}{kept}", self.name)

    def _load(self, version: Version, config: "Config | None") -> None:
        file = self.path
        if config and config.is_ensemble:
            file, version.awaits_others = self.path / layout.CONFIG, True
        elif self._has_version_folders:
            names = config and config.file_names
            file = layout.model_file(self.path / str(version.number), names or _FILE_NAMES)
        version.state = State.LOADING
        version.sha256 = content_hash(file)
        model, queue, config_json = self._prepare(version.number, file, config)
        try:
            # Python code may write into its own folder as it loads.
            is_python = self._has_version_folders and file.suffix == ".py"
            files = self._files_of(version.number, fingerprint(self.path))
            if files != version.files and not is_python:
                raise LoadError(f"'{file}' changed while it was read")
            version.state = State.CHECKED
            queue = replace(queue, **self._loader.queue)
            deployed = self._service.deploy(
                self.name, model, version.number, queue, config_json, sha256=version.sha256
            )
        except Exception:
            if isinstance(model, Blueprint) and model.instances:
                model.instances.stop()
            raise
        if replaced := self.serving.get(version.number):
            replaced.state = State.RETIRED
        version.state, self.serving[version.number] = State.SERVING, version
        self._loader.announce(self.name, version.number, model, deployed)

    def _prepare(self, number: int, file: Path, config: "Config | None") -> Prepared:
        loader, service = self._loader, self._service
        if is_archive(self.path):
            from jitney.serving.archive_models import prepare_archive

            return prepare_archive(self.name, file, service, loader.allows_code, self.overrides)
        is_python = self._has_version_folders and file.suffix == ".py"
        if not config and not is_python:
            queue: QueueOptions = service.options
            if queue.max_batch_size == QueueOptions.max_batch_size:
                tuned = tuned_settings(file).get("max_batch_size")
                queue = replace(queue, max_batch_size=tuned or queue.max_batch_size)
            return Prepared(self._open(file, None), queue, None)
        from jitney.serving import triton_config, triton_models

        config = config or triton_config.Config(self.path)
        if is_python:
            require_permission(loader.allows_code, f"'{file}'")
            return triton_models.prepare_python(self.name, number, file, config, service)
        if not config.is_ensemble:
            return triton_models.prepare_file(self._open(file, config), config, service)
        for step in config.steps:
            loader.require(step.model)
        return triton_models.prepare_ensemble(config, service)

    def _open(self, file: Path, config: "Config | None") -> Model:
        settings: dict[str, Any] = {"threads": self._service.threads_per_worker}
        if config and config.wants_gpu:
            try:
                if not torch.cuda.is_available():
                    raise LoadError("torch finds no GPU")
                return self._loader.load(file, device="cuda", **settings)
            except LoadError as error:
                message = f"config.pbtxt asks for KIND_GPU, but the model runs on the CPU: {error}"
                self._service.log("warning", message, self.name)
        return self._loader.load(file, **settings)


def _known(failed: dict[int, Version], number: int, files: Fingerprint) -> Version:
    """The version that failed with these very files, or else a new one."""
    version = failed.get(number)
    return version if version and version.files == files else Version(number, files)
