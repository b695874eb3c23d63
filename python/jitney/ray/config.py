"""The configuration that every replica and stage receives."""

import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from jitney._native import set_thread_budget
from jitney.model.signature import Signature
from jitney.ray.loopback import keep_replica_on_loopback
from jitney.ray.store import FileStore, session_folder
from jitney.verify.probes import Values

#: The key of the operator libraries in a release. No model can have this name.
LIBRARIES = ""


@dataclass(frozen=True)
class ReplicaConfig:
    files: FileStore
    #: The last component of each served path.
    path_names: list[str]
    threads: int
    device: str
    method: str | None
    optimize: bool
    #: The signature and example from ``--input``, when a single file is served.
    interface: tuple[Signature, Values] | None
    #: The keyword arguments of :class:`jitney.serving.Repository`.
    options: dict[str, Any]

    def set_up(self, owner: object) -> tuple[Path, list[Path]]:
        """Sets up a replica's process. Returns a folder that lives as long as ``owner``, and the
        operator libraries that were downloaded into it."""
        keep_replica_on_loopback()
        set_thread_budget(self.threads)
        torch.set_num_threads(self.threads)
        session_folder().mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=session_folder()))
        weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
        libraries = (self.files.release() or {}).get(LIBRARIES, {})
        return folder, [self.files.download(d, folder / name) for name, d in libraries.items()]
