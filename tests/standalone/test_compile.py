"""jitney.compile, with its files run by jitney_engine and by jitney.load."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import corpus
import jitney
import jitney_engine
import numpy as np
import pytest
import torch
from corpus.reference import LOSSY_TOLERANCE, Original, assert_same, relative_error
from safetensors import safe_open
from standalone.calls import as_tensors
from support import Accumulator, Mixed, body_of, command, mixed_arguments, mlp, request, serving
from torch import Tensor, nn


@pytest.fixture
def compiled(tmp_path):
    def make(model, example, **options):
        jitney.compile(model, tmp_path / "m.jitney", example, **options)
        engine = jitney_engine.load(tmp_path / "m.jitney")
        engine.check()
        return engine

    return make


def test_dimensions_stay_free_and_the_file_is_safetensors(compiled, tmp_path):
    module = mlp().requires_grad_(False)
    model = compiled(module, secret := torch.randn(2, 4))
    assert model.inputs == (("input", np.float32, ("batch", 4)),)
    for rows in (1, 2, 77):
        x = torch.randn(rows, 4)
        assert_same(as_tensors(model(x.numpy())), module(x))
        assert_same(jitney.load(tmp_path / "m.jitney")(x), module(x))
    with safe_open(tmp_path / "m.jitney", "pt") as file:
        assert json.loads(file.metadata()["program"])["body"]["ops"][0]["op"] == "aten::linear"
        assert torch.equal(file.get_tensor("0"), module[0].weight)
    assert secret.numpy().tobytes() not in (tmp_path / "m.jitney").read_bytes()


class Collatz(nn.Module):
    def forward(self, x: Tensor, limit: int):
        steps, path = 0, [x]
        while bool(x.max() > 1) and steps < limit:
            x = x // 2 if int(x[0]) % 2 == 0 else 3 * x + 1
            path.append(x)
            steps += 1
        return {"path": torch.stack(path)}, steps


def test_branches_and_loops_follow_the_data(compiled):
    model = compiled(Collatz(), (torch.tensor([6]), 20))
    for start, limit in [(1, 9), (7, 99), (27, 200), (27, 3), (6, 20)]:
        result = as_tensors(model(np.array([start]), limit))
        assert_same(result, Collatz()(torch.tensor([start]), limit))


def test_each_stream_has_its_own_state_and_a_failed_call_keeps_it(compiled, tmp_path):
    model, ones = compiled(Accumulator(), torch.ones(2)), np.ones(2, np.float32)
    assert model.state == ("total",)
    assert [model(ones)[0], model(ones)[0], model.stream()(ones)[0]] == [1, 2, 1]
    with pytest.raises(jitney_engine.InputError, match=r"float32\[3\], expected float32\[2\]"):
        model(np.ones(3, np.float32))
    assert model(ones)[0] == 3
    model.reset()
    assert model(ones)[0] == 1
    hosted = jitney.load(tmp_path / "m.jitney")
    assert [hosted(ones)[0], hosted(ones)[0], hosted.stream()(ones)[0]] == [1, 2, 1]


def test_silero_streams_at_both_rates(silero, compiled):
    model = compiled(silero, (torch.randn(1, 512), 16000))
    original = Original(silero)
    for batch, rate in [(1, 16000)] * 3 + [(1, 8000)] * 2 + [(3, 16000)] * 2:
        x = torch.randn(batch, rate * 32 // 1000) / 4
        assert_same(as_tensors(model(x.numpy(), rate)), original(x, rate))
    with pytest.raises(jitney_engine.InputError, match="Supported sampling rates"):
        model(x.numpy(), 44100)


def test_nested_arguments_become_flat_and_text_is_fixed(tmp_path):
    arguments = mixed_arguments()
    report = jitney.compile(Mixed(), path := tmp_path / "m.jitney", arguments)
    assert report.fixed_inputs == ("label",)
    hosted, model = jitney.load(path), jitney_engine.load(path)
    expected = Mixed()(*arguments)
    assert_same(tuple(hosted(*arguments)), tuple(expected))
    flat = hosted.name_inputs(*arguments)
    result = model(**{port.name: flat[port.name] for port in model.inputs[:-2]})
    assert result._fields == expected._fields
    assert_same(tuple(as_tensors(result)), tuple(expected))
    assert_same(hosted(*arguments, 3.0, True).total, Mixed()(*arguments, 3.0, True).total)
    with pytest.raises(jitney.InputError, match="'label' was fixed at héllo"):
        hosted(*arguments[:-1], "other")


class Views(nn.Module):
    def forward(self, x: Tensor):
        y = x * 2
        y[:, 1] = 7
        y[0].add_(x[1])
        y[:, 2:][1:] *= -1
        y[::2, 1::2] += x[1:, :2]
        return y


class StaleView(nn.Module):
    def forward(self, x: Tensor):
        y = x * 2
        z = y.t()
        y.add_(1)
        return z


def test_a_write_reaches_the_whole_tensor_or_is_refused(compiled):
    x = torch.randn(3, 4)
    assert_same(as_tensors(compiled(Views(), x)(x.numpy())), Views()(x))
    with pytest.raises(jitney.ExportError, match=r"aten::add_\S* at test_compile.py:\d+ .* share"):
        compiled(StaleView(), x)


class Exotic(nn.Module):
    def forward(self, x: Tensor):
        y = x.cummax(0)[0]
        return torch.linalg.inv(y)


@pytest.mark.parametrize("form", ["script", "trace", "export"])
def test_a_refusal_names_each_operator_and_its_line(form, tmp_path):
    x = torch.randn(3, 3)
    make = {
        "script": lambda: torch.jit.script(Exotic()),
        "trace": lambda: torch.jit.trace(Exotic(), x),
        "export": lambda: torch.export.export(Exotic(), (x,)),
    }
    line = Exotic.forward.__code__.co_firstlineno
    with pytest.raises(jitney.ExportError) as refusal:
        jitney.compile(make[form](), tmp_path / "m.jitney", x)
    assert refusal.match(rf"aten::cummax\n.*test_compile.py:{line + 1}")
    assert refusal.match(rf"aten::linalg_inv\n.*test_compile.py:{line + 2}")
    assert not list(tmp_path.iterdir())


def test_a_dtype_that_the_engine_lacks_is_named(tmp_path):
    with pytest.raises(jitney.ExportError, match="'input' is a tensor of float16"):
        jitney.compile(mlp().half(), tmp_path / "m.jitney", torch.ones(1, 4).half())


@pytest.mark.parametrize("options", [{"bits": 4}, {"static": True}], ids=str)
def test_quantized_weights_stay_packed(options, compiled, tmp_path):
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 64)
    x = torch.randn(4, 3, 8, 8)
    jitney.save(nn.Sequential(*layers), tmp_path / "float.pt", x)
    packed = jitney.quantize(tmp_path / "float.pt", samples=[x, -x], **options)
    assert_same(as_tensors(compiled(packed, x[:1])(x.numpy())), packed(x))
    assert (tmp_path / "m.jitney").stat().st_size < (tmp_path / "float.pt").stat().st_size / 3


def test_bfloat16_is_measured_where_the_cpu_has_it(tmp_path):
    module = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).requires_grad_(False)
    x = torch.randn(32, 64)
    report = jitney.compile(module, tmp_path / "m.jitney", x, precision="bfloat16")
    error = relative_error(as_tensors(jitney_engine.load(report.file)(x.numpy())), module(x))
    assert error == pytest.approx(report.precision_error or 0, rel=0.1, abs=1e-6)
    assert error < LOSSY_TOLERANCE


def test_inputs_in_any_layout_and_the_mistakes_that_are_named(compiled):
    model, x = compiled(mlp(), torch.ones(2, 4)), np.arange(8, dtype=np.float32).reshape(2, 4)
    odd = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(2, 4)
    for same in (np.asfortranarray(x), x.astype(">f4"), x.tolist(), torch.from_numpy(x), odd):
        np.testing.assert_array_equal(model(same), model.infer({"input": x})["output"])
    for args, message in [
        ((x.astype(np.float64),), r"float64\[2, 4\], expected float32\[batch, 4\]"),
        ((x.astype(np.float16),), "is float16, expected float32"),
        (([[1], [2, 3]],), "not an array of float32"),
        (("text",), "expected float32"),
        ((x[:0],), "empty"),
        ((x, x), r"takes \['input'\]"),
    ]:
        with pytest.raises(jitney_engine.InputError, match=message):
            model(*args)
    with pytest.raises(jitney_engine.InputError, match="threads is 0"):
        model.stream(0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_share_a_model_and_its_workers_survive_a_fork(compiled):
    module = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3))
    model = compiled(module.requires_grad_(False), torch.randn(1, 8, 20, 20)).stream(threads=3)
    start = threading.Barrier(4)

    def work(size):
        x, own = torch.full((1, 8, size, 40), size / 50), model.stream(2) if size % 2 else model
        start.wait()
        for _ in range(5):
            assert_same(as_tensors(own(x.numpy())), module(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [30, 31, 40, 41]))
    expected = model(x := np.ones((1, 8, 60, 60), np.float32))
    if (child := os.fork()) == 0:
        os._exit(not np.array_equal(model(x), expected))
    assert os.waitpid(child, 0)[1] == 0


def test_the_commands_compile_run_and_serve(tmp_path):
    module, path = mlp().requires_grad_(False), tmp_path / "models/m.jitney"
    torch.jit.script(module).save(str(tmp_path / "m.pt"))
    path.parent.mkdir()
    assert "needs one for: input" in command("compile", tmp_path / "m.pt", path).output
    printed = command("compile", tmp_path / "m.pt", path, "--input", "float32:rows,4").output
    assert "output: float32[rows, 3]" in printed
    assert "output: float32[" in command("run", path).output
    x = torch.randn(3, 4)
    with serving(path.parent) as (_, address):
        port = int(address.rpartition(":")[2])
        _, reply = request(port, "/v2/models/m/infer", body_of(input=x.numpy()))
    assert_same(torch.tensor(reply["outputs"][0]["data"]).view(3, 3), module(x))


@pytest.mark.full
@pytest.mark.parametrize(
    ("entry", "traced"), list(corpus.files()), ids=lambda x: getattr(x, "name", x)
)
def test_a_model_of_the_corpus_is_right_or_refused_by_name(entry, traced, tmp_path):
    example = entry.save(tmp_path / "m.pt", traced)
    try:
        jitney.compile(tmp_path / "m.pt", tmp_path / "m.jitney", example)
    except jitney.ExportError as error:
        assert "::" in str(error)  # noqa: PT017
        return
    for inputs in (example, entry.inputs(3, 9), entry.inputs(1, 7)):
        model, original = jitney.load(tmp_path / "m.jitney"), Original(tmp_path / "m.pt")
        assert_same(model(*inputs), original(*inputs))
