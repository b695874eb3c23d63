"""Runs the real Triton or TorchServe on a folder, from the Python that has it installed.

    python original.py triton REPOSITORY PORT
    python original.py torchserve STORE PORT [THREADS]

TorchServe's management port is the next one. Both write into the current folder.
"""

import os
import shutil
import sys
from pathlib import Path


def run_triton(repository: str, port: str) -> None:
    """The wheel has the server and its Python backend, with a stub for each version of Python."""
    import pytriton

    home = Path(pytriton.__file__).parent / "tritonserver"
    shutil.copytree(home / "backends", "backends")
    version = "{}.{}".format(*sys.version_info)
    shutil.copy(
        home / f"python_backend_stubs/{version}/triton_python_backend_stub", "backends/python"
    )
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(home.parents[1] / "nvidia_pytriton.libs"),
        "PYTHONPATH": str(home.parents[1]),
    }
    flags = [
        *(f"--model-repository={repository}", f"--backend-directory={Path('backends').absolute()}"),
        *("--http-address=127.0.0.1", f"--http-port={port}"),
        *("--allow-grpc=false", "--allow-metrics=false"),
    ]
    os.execve(home / "bin/tritonserver", ["tritonserver", *flags], environment)


def run_torchserve(store: str, port: str, threads: str = "1") -> None:
    Path("config.properties").write_text(
        f"inference_address=http://127.0.0.1:{port}\n"
        f"management_address=http://127.0.0.1:{int(port) + 1}\n"
        "job_queue_size=1024\ndisable_system_metrics=true\n"
    )
    Path("log4j2.xml").write_text(
        '<Configuration><Loggers><Root level="off"/></Loggers></Configuration>'
    )
    flags = [
        *("--start", "--foreground", "--ncs", "--disable-token-auth"),
        *("--model-store", store, "--models", "all", "--log-config", "log4j2.xml"),
    ]
    command = [sys.executable, "-c", "from ts.model_server import start; start()", *flags]
    environment = os.environ | {"OMP_NUM_THREADS": threads, "TMPDIR": str(Path.cwd())}
    os.execve(sys.executable, command, environment)


if __name__ == "__main__":
    {"triton": run_triton, "torchserve": run_torchserve}[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
