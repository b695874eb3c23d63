"""Reads the manifests of the folders that ``optimize`` and ``split`` write."""

import json
from pathlib import Path
from typing import Any

from jitney.errors import LoadError

OPTIMIZED, SPLIT = "optimized.json", "split.json"
VERSION = 1
_MAX_BYTES = 1 << 26


def manifest_in(folder: Path) -> str | None:
    """Its name, if there is one."""
    return next((name for name in (OPTIMIZED, SPLIT) if (folder / name).is_file()), None)


def read_manifest(folder: Path, name: str, /, **fields: Any) -> dict[str, Any]:
    """``fields`` gives the type of each that the caller relies on."""
    try:
        if (folder / name).stat().st_size > _MAX_BYTES:
            raise ValueError("it is too large")
        manifest = json.loads((folder / name).read_text("utf-8-sig"))
        if manifest["version"] > VERSION:
            raise LoadError(
                f"'{folder / name}' has version {manifest['version']}, and this jitney reads up "
                f"to {VERSION}; upgrade jitney"
            )
        for field, kind in fields.items():
            value = manifest[field]
            if not isinstance(value, kind) or (type(value) is int and not 0 < value < 2**30):
                raise ValueError(f"'{field}' is {value!r}")
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        command = name.removesuffix(".json").removesuffix("d")
        raise LoadError(
            f"'{folder / name}' is damaged ({error!r}); run jitney {command} again"
        ) from None
    return dict(manifest)


def tuned_settings(folder: Path) -> dict[str, Any]:
    """Those of an optimized folder. Empty for any other path."""
    if not (folder / OPTIMIZED).is_file():
        return {}
    count = int | None
    return read_manifest(
        folder,
        OPTIMIZED,
        original=str,
        cores=int,
        workers=count,
        threads=count,
        max_batch_size=count,
    )
