"""Loads, reloads and retires a service's models as their files change."""

import difflib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jitney._native import thread_budget
from jitney.common.files import StrPath
from jitney.common.folders import tuned_settings
from jitney.errors import Error, InputError, LoadError
from jitney.model import Model, load
from jitney.serving import layout, registration
from jitney.serving.archives import is_archive
from jitney.serving.closing import closer
from jitney.serving.fingerprints import Fingerprint, fingerprint
from jitney.serving.options import QueueOptions
from jitney.serving.residency import OnDemand, Residency
from jitney.serving.served_model import Announce, Loader, ModelSettings, ServedModel
from jitney.serving.service import Service

# A model is retired only after this many scans without its files, so that they can be replaced.
_SCANS_BEFORE_RETIRING = 3
# Loading at the start reports its progress once it has taken this long.
_QUIET_SECONDS = 1.0
_IDLE_CHECK_SECONDS = 0.5


@dataclass
class _Entry:
    model: ServedModel
    #: The model's files at the last scan.
    seen: Fingerprint | None = None
    #: The number of scans in a row that did not find the model.
    missing: int = 0
    unloaded: bool = False
    #: Other files or folders that would have the same name.
    rivals: list[Path] = field(default_factory=list)
    #: It could not be loaded at the start, and has not been served since.
    blocks_readiness: bool = False

    @property
    def problem(self) -> str | None:
        if self.unloaded:
            return "it was unloaded"
        clashes = (
            f"'{rival}' is ignored, since '{self.model.path}' has the same name; rename one"
            for rival in self.rivals
        )
        return "; ".join(filter(None, [self.model.problem, *clashes])) or None


