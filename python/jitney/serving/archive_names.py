"""Names the TorchServe archives in a model store as TorchServe does: by their manifests."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from jitney.errors import LoadError
from jitney.serving import archives


class _Identity(NamedTuple):
    name: str
    version: str

    @property
    def rank(self) -> list[tuple[int, str]]:
        """Orders 1.10 after 1.9."""
        return [(len(digits), digits) for digits in re.findall(r"[1-9]\d*|0(?!\d)", self.version)]


def version_of(manifest: dict[str, dict[str, object]]) -> str:
    return str(manifest["model"].get("modelVersion") or "1.0")


class ArchiveNames:
    """Reads a manifest again only when its file has changed."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[object, _Identity | None]] = {}

    def name(self, paths: list[Path], taken: set[str]) -> list[tuple[str, Path]]:
        """Of several with one name, the highest version gets it, and the others ``NAME@VERSION``.
        One whose name is ``taken`` by another kind of model keeps its file's name."""
        self._known = {path: self._read(path) for path in paths}
        groups = defaultdict(list)
        for path, (_, identity) in self._known.items():
            if identity:
                groups[identity.name].append((identity.rank, identity.version, path))
        named = []
        for name, group in groups.items():
            for place, (_, version, path) in enumerate(sorted(group, reverse=True)):
                own = f"{name}@{version}" if place else name
                named.append((path.name if own in taken else own, path))
                taken = taken | {own}
        return named

    def _read(self, path: Path) -> tuple[object, _Identity | None]:
        # A file that is being replaced keeps its name. A .tar.gz without a manifest is no model.
        fallback = None if path.suffix.lower() in (".gz", ".tgz") else _Identity(path.stem, "")
        known_mark, identity = self._known.get(path, (None, fallback))
        mark = None
        try:
            status = (path / archives.MANIFEST if path.is_dir() else path).stat()
            if (mark := (status.st_size, status.st_ctime_ns, status.st_ino)) != known_mark:
                manifest = archives.read_manifest(path)
                identity = _Identity(manifest["model"]["modelName"], version_of(manifest))
        except (OSError, LoadError):
            pass  # Loading will report it.
        return mark, identity
