"""No writer replaces its input, loses an old file, widens permissions or leaves temporary files."""

import errno
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import jitney
import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from jitney.common.files import atomic_folder, atomic_path
from jitney.quantization import quantize_file
from jitney_cli.main import cli
from support import mlp
from torch import nn

QUICK = ["onnx", "aot", "torchscript"]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jitney.save(mlp(), "m.pt", torch.ones(2, 4))
    np.save("x.npy", np.ones((2, 4), np.float32))
    before = os.umask(0o022)
    yield
    os.umask(before)


def command(line):
    return CliRunner().invoke(cli, line, catch_exceptions=False)


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("read", "name", "line"),
    [
        ("m.pt", "out.pt", "quantize m.pt m.pt --bits 8"),
        ("m.pt", "out.pt", "quantize m.pt out.pt --bits 8"),
        ("m.pt", "out.pt", "quantize out.pt m.pt --bits 8"),
        ("x.npy", "out.pt", "quantize m.pt out.pt --bits 8 --input x.npy"),
        ("m.pt", "out.npz", "run m.pt --output m.pt"),
        ("m.pt", "out.npz", "run m.pt --output out.npz"),
        ("x.npy", "out.npy", "run m.pt --input input=x.npy --output out.npy"),
        ("m.pt", "out.onnx", "export m.pt out.onnx"),
        ("x.npy", "out.onnx", "export m.pt out.onnx --input x.npy"),
        ("empty.py", "out.onnx", "export m.pt out.onnx --lowerings empty.py"),
        ("labels.txt", "out.pt", "prepare m.pt out.pt --labels labels.txt"),
        ("m.pt", "out.pt", "prepare m.pt out.pt --mean 0.5"),
        ("m.pt", "out.png", "bench m.pt --plot out.png"),
        ("empty.py", "out.npz", "run m.pt --op-library empty.py --output out.npz"),
    ],
)
def test_no_command_replaces_what_it_reads(read, name, line, link):
    Path("labels.txt").write_text("a\nb\nc\n")
    Path("empty.py").touch()
    link(Path(name), read)
    before = contents()
    result = command(line)
    assert (result.exit_code, "which is being read" in result.stderr) == (1, True), result.stderr
    assert contents() == before


def test_no_function_replaces_what_it_reads():
    library = Path(shutil.copy(next(Path(jitney.include_path).parent.glob("lib/*_ops.so")), "o.so"))
    before = contents()
    for write in (
        lambda: quantize_file("m.pt", "./m.pt"),
        lambda: jitney.export_onnx("m.pt", "m.pt"),
        lambda: jitney.export_onnx("m.pt", library, op_libraries=iter([library])),
        lambda: jitney.prepare("m.pt", "m.pt", crop=4),
    ):
        with pytest.raises(jitney.Error, match="which is being read"):
            write()
    assert contents() == before


def test_the_parts_of_a_model_count_as_read():
    jitney.export_onnx("m.pt", "m.onnx")
    external = {"location": "weights.npy", "size_threshold": 64}
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, **external)
    jitney.split("m.pt", "stages", 2, "size")
    before = contents()
    for line in ("run m.onnx --output weights.npy", "run stages --output stages/split.json"):
        assert "which is being read" in command(line).stderr
    assert contents() == before


def test_prepare_adds_a_signature_in_place(bare):
    module, x = mlp(), torch.randn(3, 4)
    bare(module, "m.pt").chmod(0o640)
    assert command("prepare m.pt m.pt --input float32:n,4").exit_code == 0
    assert (jitney.load("m.pt").signature.inputs[0].shape, mode("m.pt")) == (("n", 4), 0o640)
    assert torch.equal(torch.jit.load("m.pt")(x), module(x))


