"""What every replica is told."""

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
from jitney.ray.store import Files, scratch_folder
from jitney.verify.probes import Values

#: Stands in a release for the operator libraries. No model has this name.
LIBRARIES = ""


@dataclass(frozen=True)
class Plan:
    files: Files
    #: The last part of each path that is served.
    tops: list[str]
    threads: int
    device: str
    method: str | None
    optimize: bool
    #: For a single file that has no signature.
    interface: tuple[Signature, Values] | None
    #: For :class:`jitney.serving.Repository`.
    options: dict[str, Any]

    def settle(self, owner: object) -> tuple[Path, list[Path]]:
        """Gives a folder that lasts as long as ``owner``, and the operator libraries in it."""
        keep_replica_on_loopback()
        set_thread_budget(self.threads)
        torch.set_num_threads(self.threads)
        scratch_folder().mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
        weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
        libraries = (self.files.release() or {}).get(LIBRARIES, {})
        return folder, [self.files.download(d, folder / name) for name, d in libraries.items()]
