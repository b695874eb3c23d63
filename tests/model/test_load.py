"""Loading, and refusing what cannot be loaded."""

import gzip
import json
import pickle
import random
import shutil
import zipfile

import jitney
import pytest
import torch
from support import Identity, mlp, rewrite_archive, run
from torch import Tensor, nn


class Trap:
    """Leaves a file behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.pt", b"data")


WRONG_FILES = {
    "No such file": lambda path: None,
    "is a folder": lambda path: path.mkdir(),
    "the file is empty": lambda path: path.touch(),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "web page": lambda path: path.write_text("<!DOCTYPE html>"),
    "gzip": lambda path: path.write_bytes(gzip.compress(b"model")),
    "safetensors": lambda path: path.write_bytes(b"\x80" + bytes(7) + b'{"weight":{}}'),
    "not a TorchScript, ONNX, .pt2 or .jitney file": lambda path: path.write_text("hello"),
    "not one that torch wrote": zipped,
    r"a state_dict.*jitney\.save": lambda path: torch.save(mlp().state_dict(), path),
    r"pickled Python module.*jitney\.save": lambda path: torch.save(mlp(), path),
    "pickled checkpoint": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("message", WRONG_FILES)
def test_a_wrong_file_is_named_for_what_it_is(message, tmp_path):
    WRONG_FILES[message](tmp_path / "m.pt")
    with pytest.raises(jitney.LoadError, match=f"cannot load '.*m.pt': [^/]*{message}"):
        jitney.load(tmp_path / "m.pt")


def test_nothing_is_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    torch.save(trap, tmp_path / "zip.pt")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(trap))
    for name in ("zip.pt", "plain.pt"):
        with pytest.raises(jitney.LoadError, match="not TorchScript"):
            jitney.load(tmp_path / name)
    assert not trap.path.exists()


def test_a_truncated_file_is_refused_at_any_length(bare):
    path = bare(mlp())
    data = path.read_bytes()
    for length in [2, 30, *range(100, len(data), 211), len(data) - 10]:
        path.write_bytes(data[:length])
        with pytest.raises(jitney.LoadError, match="truncated or damaged"):
            jitney.load(path)


def test_a_flipped_bit_is_refused_or_harmless(tmp_path):
    model, x, path = mlp(), torch.randn(2, 4), tmp_path / "m.pt"
    jitney.save(model, path, x)
    data, chance, refused = path.read_bytes(), random.Random(0), 0
    undamaged = jitney.load(path)(x)
    for _ in range(400):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            assert torch.equal(jitney.load(path)(x), undamaged)
        except jitney.LoadError:
            refused += 1
    assert refused > 200


def test_the_name_of_a_file_does_not_matter(bare, tmp_path):
    path = shutil.move(bare(Identity()), tmp_path / "modèle (1).bin")
    assert jitney.load(path)(torch.ones(1)) == 1


def test_an_unknown_operator_is_named_with_the_fix(bare):
    path = bare(jitney.nn.WarpPerspective())
    rewrite_archive(path, ".py", lambda code: code.replace(b"ops.jitney.", b"ops.absent."))
    with pytest.raises(jitney.LoadError, match=r"operator absent::warp_perspective,.*--op-library"):
        jitney.load(path)


def test_a_bad_operator_library_is_explained(bare, tmp_path):
    path = bare(Identity())
    with pytest.raises(jitney.LoadError, match=r"absent\.so': No such file"):
        jitney.load(path, op_libraries=["absent.so"])
    with pytest.raises(jitney.LoadError, match="pass a shared library"):
        jitney.load(path, op_libraries=[path])
    source = tmp_path / "old.cpp"
    source.write_text(
        "#include <string>\nnamespace c10 { std::string demangle(const char*); }\n"
        'std::string name = c10::demangle("i");\n'
    )
    run("c++", "-shared", "-fPIC", "-D_GLIBCXX_USE_CXX11_ABI=0", source, "-o", tmp_path / "old.so")
    with pytest.raises(jitney.LoadError, match=r"another torch version or C\+\+ ABI"):
        jitney.load(path, op_libraries=[tmp_path / "old.so"])


def test_a_newer_or_damaged_signature_is_refused(tmp_path):
    path = tmp_path / "m.pt"
    for change, message in [
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version 2.*upgrade jitney"),
        (lambda text: text.replace(b"[2,4]", b"[2,400]"), "signature is damaged"),
        (lambda text: text[:-5], "signature is damaged"),
    ]:
        jitney.save(mlp(), path, torch.ones(2, 4))
        rewrite_archive(path, "jitney.json", change)
        with pytest.raises(jitney.LoadError, match=message):
            jitney.load(path)


class MakesTensors(nn.Module):
    def forward(self, x: Tensor):
        return x + torch.arange(x.size(0), device=x.device)


class MovesToGpu(nn.Module):
    def forward(self, x: Tensor):
        return x.cuda() + torch.arange(x.size(0)).to("cuda:1")


def test_devices_in_the_graph_follow_the_chosen_one(bare):
    x = torch.ones(3)
    traced_on_gpu = bare(torch.jit.trace(MakesTensors(), x))
    rewrite_archive(traced_on_gpu, ".py", lambda code: code.replace(b'"cpu"', b'"cuda:0"'))
    for path in (traced_on_gpu, bare(MovesToGpu(), "moves.pt")):
        assert jitney.load(path)(x).tolist() == [1, 2, 3]


def test_an_absent_device_is_named(bare):
    with pytest.raises(jitney.LoadError, match="device 'cuda:99' is not available"):
        jitney.load(bare(Identity()), device="cuda:99")


@pytest.mark.filterwarnings("error::jitney.ModelWarning")
def test_a_module_saved_while_training_runs_in_eval_mode(bare, loaded):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    path, x = bare(module.train(), "training.pt"), torch.randn(5, 4)
    assert torch.equal(jitney.load(path, optimize=False)(x), module.eval()(x))
    model = jitney.load(path)
    assert torch.equal(model(x), loaded(module.eval())(x))
    assert not model.stateful


@pytest.mark.parametrize(
    ("layer", "name"), [(nn.Dropout, "dropout"), (nn.BatchNorm1d, "batch_norm")]
)
def test_training_that_a_trace_fixed_is_warned_of(layer, name, bare):
    module = nn.Sequential(nn.Linear(1, 1), layer(1)).train()
    path = bare(torch.jit.trace(module, torch.randn(5, 1), check_trace=False))
    with pytest.warns(jitney.ModelWarning, match=f"aten::{name} is fixed in training mode"):
        jitney.load(path)
