"""A user's example stays out of the files that jitney writes, unless it is asked to store it."""

from pathlib import Path

import jitney
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from jitney_cli.main import cli
from leaks import holds
from support import mlp
from torch import Tensor, nn

SECRET = torch.rand(3, 4, generator=torch.Generator().manual_seed(7)) + 40
COMMANDS = [
    "prepare m.pt out",
    "export m.pt out",
    "split m.pt out --stages 2 --by size",
    "optimize m.pt out --skip onnx --skip aotinductor --skip torchscript",
]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("secret.npy", SECRET)


def command(line):
    result = CliRunner().invoke(cli, line, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("line", COMMANDS)
def test_only_the_flag_stores_the_real_example(line):
    # The source holds it too.
    jitney.save(mlp(), "m.pt", SECRET, store_example=True)
    for given in ("", "--input secret.npy"):
        command(f"{line} {given}")
        assert not holds(Path("out"), SECRET)
        assert jitney.load("out").example["input"].shape == SECRET.shape
    command(f"{line} --input secret.npy --store-example")
    assert holds(Path("out"), SECRET)
    assert torch.equal(jitney.load("out").example["input"], SECRET)


@pytest.mark.parametrize("line", COMMANDS[:3])
def test_no_example_at_all(line, bare):
    bare(mlp(), "m.pt")
    command(f"{line} --input secret.npy --no-store-example")
    assert jitney.load("out").example == {}


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.Linear(4, 4), nn.Buffer(torch.zeros(3, 4))

    def forward(self, x: Tensor, mode: str = "sum"):
        y = self.layer(x) + self.last if mode == "sum" else x
        self.last.copy_(x)
        return y

    @torch.jit.export
    def other(self, x: Tensor, extra: Tensor | None = None):
        return x if extra is None else x + extra


def test_neither_state_nor_another_method_nor_a_replaced_example_keeps_it(bare):
    path, out = bare(Remembers()), Path("out")
    jitney.export_onnx(path, out, (SECRET, "sum"))
    exported = jitney.load(out)
    assert not holds(out, SECRET)
    assert exported.infer(exported.example)["output"].shape == (3, 4)
    jitney.quantization.quantize_file(path, out, samples=[SECRET] * 4)
    assert not holds(out, SECRET)

    jitney.prepare(path, path, {"x": -SECRET, "extra": SECRET}, method="other", store_example=True)
    jitney.prepare(path, out, {"x": torch.ones(3, 4)})
    assert (holds(path, SECRET), holds(out, SECRET)) == (True, False)
    jitney.prepare(path, out, {"x": torch.ones(3, 4)}, method="other", store_example=True)
    assert not holds(out, SECRET)
