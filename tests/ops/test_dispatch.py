"""The choice of kernels."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import jitney
import pytest
from support import OPERATOR_TESTS, ROOT, run

LEVELS = ["generic", "avx2", "avx512", "avx512_vnni"]
LOWER_LEVELS = LEVELS[: LEVELS.index(jitney.cpu_capability())]
SHOW = [sys.executable, "-c", "import jitney; print(jitney.cpu_capability())"]


def capped(level):
    return os.environ | {"JITNEY_CPU": level}


@pytest.mark.parametrize("level", LOWER_LEVELS)
def test_each_lower_level_can_be_chosen(level):
    assert run(*SHOW, env=capped(level)).strip() == level


@pytest.mark.full  # The kernels' own tests run on every level by default.
@pytest.mark.parametrize("level", LOWER_LEVELS)
def test_operators_pass_on_each_lower_level(level):
    assert " passed" in run(*OPERATOR_TESTS, env=capped(level))


@pytest.mark.parametrize("route", ["aten", "cuda-on-host"])
def test_operators_pass_as_other_devices_run_them(route):
    assert " passed" in run(*OPERATOR_TESTS, env=os.environ | {"JITNEY_KERNELS": route})


def test_the_best_level_that_the_cpu_has_is_chosen():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = [{"avx2", "fma"}, {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, {"avx512_vnni"}]
    expected = LEVELS[[*(need <= flags for need in needs), False].index(False)]
    assert run(*SHOW, env=capped("avx512_vnni")).strip() == expected


def test_an_unknown_level_is_named():
    done = subprocess.run(SHOW, env=capped("sse9"), capture_output=True, text=True)
    assert "JITNEY_CPU is 'sse9'; set it to generic, avx2" in done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs have one level")
def test_wide_instructions_stay_in_their_own_kernels():
    """The linker keeps one copy of an inline function. It must not be one that needs AVX."""
    objects = list((ROOT / "build/dev/ops").glob("**/jitney_kernels_avx*.dir/**/*.o"))
    assert objects
    for path in objects:
        level = re.search(r"jitney_kernels_(\w+)\.dir", str(path))[1]
        for line in run("nm", "--defined-only", "--extern-only", path).splitlines():
            _, kind, name = line.split()
            own = f"{len(level)}{level}" in name or f"IsaE{LEVELS.index(level)}E" in name
            assert own or kind not in "TW" or name == "__clang_call_terminate", (path, name)
