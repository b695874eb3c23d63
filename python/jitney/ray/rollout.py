"""Rolls changed files out to running replicas."""

from collections.abc import Callable
from typing import Any

from jitney.ray.deploying import Deployment
from jitney.ray.unsupported import refusal_of
from jitney.serving import layout
from jitney.serving.fingerprints import Fingerprint, fingerprint


class Rollout:
    """Tries a new version on one replica before the others fetch it. Each replica swaps it in as a
    single server does, so no request fails and no sequence is lost."""

    def __init__(self, deployment: Deployment, replicas: Any, log: Callable[..., None]) -> None:
        self._deployment, self._replicas, self._log = deployment, replicas, log
        self._scanner = layout.Scanner(deployment.paths)
        self._tried: dict[str, Fingerprint] = {}
        self._tried = self._seen = self._poll()

    def refresh(self) -> None:
        """Rolls out each model whose files changed and then stayed the same for one poll."""
        now, before, deployment = self._poll(), self._seen, self._deployment
        self._seen = now
        names = now.keys() | self._tried.keys()
        changed = {
            name for name in names if now.get(name) == before.get(name) != self._tried.get(name)
        }
        for name, path in self._scanner.scan() if changed else ():
            if name in changed and (reason := refusal_of(path)):
                self._log("error", f"not loaded: {reason}", name)
                self._tried = self._tried | {name: now.get(name, frozenset())}
                changed.remove(name)
        if not changed:
            return
        kept = {name: files for name, files in deployment.release.items() if name not in changed}
        uploaded = deployment.files.upload_models(deployment.paths, changed)
        problems = self._replicas.try_release.remote(kept | uploaded).result()
        for name in changed:
            if name not in uploaded:
                self._log("info", "no longer served: its files were deleted", name)
            elif name not in problems:
                self._log("info", "rolling the new version out", name)
                kept[name] = uploaded[name]
            else:
                self._log("error", f"not loaded: {problems[name]}", name)
                kept |= {name: deployment.release[name]} if name in deployment.release else {}
        deployment.release = kept
        deployment.files.publish(kept)
        self._tried = {n: f for n, f in self._tried.items() if n not in changed}
        self._tried |= {name: now[name] for name in uploaded}

    def _poll(self) -> dict[str, Fingerprint]:
        """Fingerprints the models. A file that was named directly stays served if it is deleted."""
        found = {name: fingerprint(path) for name, path in self._scanner.scan()}
        return {name: files or self._tried.get(name, files) for name, files in found.items()}
