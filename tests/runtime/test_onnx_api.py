"""jitney declares the part of ONNX Runtime's C API that it calls, since the wheel has no header."""

import os

import pytest
from support import ROOT, run


@pytest.mark.full  # It needs `make build/onnxruntime`, which fetches the header with micromamba.
def test_the_declarations_match_onnx_runtimes_header():
    (header,) = (ROOT / "build/onnxruntime/include").rglob("onnxruntime_c_api.h")
    flags = ["-std=c++20", "-fsyntax-only", "-I", ROOT, "-isystem", header.parent]
    run(os.environ.get("CXX") or "g++", *flags, ROOT / "tests/runtime/onnx_api_check.cpp")
