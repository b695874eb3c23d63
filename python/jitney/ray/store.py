"""Distributes files to nodes that share no disk. The head node stores them by their SHA-256."""

import hashlib
import json
import secrets
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import ray

from jitney.common.files import atomic_path
from jitney.errors import Error, LoadError
from jitney.serving import layout
from jitney.serving.fingerprints import fingerprint

#: One version of the repository: for each model, the digest of each of its files. A file's path
#: begins with the index of the served path that contains it.
Release = dict[str, dict[str, str]]

ON_THE_HEAD = {"node:__internal_head__": 1e-3}
_CHUNK = 8 << 20
# FileStore are kept for this many applications of one name, since Ray may restore older ones.
_KEPT_APPLICATIONS = 3


class _Store:
    def __init__(self) -> None:
        self._folder = session_folder() / "store"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._index = self._folder / "index.json"
        #: Each application's release, and all the digests that it may still ask for.
        self._applications: dict[str, dict[str, Any]] = (
            json.loads(self._index.read_text()) if self._index.exists() else {}
        )

    def claim(self, key: str, digest: str) -> bool:
        """Marks a file as in use by an application, and returns whether it is already stored."""
        self._entry(key)["held"].append(digest)
        return (self._folder / digest).exists()

    def write(self, upload: str, offset: int, chunk: bytes) -> None:
        with (self._folder / upload).open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(chunk)

    def finish(self, upload: str, digest: str) -> None:
        (self._folder / upload).replace(self._folder / digest)

    def read(self, digest: str, offset: int) -> bytes:
        with (self._folder / digest).open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK)

    def release(self, key: str) -> Release | None:
        return self._applications.get(key, {}).get("release")

    def publish(self, key: str, release: Release | None) -> None:
        """Sets an application's release, or removes it for ``None``. Deletes unused files."""
        entry = self._entry(key)
        before = set().union(*(entry["held"] for entry in self._applications.values()))
        recent = [entry["release"] or {}, release or {}]
        entry.update(
            release=release, held=[d for r in recent for f in r.values() for d in f.values()]
        )
        alike = [k for k in self._applications if k.rpartition("#")[0] == key.rpartition("#")[0]]
        for old in {*alike[:-_KEPT_APPLICATIONS], *([key] if release is None else [])}:
            del self._applications[old]
        with atomic_path(self._index) as temporary:
            temporary.write_text(json.dumps(self._applications))
        for digest in before.difference(*(entry["held"] for entry in self._applications.values())):
            (self._folder / digest).unlink(missing_ok=True)

    def _entry(self, key: str) -> dict[str, Any]:
        return self._applications.setdefault(key, {"release": None, "held": []})


def session_folder() -> Path:
    """jitney's folder inside Ray's session directory on this node."""
    node = ray._private.worker.global_worker.node
    return Path(node.get_session_dir_path() if node else tempfile.gettempdir()) / "jitney"


class FileStore:
    """One application's client for the store on the head node. It can be pickled."""

    def __init__(self, name: str) -> None:
        self._key = f"{name}#{secrets.token_hex(8)}"

    @property
    def _store(self) -> Any:
        if "_actor" not in vars(self):
            self._actor = ray.remote(_Store).options(
                name="files",
                namespace="jitney",
                lifetime="detached",
                get_if_exists=True,
                num_cpus=0,
                resources=ON_THE_HEAD,
                max_restarts=-1,
                max_task_retries=-1,
            ).remote()  # fmt: skip
        return self._actor

    def __getstate__(self) -> dict[str, str]:
        return {"_key": self._key}

    def upload_models(self, paths: Sequence[Path], names: Iterable[str] | None = None) -> Release:
        release: Release = {}
        for name, path in layout.find_models(paths):
            if name in release:
                raise Error(f"two models would be named '{name}'; rename '{path}'")
            if names is None or name in names:
                top = path if path in paths else path.parent
                release[name] = {
                    f"{paths.index(top)}/{file.relative_to(top.parent)}": self.upload(file)
                    for file, *_ in fingerprint(path)
                }
        return release

    def upload(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                if ray.get(self._store.claim.remote(self._key, digest)):
                    return digest
                upload, sent, offset = (
                    f"{secrets.token_hex(8)}.part",
                    hashlib.sha256(),
                    file.seek(0),
                )
                while (chunk := file.read(_CHUNK)) or not offset:
                    ray.get(self._store.write.remote(upload, offset, chunk))
                    sent.update(chunk)
                    offset += len(chunk) or 1
        except OSError as error:
            raise LoadError(f"cannot read '{path}': {error.strerror}") from None
        # The file may have changed between hashing and sending.
        ray.get(self._store.claim.remote(self._key, sent.hexdigest()))
        ray.get(self._store.finish.remote(upload, sent.hexdigest()))
        return sent.hexdigest()

    def download(self, digest: str, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            while chunk := ray.get(self._store.read.remote(digest, file.tell())):
                file.write(chunk)
        return path

    def release(self) -> Release | None:
        return ray.get(self._store.release.remote(self._key))

    def publish(self, release: Release | None) -> None:
        ray.get(self._store.publish.remote(self._key, release))
