"""jitney optimize, and the folders that it writes."""

import json
import os
import shutil
import subprocess
from contextlib import closing
from typing import NamedTuple

import jitney
import numpy as np
import pytest
import torch
from corpus.reference import assert_same
from jitney.serving import Repository
from jitney.tuning.candidates import _compile, _export
from jitney.tuning.report import Setting
from jitney.tuning.subprocesses import CandidateProcess, Dropped
from jitney.tuning.timing import SettingSearch
from jitney_cli.optimize import _print as print_report
from leaks import holds
from support import JITNEY, Accumulator, body_of, mlp, request, run, serving
from torch import Tensor, nn

QUICK = ["onnx", "aot"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Runs `jitney optimize` on a file without a signature."""
    folder = tmp_path_factory.mktemp("tuned")
    torch.jit.script(mlp()).save(str(folder / "small.pt"))
    flags = "--input", "float32:batch,4", "--goal", "throughput", "--json"
    command = *JITNEY, "optimize", folder / "small.pt", folder / "out", *flags
    report = json.loads(run(*command, env=os.environ | {"CXX": "no-such-compiler"}))
    return folder / "small.pt", folder / "out", report


def test_the_folder_is_loaded_and_served_as_it_is(tuned):
    path, folder, report = tuned
    rows = {row["name"]: row for row in report["candidates"]}
    assert [name for name, row in rows.items() if row["speedup"]] == [
        "Original",
        "TorchScript",
        "ONNX Runtime",
    ]
    assert "no compiler no-such-compiler" in rows["AOTInductor"]["dropped"]
    assert (folder / "original.pt").read_bytes() == path.read_bytes()
    manifest = json.loads((folder / "optimized.json").read_text())
    assert {file.name for file in folder.iterdir()} == {"optimized.json", *manifest["files"]}

    x = torch.randn(7, 4)
    expected = torch.jit.load(path)(x).detach()
    assert_same(jitney.load(folder)(x), expected)
    with serving(folder) as (_, address):
        port = int(address.rpartition(":")[2])
        reply = request(port, "/v2/models/small/infer", body_of(input=x.numpy()))[1]
        np.testing.assert_allclose(reply["outputs"][0]["data"], expected.flatten(), atol=1e-5)
        batch = request(port, "/v2/models/small/config")[1]["max_batch_size"]
        assert batch in (
            report["winner"]["setting"]["batch_size"],
            0 if manifest["max_batch_size"] == 1 else None,
        )


def changed(tuned, tmp_path, **winner):
    folder = shutil.copytree(tuned[1], tmp_path / "copy")
    manifest = json.loads((folder / "optimized.json").read_text())
    manifest["winner"] |= winner
    (folder / "optimized.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize(
    ("winner", "cause"),
    [
        ({"needs": {"cpu": ["avx1024"]}}, "this CPU lacks avx1024"),
        ({"needs": {"torch": "1.0.0"}}, "compiled for torch 1.0.0"),
        ({"file": "gone.onnx"}, "gone.onnx"),
    ],
)
def test_the_original_runs_where_the_winner_cannot(winner, cause, tuned, tmp_path):
    with pytest.warns(jitney.ModelWarning, match=f"the original runs in place of .*{cause}"):
        model = jitney.load(changed(tuned, tmp_path, **winner))
    x = torch.randn(2, 4)
    assert_same(model(x), torch.jit.load(tuned[0])(x).detach())


def test_a_bad_manifest_is_refused(tuned, tmp_path):
    folder = changed(tuned, tmp_path, file="../small.pt")
    with pytest.raises(jitney.LoadError, match="outside the folder"):
        jitney.load(folder)
    for text, message in [('{"version": 2}', "upgrade jitney"), ("{", "is damaged")]:
        (folder / "optimized.json").write_text(text)
        with pytest.raises(jitney.LoadError, match=message):
            jitney.load(folder)


def test_a_folder_with_other_files_is_left_alone(tuned, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    command = [*JITNEY, "optimize", tuned[0], tmp_path, "--input", "float32:1,4"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "holds other files, such as 'notes.txt'" in done.stderr) == (1, True)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_only_quantized_candidates_within_the_error_may_win(tmp_path, capsys):
    module, x = nn.Linear(512, 512).requires_grad_(False), torch.randn(8, 512)
    jitney.save(module, tmp_path / "m.pt", x)
    report = jitney.optimize(tmp_path / "m.pt", tmp_path / "out", max_error=0.02, skip=QUICK)
    assert (report.measured_on, report.winner.choices) == ("stored example", 8)
    rows = {row.name: row for row in report.candidates}
    assert 0.001 < rows["TorchScript, 8 bits"].error < 0.02
    print_report(report, lossy=True)
    assert f" {rows['TorchScript, 4 bits'].changed_choices} of 8\n" in capsys.readouterr().out
    assert rows["TorchScript, 4 bits"].dropped == "its error is over 0.02"
    assert (jitney.load(tmp_path / "out")(x) - module(x)).norm() <= 0.02 * module(x).norm()


def test_state_and_other_methods_are_kept(tmp_path):
    jitney.save(Accumulator(), tmp_path / "m.pt", torch.ones(2))
    report = jitney.optimize(tmp_path / "m.pt", tmp_path / "out")
    assert "would lose the method peek" in report.candidates[2].dropped
    model = jitney.load(tmp_path / "out")
    assert (model(torch.ones(2)).tolist(), model.peek().tolist()) == ([1, 1], [1, 1])


class Calls:
    """Unpickling it in a candidate's process calls a function there."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    ("call", "seconds", "reason"),
    [((os.abort, ()), 120, "Aborted"), ((os.system, ("sleep 600",)), 1, "took over 1 s")],
)
def test_a_crash_or_a_hang_costs_one_row(call, seconds, reason):
    process = CandidateProcess(seconds)
    with pytest.raises(Dropped, match=reason):
        process.call("time", Calls(*call))
    assert process._process.returncode is not None


