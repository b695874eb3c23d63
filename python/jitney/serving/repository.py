"""Loads, reloads and retires a service's models as their files change."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jitney._native import thread_budget
from jitney.common.files import StrPath
from jitney.common.folders import manifest_in, tuned_settings
from jitney.errors import Error, InputError, LoadError
from jitney.model import Model, load
from jitney.serving import layout
from jitney.serving.layout import Fingerprint
from jitney.serving.options import QueueOptions
from jitney.serving.service import Deployed, Service

# A model is retired only after this many scans without its files, so that they can be replaced.
_SCANS_BEFORE_RETIRING = 3


@dataclass
class _Entry:
    path: Path
    #: The model's files at the last attempt to load it, and at the last scan.
    tried: Fingerprint | None = None
    seen: Fingerprint | None = None
    #: The files from which each served version was loaded.
    versions: dict[int, Fingerprint] = field(default_factory=dict)
    #: The number of scans in a row that did not find the model.
    missing: int = 0
    unloaded: bool = False
    problem: str | None = None


class Repository:
    """A :class:`Service` for the models under some paths.

    Args:
        paths: Model files, each named after its stem; Triton's model folders; or folders of either.
        allow_control: Whether clients may load and unload the models that are there.
        allow_native_code: Whether ``.pt2`` files in folders are loaded.
        announce: Called for each model version when it begins to be served.
        load: Takes a path, ``threads`` and ``allow_native_code``, as :func:`jitney.load` does.
        options: The fields of :class:`Options`.
    """

    def __init__(
        self,
        paths: Sequence[StrPath],
        *,
        allow_control: bool = False,
        allow_native_code: bool = False,
        announce: Callable[[str, int, Model, Deployed], None] = lambda *_: None,
        load: Callable[..., Model] = load,
        **options: Any,
    ) -> None:
        self._paths = layout.local_paths(paths)
        self._allow_native_code, self._open, self._announce = allow_native_code, load, announce
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        found = list(layout.find_models(self._paths))
        tuned = tuned_settings(found[0][1]) if len(found) == 1 else {}
        if options.get("workers") is None and tuned.get("cores") == thread_budget():
            options["workers"] = tuned["workers"]
        self.service = Service(control=self._control if allow_control else None, **options)

        problems = []
        for name, path in found:
            if name in self._entries:
                raise Error(f"two models would be named '{name}'; rename '{path}'")
            self._entries[name] = _Entry(path)
            if problem := self._load(name, fatal=path in self._paths):
                problems.append(f"\n  {name}: {problem}")
        if not allow_control and not any(entry.versions for entry in self._entries.values()):
            raise LoadError(
                f"there is no model to serve in {', '.join(map(str, self._paths))}"
                + ("".join(problems) or "; a repository has NAME.pt or NAME/1/model.pt")
            )

    def watch(self, interval: float = 1.0) -> None:
        """Calls :meth:`refresh` from a thread, every ``interval`` seconds until :meth:`close`."""

        def run() -> None:
            while not self._stopping.wait(interval):
                try:
                    self.refresh()
                except OSError as error:
                    self.service.log("warning", f"cannot read the repository: {error}")

        threading.Thread(target=run, name="jitney-repository", daemon=True).start()

    def close(self) -> None:
        """Stops watching."""
        self._stopping.set()

    def refresh(self) -> None:
        """Scans once. Loads each model whose files have changed but are the same as in the last
        scan."""
        with self._lock:
            present = self._discover()
            for name, entry in list(self._entries.items()):
                files, before = layout.fingerprint(entry.path), entry.seen
                entry.seen = files
                entry.missing = 0 if name in present else entry.missing + 1
                if entry.missing >= _SCANS_BEFORE_RETIRING:
                    self._retire(name, None, "its files have gone")
                    del self._entries[name]
                elif files and files == before != entry.tried and not entry.unloaded:
                    self._load(name)

    def catch_up(self) -> dict[str, str]:
        """Applies all changes now, for files that are known to be complete. Returns the problem of
        each model that has one."""
        for _ in range(_SCANS_BEFORE_RETIRING):
            self.refresh()
        return {name: entry.problem for name, entry in self._entries.items() if entry.problem}

    def _discover(self) -> set[str]:
        found = dict(reversed(list(layout.find_models(self._paths))))
        for name, path in found.items():
            self._entries.setdefault(name, _Entry(path)).path = path
        return set(found)

    def _control(self, name: str, load: bool) -> None:
        """Loads or unloads for a client. The name is only looked up, and never used as a path."""
        with self._lock:
            try:
                self._discover()
            except OSError as error:
                raise Error(f"the repository cannot be read: {error.strerror}") from None
            if name not in self._entries:
                raise InputError(f"there is no model '{name}' in the repository")
            self._entries[name].unloaded = not load
            if not load:
                self._retire(name, "it was unloaded", "it was unloaded")
            elif problem := self._load(name):
                raise InputError(layout.relative_to_repository(problem, self._entries[name].path))

    def _retire(self, name: str, problem: str | None, why: str) -> None:
        self.service.set_problem(name, problem)
        if self._entries[name].versions:
            self.service.retire(name)
        self._entries[name].versions.clear()
        self.service.log("info", f"no longer served: {why}", name)
        _release_memory()

    def _load(self, name: str, fatal: bool = False) -> str | None:
        """Loads a model. On failure, returns the problem and keeps serving what was served."""
        entry = self._entries[name]
        entry.tried = entry.seen = layout.fingerprint(entry.path)
        problem = None
        try:
            wanted = self._deploy_versions(name, entry)
            for version in set(entry.versions).difference(wanted):
                self.service.retire(name, version)
                del entry.versions[version]
        except Exception as error:  # A bad file must not stop the server.
            if fatal:
                raise
            problem = str(error)
            kept = "; the version before it is still served" if entry.versions else ""
            self.service.log("error", f"not loaded: {problem}{kept}", name)
        self.service.set_problem(
            name, problem and layout.relative_to_repository(problem, entry.path)
        )
        entry.problem = problem
        _release_memory()
        return problem

    def _deploy_versions(self, name: str, entry: _Entry) -> list[int]:
        path, files = entry.path, entry.tried or frozenset()
        if not path.is_dir() or manifest_in(path):
            self._deploy(name, 1, path, files, None)
            return [1]
        config, present = None, layout.versions_in(path)
        if (path / layout.CONFIG).exists():
            from jitney.serving.triton_config import Config

            config = Config(path / layout.CONFIG)
        wanted = config.choose(present) if config else present[-1:]
        if not wanted:
            raise LoadError(f"'{path}' has no version to serve; put the model in its folder 1/")
        for version in wanted:
            others = tuple(f"{path / str(other)}/" for other in present if other != version)
            own = frozenset(mark for mark in files if not mark[0].startswith(others))
            file = layout.model_file(path / str(version), config.filename if config else None)
            self._deploy(name, version, file, own, config)
        return wanted

    def _deploy(self, name: str, version: int, file: Path, files: Fingerprint, config: Any) -> None:
        entry, service = self._entries[name], self.service
        if entry.versions.get(version) == files:
            return
        tuned = tuned_settings(file)
        # A file that the user named is trusted. One that was found in a folder needs permission.
        trusted = self._allow_native_code or file in self._paths
        model = self._open(file, threads=service.threads_per_worker, allow_native_code=trusted)
        if config is None:
            queue = service.options
            if tuned.get("max_batch_size") and queue.max_batch_size == QueueOptions.max_batch_size:
                queue = replace(queue, max_batch_size=tuned["max_batch_size"])
            deployed = service.deploy(name, model, version, queue)
        else:
            model = config.apply(model)
            deployed = service.deploy(
                name, model, version, config.queue(service.options), config.as_json()
            )
        entry.versions[version] = files
        self._announce(name, version, model, deployed)


def _release_memory() -> None:
    """Returns freed memory to the system. glibc keeps it, so reloads would look like a leak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
