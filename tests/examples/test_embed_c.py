"""libjitney_engine and jitney_engine, as users build and link them."""

import os
import re
import sys

import jitney
import numpy as np
import pytest
import torch
from support import JITNEY, ROOT, cmake_build, run
from torch import nn

FIXTURES = ROOT / "tests/compatibility/version_1"


@pytest.fixture(scope="module")
def digit_reader(demo):
    """The compiled model, a picture, and the digits that the server read in it."""
    out, printed = demo
    run(*JITNEY, "compile", out / "digit_reader.pt", out / "digit_reader.jitney")
    return out / "digit_reader.jitney", out / "strip.ppm", re.search(r"reads (\d{5})", printed)[1]


def test_a_c_program_reads_the_same_digits_with_no_torch(digit_reader, installation, tmp_path):
    cmake_build(ROOT / "examples/embed_c", tmp_path, installation.prefix)
    model, picture, digits = digit_reader
    assert run(tmp_path / "read_digits", model, picture, env={}).strip() == digits
    linked = set(re.findall(r"^\s*(lib[\w+]+)", run("ldd", tmp_path / "read_digits"), re.M))
    assert (
        {"libjitney_engine"}
        <= linked
        <= {"libjitney_engine", "libstdc++", "libgcc_s", "libm", "libc"}
    )


@pytest.mark.full
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_it_links_statically_and_cross_compiles(machine, digit_reader, tmp_path):
    tools = ["-G", "Ninja", f"-DCMAKE_C_COMPILER={machine}-linux-gnu-gcc"]
    tools += ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={machine}"]
    build, compiler = (
        ROOT / f"build/engine-{machine}",
        f"-DCMAKE_CXX_COMPILER={machine}-linux-gnu-g++",
    )
    run("cmake", "-S", ROOT, "-B", build, "-DJITNEY_ENGINE_ONLY=ON", compiler, *tools)
    run("cmake", "--build", build)
    run("cmake", "--install", build, "--prefix", tmp_path)
    options = "-DSTATIC=ON", f"-DCMAKE_PREFIX_PATH={tmp_path}"
    run("cmake", "-S", ROOT / "examples/embed_c", "-B", tmp_path / "app", *options, *tools)
    run("cmake", "--build", tmp_path / "app")
    model, picture, digits = digit_reader
    assert run(f"qemu-{machine}", tmp_path / "app/read_digits", model, picture).strip() == digits


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            *(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.GroupNorm(4, 64)),
            *(nn.Conv2d(64, 64, 3, groups=64), nn.MaxPool2d(2), nn.ConvTranspose2d(64, 32, 2, 2)),
        )
        self.encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.lstm, self.gru = nn.LSTM(32, 32, batch_first=True), nn.GRU(32, 8, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(self.encoder(self.image(x).mean(3).mT))[0])[0].softmax(-1)


def test_only_the_first_call_allocates_or_locks(digit_reader, silero, tmp_path):
    program, home = tmp_path / "count_calls", jitney.cmake_prefix_path.partition("/lib/cmake")[0]
    flags = f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ljitney_engine"
    run("cc", ROOT / "tests/standalone/count_calls.c", "-o", program, *flags, "-ldl")
    x = torch.randn(1, 3, 24, 24)
    layers = torch.jit.trace(Layers().eval().requires_grad_(False), x, check_trace=False)
    jitney.compile(layers, tmp_path / "layers.jitney", x, dynamic=False)
    jitney.compile(silero, tmp_path / "silero.jitney", (torch.randn(1, 512), 16000))
    for model, size in [
        (digit_reader[0], 100),
        (tmp_path / "layers.jitney", 0),
        (tmp_path / "silero.jitney", 512),
        (FIXTURES / "static.jitney", 0),
    ]:
        first, *later = map(int, run(program, model, size, 16000).split())
        assert first > 0
        assert later == [0, 0, 0], model


USE = """
import importlib.util, sys, jitney_engine, numpy
answers = numpy.load(sys.argv[1] + "/answers.npz")
y = jitney_engine.load(sys.argv[1] + "/signature.jitney")(answers["input"])
print(numpy.abs(y - answers["signature.pt"]).max(), "torch" in sys.modules)
print(importlib.util.find_spec("torch") is None)
"""


@pytest.mark.parametrize(
    "source", ["here", *(pytest.param(name, marks=pytest.mark.full) for name in ("wheel", "git"))]
)
def test_the_python_package_needs_only_numpy(source, tmp_path):
    python = sys.executable
    if source != "here":
        run(python, "-m", "venv", tmp_path / "env")
        python, package = (
            tmp_path / "env/bin/python",
            f"git+file://{ROOT}#subdirectory=python/engine",
        )
        environment = os.environ | {"PATH": f"{tmp_path}/env/bin:{os.defpath}"}
        if source == "wheel":
            run("make", "-C", ROOT, "engine-wheel", f"DIST={tmp_path}")
            (package,) = tmp_path.glob("jitney_engine-*-abi3-*.whl")
        run(python, "-m", "pip", "install", package, env=environment, cwd=tmp_path)
    error, imports_torch, has_no_torch = run(python, "-c", USE, FIXTURES, cwd=tmp_path).split()
    assert np.float32(error) < 1e-6
    assert (imports_torch, has_no_torch) == ("False", str(source != "here"))
