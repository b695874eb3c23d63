"""Reads the manifests of the folders that ``optimize`` and ``split`` write."""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jitney._native import native
from jitney.errors import Error

OPTIMIZED, SPLIT = native.OPTIMIZED_MANIFEST, native.SPLIT_MANIFEST
ORIGINAL = "original.pt"
VERSION = native.MANIFEST_VERSION

#: The file name of a folder's manifest, or ``None`` if it has none.
manifest_in = native.manifest_in


def read_manifest(folder: Path, name: str, /, **fields: Any) -> dict[str, Any]:
    """Reads and validates a manifest. ``fields`` gives the required type of each named field."""

    def parse(text: str) -> dict[str, Any]:
        manifest = json.loads(text)
        for field, kind in fields.items():
            if field not in manifest:
                raise ValueError(f"it has no '{field}'")
            value = manifest[field]
            if not isinstance(value, kind) or (type(value) is int and not 0 < value < 2**30):
                raise ValueError(f"'{field}' is {value!r}")
        return manifest

    return native.read_manifest(folder, name, parse)


def tuned_settings(folder: Path) -> dict[str, Any]:
    """The serving settings that ``jitney optimize`` chose for a folder. Empty for other paths."""
    if not (folder / OPTIMIZED).is_file():
        return {}
    count = int | None
    return read_manifest(
        folder,
        OPTIMIZED,
        cores=int,
        workers=count,
        threads=count,
        max_batch_size=count,
    )


def files_in(folder: Path) -> list[Path]:
    """A model folder's manifest and the files that it lists. Empty for any other path."""
    manifest = manifest_in(folder)
    if manifest is None:
        return []
    names = read_manifest(folder, manifest, files=list)["files"]
    return [folder / str(name) for name in (manifest, *names)]


def is_original_of(folder: Path, model: Path) -> bool:
    """Whether ``model`` is an optimized folder's own copy of its original."""
    return (folder / OPTIMIZED).is_file() and model.resolve() == folder.resolve() / ORIGINAL


def identity(folder: Path, model: Path) -> dict[str, Any]:
    """The manifest fields that record which ``model`` a ``folder`` was made from."""
    home = model.resolve().parent
    own = read_manifest(home, OPTIMIZED, name=str) if is_original_of(home, model) else {}
    if home == folder.resolve() and "source" in own:
        return {"name": own["name"], "source": own["source"]}
    # Only the path's digest is kept, since the folder may be shared.
    place = os.path.relpath(model.parent.resolve() / model.name, folder.resolve())
    path = hashlib.sha256(os.fsencode(place)).hexdigest()
    source = {"sha256": digest_of(model), "path_sha256": path}
    return {"name": own.get("name", model.stem), "source": source}


def require_replaceable(folder: Path, manifest: str, model: Path, names: Collection[str]) -> None:
    """Raises unless ``folder``, which holds the files ``names``, may be overwritten. It must be
    empty, or made from the same bytes as ``model`` or from an earlier file at the same path."""
    old = read_manifest(folder, manifest, name=str, files=list) if manifest in names else {}
    if others := sorted(set(names) - {manifest, *old.get("files", ())}):
        raise Error(f"'{folder}' holds other files, such as '{others[0]}'; give a new folder")
    if not old:
        return
    new = identity(folder, model)
    known = list(old["source"].values()) if isinstance(old.get("source"), dict) else []
    if ORIGINAL in names:
        known.append(digest_of(folder / ORIGINAL))
    # An older split folder records no source, so only its name can identify it.
    same = any(d in known for d in new["source"].values()) if known else old["name"] == new["name"]
    if not same:
        raise Error(
            f"'{folder}' holds another model, '{old['name']}', which would be lost; give a new "
            "folder, or delete this one first"
        )


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
