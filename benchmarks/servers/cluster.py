"""A Ray cluster of a head and two workers on this machine. Call ``isolate`` first."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ADDRESS = "127.0.0.1:6379"
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
}


def home_for_ray(folder: Path) -> str:
    """Makes a HOME in which Ray's dashboard does not ask the cloud's metadata address."""
    folder.mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return str(folder)


class Cluster:
    """The head runs no replica. The workers see ``private`` as an empty folder."""

    def __init__(self, private: Path, cpus: int = 2, dashboard: bool = False) -> None:
        os.environ.update(_SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32))
        self._private, self._cpus = private, cpus
        self._folder = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        self._home = home_for_ray(Path(self._folder.name) / "home")
        head = ["--head", "--num-cpus=0", f"--include-dashboard={dashboard}"]
        self._head = self._start([], [*head, f"--temp-dir={self._folder.name}"])
        self.workers: list[subprocess.Popen[str]] = []
        self.add_worker()
        self.add_worker()

    def add_worker(self) -> None:
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']
        own = [f"--address={ADDRESS}", f"--num-cpus={self._cpus}"]
        self.workers.append(self._start([*hide, str(self._private)], own))

    def replicas(self, deployment: str) -> dict[int, "subprocess.Popen[str]"]:
        """The process of each, and its worker."""
        found = {}
        for pid, worker in self._processes():
            with contextlib.suppress(OSError):
                title = Path(f"/proc/{pid}/cmdline").read_text()
                if re.match(rf"ray::ServeReplica:.*:{deployment}\b", title):
                    found[pid] = worker
        return found

    def kill(self, worker: "subprocess.Popen[str]") -> None:
        """As if its machine had lost power."""
        for pid in [pid for pid, own in self._processes() if own is worker]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        worker.wait()
        self.workers.remove(worker)

    def close(self) -> None:
        self.workers.append(self._head)
        for worker in list(self.workers):
            self.kill(worker)
        self._folder.cleanup()

    def _processes(self) -> Iterator[tuple[int, "subprocess.Popen[str]"]]:
        sessions = {worker.pid: worker for worker in self.workers}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, KeyError):
                yield int(folder.name), sessions[os.getsid(int(folder.name))]

    def _start(self, prefix: list[str], arguments: list[str]) -> "subprocess.Popen[str]":
        common = ["--block", "--disable-usage-stats", "--object-store-memory=300000000"]
        ray = [str(Path(sys.executable).with_name("ray")), "start", '--resources={"TPU":0}']
        with tempfile.NamedTemporaryFile("w", dir=self._folder.name, delete=False) as log:
            process = subprocess.Popen(
                [*prefix, *ray, *common, *arguments],
                stdout=log,
                stderr=log,
                text=True,
                env=os.environ | {"PYTHONUNBUFFERED": "1", "HOME": self._home},
                start_new_session=True,
            )
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in (text := Path(log.name).read_text()):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Ray did not start:\n{text[-3000:]}")
            time.sleep(0.1)
        return process