class Repository:
    """A :class:`Service` for the models under some paths.

    Args:
        paths: Model files, each named after its stem; Triton's model folders; TorchServe's
            archives; or folders of those.
        models: Settings for single models, by name.
        on_demand: Load each model on its first request, and unload it when it is idle.
        allow_control: Whether clients may load and unload the models that are there.
        allow_native_code: Whether users' Python runs, and ``.pt2`` files in folders are loaded.
        strict_readiness: Whether a model that cannot be loaded at the start keeps the server from
            reporting that it is ready.
        load_now: Pass ``False`` to call :meth:`load_all` later, such as once the port is open.
        announce: Called for each model version when it begins to be served.
        load: Takes a path, ``threads`` and ``allow_native_code``, as :func:`jitney.load` does, and
            ``device`` if a Triton config asks for a GPU.
        options: The fields of :class:`Options`.
    """

    def __init__(
        self,
        paths: Sequence[StrPath],
        *,
        models: Mapping[str, ModelSettings] | None = None,
        on_demand: OnDemand | None = None,
        allow_control: bool = False,
        allow_native_code: bool = False,
        strict_readiness: bool = True,
        load_now: bool = True,
        announce: Announce = lambda *_: None,
        load: Callable[..., Model] = load,
        **options: Any,
    ) -> None:
        self._settings = dict(models or {})
        named = {n: layout.local_paths([s.path])[0] for n, s in self._settings.items() if s.path}
        given = layout.local_paths(paths)
        self._paths = [*given, *named.values()]
        self._may_be_empty, self._is_strict = allow_control, strict_readiness
        self._allows_native_code, self._load, self._announce = allow_native_code, load, announce
        self._scanner, self._scans = layout.Scanner(given, named), 0
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        found = layout.find_models(given, named)
        _check_settings(self._settings, [name for name, _ in found])
        tuned = tuned_settings(found[0][1]) if len(found) == 1 else {}
        if options.get("workers") is None and tuned.get("cores") == thread_budget():
            options["workers"] = tuned["workers"]
        self.service = Service(
            control=self._control if allow_control else None,
            load_on_demand=self._load_on_demand if on_demand else None,
            register_archive=self._register if allow_control else None,
            **options,
        )
        self._residency = on_demand and Residency(on_demand, self.service, self._retire)
        self._is_ready = False
        self.service.set_ready(False)
        for name, path in found:
            if name in self._entries:
                raise Error(f"two models would be named '{name}'; rename '{path}'")
            self._add(name, path)
            if not on_demand:
                self.service.set_loading(name)
        self._scanner.scan()
        if load_now:
            self.load_all()

    def load_all(self) -> None:
        """Loads the models that were found, unless they load on demand. Raises if one that was
        named directly cannot be served, or if none can."""
        with self._lock:
            if self._residency:
                self._repeat(_IDLE_CHECK_SECONDS, self._unload_idle)
                if missing := [path for path in self._paths if not path.exists()]:
                    raise LoadError(f"cannot load '{missing[0]}': there is no such file or folder")
            else:
                self._load_each()
            has_model = any(e.model.serving or self._residency for e in self._entries.values())
            if not has_model and not self._may_be_empty:
                problems = "".join(
                    f"\n  {name}: {problem}" for name, problem in self._problems().items()
                )
                raise LoadError(
                    f"there is no model to serve in {', '.join(map(str, self._paths))}"
                    + (problems or "; a repository has NAME.pt or NAME/1/model.pt")
                )
            if blocking := [
                name for name, entry in self._entries.items() if entry.blocks_readiness
            ]:
                self.service.log(
                    "warning",
                    f"not ready until these load or are removed: {', '.join(blocking)}; "
                    "--no-strict-readiness ignores them",
                )
            self._update_readiness()

    def watch(self, interval: float = 1.0) -> None:
        """Calls :meth:`refresh` from a thread, every ``interval`` seconds until :meth:`close`."""

        def refresh() -> None:
            try:
                self.refresh()
            except OSError as error:
                self.service.log("warning", f"cannot read the repository: {error}")

        self._repeat(interval, refresh)

    def close(self) -> None:
        """Stops watching, and unloading idle models."""
        self._stopping.set()

    def refresh(self) -> None:
        """Scans once. Loads each model whose files have changed but are the same as in the last
        scan."""
        with self._lock:
            self._scans += 1
            present = self._discover()
            for name, entry in list(self._entries.items()):
                model = entry.model
                files, before = fingerprint(model.path), entry.seen
                entry.seen = files
                entry.missing = 0 if name in present else entry.missing + 1
                is_due = files != model.files or model.has_retry_due(self._scans)
                if entry.missing >= _SCANS_BEFORE_RETIRING:
                    self.service.set_on_demand(name, False)
                    self._retire(name, "its files have gone")
                    self.service.set_problem(name, None)
                    del self._entries[name]
                elif self._residency and not model.serving:
                    if model.problem and files != model.files:  # The new files may be right.
                        self._retire(name, "")
                        self._publish(entry)
                elif files and files == before and is_due and not entry.unloaded:
                    self._update(entry, files)
            self._update_readiness()

    def catch_up(self) -> dict[str, str]:
        """Applies all changes now, for files that are known to be complete. Returns the problem of
        each model that has one."""
        for _ in range(_SCANS_BEFORE_RETIRING):
            self.refresh()
        return self._problems()

    def _add(self, name: str, path: Path) -> None:
        own = self._settings.get(name, ModelSettings())
        load, allows_native_code, named = (
            own.load or self._load,
            self._allows_native_code,
            self._paths,
        )

        def load_if_trusted(file: Path, **settings: Any) -> Model:
            # A file that the user named is trusted. One found in a folder needs permission.
            return load(file, allow_native_code=allows_native_code or file in named, **settings)

        loader = Loader(
            self.service,
            load_if_trusted,
            self._announce,
            own.queue,
            allows_native_code,
            self._require,
        )
        self._entries[name] = _Entry(ServedModel(name, path, loader))
        self.service.set_on_demand(name, self._residency is not None)

    def _load_each(self) -> None:
        quiet_until = time.monotonic() + _QUIET_SECONDS
        for done, (name, entry) in enumerate(self._entries.items()):
            model = entry.model
            if time.monotonic() > quiet_until:
                self.service.log("info", f"loading model {done + 1} of {len(self._entries)}", name)
            entry.seen = fingerprint(model.path)
            model.update(self._scans, entry.seen, fatal=model.path in self._paths)
            entry.blocks_readiness = self._is_strict and layout.is_meant_as_a_model(model.path)
            self._publish(entry)

    def _load_on_demand(self, name: str) -> None:
        with self._lock:
            entry = self._entries.get(name)
            if entry and not entry.model.serving and not entry.unloaded:
                self._update(entry, fingerprint(entry.model.path))

    def _require(self, name: str) -> None:
        """Called while an ensemble loads, and so under the lock."""
        entry = self._entries.get(name)
        if entry and entry.model.is_updating:
            raise LoadError(f"it is one of its own steps, through '{name}'")
        if entry and not entry.model.serving and not entry.unloaded:
            self._update(entry, fingerprint(entry.model.path))

    def _unload_idle(self) -> None:
        with self._lock:
            if self._residency:
                self._residency.unload_idle()

    def _retire(self, name: str, why: str) -> None:
        self._entries[name].model.retire(why)
        if self._residency:
            self._residency.forget(name)

    def _repeat(self, interval: float, step: Callable[[], None]) -> None:
        stopping = self._stopping

        def run() -> None:
            while not stopping.wait(interval):
                step()

        def stop() -> None:
            stopping.set()
            if thread is not threading.current_thread():
                thread.join()

        thread = threading.Thread(target=run, name="jitney-repository", daemon=True)
        thread.start()
        # An exiting interpreter would end the thread in the middle of a load, which aborts.
        closer(self, stop)

    def _problems(self) -> dict[str, str]:
        return {name: entry.problem for name, entry in self._entries.items() if entry.problem}

    def _discover(self) -> set[str]:
        known_problems, paths = self._scanner.problems, defaultdict(list)
        for name, path in self._scanner.scan():
            paths[name].append(path)
        for path, problem in self._scanner.problems.items() - known_problems.items():
            self.service.log(
                "warning", f"cannot read '{path}': {problem}; its models stay as they are"
            )
        for name, found in paths.items():
            if name not in self._entries:
                self._add(name, found[0])
            entry = self._entries[name]
            if entry.model.path not in found:
                entry.model.path = found[0]
            if (rivals := [path for path in found if path != entry.model.path]) != entry.rivals:
                entry.rivals = rivals
                self._publish(entry)
                if rivals:
                    self.service.log("warning", entry.problem or "", name)
        return set(paths)

    def _control(self, name: str, load: bool) -> None:
        """Loads or unloads for a client. The name is only looked up, and never used as a path."""
        with self._lock:
            self._discover()
            if name not in self._entries:
                raise InputError(f"there is no model '{name}' in the repository")
            entry = self._entries[name]
            entry.unloaded = not load
            self.service.set_on_demand(name, load and self._residency is not None)
            if load:
                self._update(entry, fingerprint(entry.model.path), retry=True)
            else:
                self._publish(entry)
                self._retire(name, "it was unloaded")
            self._update_readiness()
            if load and (problem := entry.model.problem):
                raise InputError(layout.relative_to_repository(problem, entry.model.path))

    def _register(self, name: str, parameters: Mapping[str, str]) -> str:
        """Registers an archive of the store for a client or, given a ``name``, scales it."""
        settings, is_scaling = registration.settings_in(parameters), bool(name)
        with self._lock:
            present = self._discover()
            if not is_scaling:
                name = self._name_archive(parameters, present)
            model = self._entries[name].model
            before = model.overrides
            model.override(settings)
        try:
            self._control(name, load=True)
        except InputError:
            model.overrides = before
            raise
        if is_scaling:
            return (
                f"Workers scaled to {settings.get('minWorkers', 'the default')} for model: {name}"
            )
        return f'Model "{name}" registered'

    def _name_archive(self, parameters: Mapping[str, str], present: set[str]) -> str:
        file, wanted = registration.file_in(parameters), registration.name_in(parameters)
        paths = {name: entry.model.path for name, entry in self._entries.items() if name in present}
        names = [name for name, path in paths.items() if path.name == file and is_archive(path)]
        if not names:
            raise InputError(f"Model not found at: {file}")
        if wanted in paths and wanted not in names:
            raise InputError(f"'{wanted}' is the name of another model; choose another model_name")
        if wanted and wanted not in names:
            self._scanner.named[wanted] = paths[names[0]]
            self._discover()
        return wanted or names[0]

    def _update(self, entry: _Entry, files: Fingerprint, retry: bool = False) -> None:
        model = entry.model

        def update() -> bool:
            if not model.problem:
                self.service.set_loading(model.name)
            model.update(self._scans, files, retry=retry)
            return bool(model.serving)

        try:
            will_load = retry or files != model.files or model.has_retry_due(self._scans)
            if self._residency and not model.serving and will_load:
                self._residency.admit(model.name, model.size_of(files), update)
            else:
                update()
                if self._residency and model.serving:
                    self._residency.resize(model.name, model.size_of(files))
        finally:
            self._publish(entry)

    def _publish(self, entry: _Entry) -> None:
        model, problem = entry.model, entry.problem
        entry.blocks_readiness &= not model.serving and not entry.unloaded
        self.service.set_problem(
            model.name, problem and layout.relative_to_repository(problem, model.path)
        )

    def _update_readiness(self) -> None:
        is_ready = not any(entry.blocks_readiness for entry in self._entries.values())
        if is_ready != self._is_ready:
            self._is_ready = is_ready
            self.service.set_ready(is_ready)


def _check_settings(settings: Mapping[str, ModelSettings], names: list[str]) -> None:
    for name, own in settings.items():
        QueueOptions.of(dict(own.queue))
        if name not in names:
            meant = "".join(
                f", or call it '{n}'" for n in difflib.get_close_matches(name, names, 1)
            )
            raise Error(
                f"there are settings for '{name}', but no such model; give it a path{meant}"
            )
