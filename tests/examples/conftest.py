import os
import sys

import pytest
from support import ROOT, run


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder and what it printed, after a short training."""
    out = tmp_path_factory.mktemp("demo")
    return out, run(
        sys.executable, ROOT / "examples/digit_reader/demo.py", "--out", out, "--epochs", 20
    )


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Where the plain CMake build is installed."""
    prefix = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", ROOT / "build/cxx", "--prefix", prefix)
    return prefix


def pytest_runtest_setup(item):
    built = (ROOT / "build/cxx/runtime/libjitney_onnx.so").exists()
    if item.get_closest_marker("native_onnx") and not built and not os.environ.get("CI"):
        pytest.skip("ONNX RUNTIME'S C++ PACKAGE IS MISSING; see .ci/fetch-onnxruntime")