def test_a_folder_is_replaced_only_by_its_own_model():
    Path("other").mkdir()
    jitney.save(mlp(), "other/m.pt", torch.ones(2, 4))
    jitney.optimize("m.pt", "fast", skip=QUICK)
    jitney.split("m.pt", "stages", 2, "size")
    before = contents()
    with pytest.raises(jitney.Error, match="'fast' holds another model, 'm'"):
        jitney.optimize("other/m.pt", "fast")
    with pytest.raises(jitney.Error, match="'stages' holds another model, 'm'"):
        jitney.split("other/m.pt", "stages", 2)
    with pytest.raises(jitney.Error, match="holds another model"):
        jitney.split("stages/stage_0.pt", "stages", 1, "size", torch.ones(2, 4))
    assert contents() == before

    jitney.optimize("fast/original.pt", "fast", skip=QUICK)
    jitney.split("fast/original.pt", "again", 2, "size")
    assert Path("fast/original.pt").read_bytes() == before["fast/original.pt"]
    for manifest in ("fast/optimized.json", "again/split.json"):
        assert json.loads(Path(manifest).read_text())["name"] == "m"

    jitney.save(retrained := mlp(), "m.pt", x := torch.ones(2, 4))
    jitney.split("m.pt", "stages", 2, "size")
    torch.testing.assert_close(jitney.load("stages")(x), retrained(x))


def write_pair():
    with atomic_path("m.onnx") as temporary:
        temporary.write_bytes(os.urandom(8))
        temporary.with_name("m.onnx.data").write_bytes(os.urandom(8))


def write_folder():
    with atomic_folder("out", "split.json", "m.pt") as folder:
        (folder / "stage_0.pt").write_bytes(os.urandom(8))
        manifest = {"version": 1, "name": "m", "files": ["stage_0.pt"]}
        (folder / "split.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("failure", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()])
@pytest.mark.parametrize(("write", "renames"), [(write_pair, 4), (write_folder, 2)])
def test_a_failure_at_any_rename_keeps_the_old_files(write, renames, failure, monkeypatch):
    def replace(origin, place):
        if not next(countdown):
            raise failure
        return origin.rename(place)

    write()
    before = contents()
    monkeypatch.setattr(Path, "replace", replace)
    for successes in range(renames):
        countdown = iter(range(successes, -1, -1))
        with pytest.raises((jitney.Error, KeyboardInterrupt)):
            write()
        assert contents() == before
    countdown = iter(range(renames, 0, -1))
    write()
    assert contents().keys() == before.keys()
    assert contents() != before


def test_results_are_no_more_open_than_their_sources():
    Path("m.pt").chmod(0o600)
    for line in ("quantize m.pt q.pt --bits 8", "export m.pt m.onnx", "prepare m.pt p.pt"):
        assert (command(line).exit_code, mode(line.split()[2])) == (0, 0o600)
    jitney.split("m.pt", "stages", 2, "size")
    assert (mode("stages"), {*map(mode, Path("stages").iterdir())}) == (0o700, {0o600})

    Path("m.pt").chmod(0o444)
    command("run m.pt --output open.npz")
    Path("x.npy").chmod(0o640)
    command("run m.pt --input x.npy --output closed.npz")
    assert (mode("open.npz"), mode("closed.npz")) == (0o644, 0o640)


def test_results_are_no_more_open_than_what_they_replace():
    write_folder()
    assert (mode("out"), mode("out/stage_0.pt")) == (0o755, 0o644)
    Path("out").chmod(0o700)
    Path("out/stage_0.pt").chmod(0o600)
    Path("m.onnx").touch(0o600)
    write_folder()
    write_pair()
    assert list(map(mode, ["out", "out/stage_0.pt", "m.onnx.data"])) == [0o700, 0o600, 0o600]


ENDED_WHILE_WRITING = """
import os, resource, signal, jitney
from jitney.quantization import quantize_file

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # Writes fail as on a full disk.
for write in (quantize_file, jitney.prepare, lambda source, _: jitney.quantize(source)):
    try:
        write("wide.pt", "m.pt")
    except jitney.Error as error:
        print(error, flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
terminate = lambda step: step == "Checking" and os.kill(os.getpid(), signal.SIGTERM)
jitney.split("wide.pt", "out", 1, progress=terminate)
"""


def test_a_full_disk_and_sigterm_leave_nothing_behind():
    jitney.save(nn.Linear(256, 256), "wide.pt", torch.ones(1, 256))
    before = contents()
    done = subprocess.run(
        [sys.executable, "-c", ENDED_WHILE_WRITING], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("free some space")) == (-signal.SIGTERM, 3), done
    assert contents() == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
