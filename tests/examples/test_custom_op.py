import json
import shutil
import subprocess
import sys

import jitney
import pytest
from support import JITNEY, ROOT, cmake_build, run

EXAMPLE = ROOT / "examples/custom_op"
# Halving a 16 x 16 ramp keeps its even rows and columns.
SUM = sum(16 * y + x for y in range(0, 16, 2) for x in range(0, 16, 2))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom_op")
    cmake_build(EXAMPLE, folder, jitney.cmake_prefix_path)
    return folder


@pytest.mark.parametrize(
    "builder",
    [
        "cmake",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("setuptools", "load_inline")),
    ],
)
def test_each_build_serves_python_the_command_line_and_cpp(builder, built, tmp_path):
    library = built / "libmy_ops.so" if builder == "cmake" else tmp_path / "my_ops.so"
    if builder == "setuptools":
        for name in ("setup.py", "op.cpp"):
            shutil.copy(EXAMPLE / name, tmp_path)
        run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=tmp_path)
    option = [] if builder == "load_inline" else ["--library", library]
    expected = f"output sums to {SUM}\n"
    assert run(sys.executable, EXAMPLE / "save_models.py", tmp_path, *option).endswith(expected)

    for model in (tmp_path / "traced.pt", tmp_path / "scripted.pt"):
        assert run(built / "run_model", model, library) == expected
    result = json.loads(run(*JITNEY, "run", model, "--op-library", library, "--json"))["output"]
    assert (result["shape"], sum(result["data"])) == ([8, 8], SUM)
    without = subprocess.run([*JITNEY, "run", model], capture_output=True, text=True)
    assert without.returncode == 1
    assert "my_ops::warp_perspective, which is not registered" in without.stderr