def test_a_program_that_a_candidate_starts_does_not_wait_for_input():
    with (
        closing(CandidateProcess(120)) as process,
        pytest.raises(Dropped, match="missing 1 required"),
    ):
        process.call("time", Calls(os.system, ("cat",)))


class Modelled:
    """A fake candidate, whose calls take a fixed time plus a time for each row."""

    def __init__(self, fixed, each):
        self.fixed, self.each = fixed, each

    def call(self, method, setting=None, seconds=None):
        if method == "batches":
            return True
        if self.fixed is None:
            raise Dropped("it crashed")
        return [self.fixed + self.each * (setting.batch_size or 1) / setting.threads**0.5]


@pytest.mark.parametrize(
    ("goal", "p99", "expected"),
    [
        ("latency", None, ("nimble", 1, 4, None)),
        ("throughput", None, ("bulky", 4, 1, 64)),
        ("throughput", 0.06, ("bulky", 4, 1, 16)),
        ("throughput", 0.02, ("nimble", 4, 1, 4)),
    ],
)
def test_the_goal_and_the_bound_choose_the_setting(goal, p99, expected):
    processes = {
        "nimble": Modelled(1e-3, 2e-3),
        "bulky": Modelled(1e-2, 1e-3),
        "bad": Modelled(None, 0),
    }
    search = SettingSearch(processes, goal, p99)
    best = search.best_of(list(search.run(4, 1, lambda _: None).values()))
    assert (best.name, *vars(best.setting).values()) == expected
    assert search.dropped == {"bad": "it crashed"}


def test_on_a_gpu_only_the_batch_size_is_tuned():
    steps = []
    search = SettingSearch(
        {"a": Modelled(1e-2, 1e-3), "b": Modelled(1e-2, 2e-3)}, "throughput", None, False
    )
    assert search.run(16, 1, steps.append)["a"].setting == Setting(1, 16, 64)
    assert "Timing 8 settings in alternation" in steps


def test_settings_that_were_not_tuned_keep_the_servers_defaults(tuned, tmp_path):
    manifest = changed(tuned, tmp_path) / "optimized.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"workers": None}))
    assert Repository([manifest.parent]).service.options.workers is None


class Scores(NamedTuple):
    best: Tensor
    scores: Tensor


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 5)

    def forward(self, image: Tensor, offset: Tensor):
        y = self.conv(image).relu()
        scores = self.head(y.view(y.size(0), 4, -1).mean(2)) + offset
        return Scores(scores.argmax(1), scores)


@pytest.mark.parametrize(
    ("build", "name"),
    [pytest.param(_compile, "model.pt2", marks=pytest.mark.full), (_export, "model.onnx")],
)
def test_each_kind_of_winner_is_called_as_the_original_was(build, name, tuned, tmp_path):
    module, example = Classifier().requires_grad_(False), (torch.randn(1, 3, 8, 8), torch.ones(5))
    folder = changed(tuned, tmp_path, file=name)
    jitney.save(module, folder / "original.pt", example, dynamic={"image": {0: "batch"}})
    real = {"image": torch.rand(1, 3, 8, 8), "offset": example[1]}
    job = jitney.tuning.candidates.Job(folder / "original.pt", "forward", (), "cpu", real, True)
    build(job, folder / name)
    assert not holds(folder / name, real["image"])
    model, original = jitney.load(folder), jitney.load(folder / "original.pt")
    assert (model.info.format != "torchscript", model.signature) == (True, original.signature)
    for rows in (1, 3, 40):
        image = torch.randn(rows, 3, 8, 8)
        result = model(offset=example[1], image=image)
        assert result._fields == Scores._fields
        assert_same(result, module(image, example[1]))

    # Inside a repository, native code needs permission.
    formats = []
    Repository([tmp_path], announce=lambda *served: formats.append(served[2].info.format))
    assert formats == ["torchscript" if name == "model.pt2" else "onnx"]
