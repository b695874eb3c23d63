import os
import sys
from importlib.metadata import distribution
from typing import NamedTuple

import jitney
import pytest
from filelock import FileLock
from support import ROOT, run


class Installation(NamedTuple):
    prefix: str  # For CMAKE_PREFIX_PATH.
    environment: dict[str, str]  # All the variables that a program built on it gets.


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder and what it printed, after a short training."""
    base = tmp_path_factory.getbasetemp()
    out = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "demo"
    with FileLock(out.with_suffix(".lock")):  # The test processes share one training.
        if not (printed := out.with_suffix(".txt")).exists():
            script = ROOT / "examples/digit_reader/demo.py"
            printed.write_text(run(sys.executable, script, "--out", out, "--epochs", 20))
    return out, printed.read_text()


@pytest.fixture(scope="session", params=["pip", pytest.param("cmake", marks=pytest.mark.full)])
def installation(request, tmp_path_factory):
    """jitney's C++ package: the one inside the Python package, or `make plain`'s."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "cmake":
        run("cmake", "--install", ROOT / "build/plain", "--prefix", folder)
        return Installation(str(folder), {})
    # The Python package records no path to ONNX Runtime, so programs search the library path.
    libraries = distribution("onnxruntime").locate_file("onnxruntime/capi")
    (folder / "libonnxruntime.so.1").symlink_to(next(libraries.glob("libonnxruntime.so.*")))
    return Installation(jitney.cmake_prefix_path, {"LD_LIBRARY_PATH": str(folder)})
