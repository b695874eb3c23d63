import jitney
import numpy as np
import pytest
import torch
from support import Accumulator, Mixed, mixed_arguments, mlp
from torch import Tensor, nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def unscriptable(function):
    class Module(nn.Module):
        def forward(self, x):
            return (lambda: function(x))()

    return Module()


def test_the_file_is_ordinary_torchscript_with_a_signature_and_an_example(path):
    module, x = mlp(), torch.randn(2, 4)
    signature = jitney.save(module, path, example_inputs=(x,))
    model = jitney.load(path)
    assert str(signature) == "(input: float32[batch, 4]) -> (output: float32[batch, 3])"
    assert model.signature == signature
    assert torch.equal(model.example["input"], x)
    assert torch.equal(torch.jit.load(path)(x), module(x))


def test_the_example_can_be_left_out(path):
    jitney.save(mlp(), path, np.full((1, 4), 1234.5, np.float32), store_example=False)
    assert jitney.load(path).example == {}
    assert np.float32(1234.5).tobytes() not in path.read_bytes()


def test_nested_arguments_share_one_batch(path):
    args = mixed_arguments()
    signature = jitney.save(Mixed(), path, args, example_kwargs={"scale": 0.5})
    shapes = {spec.name: spec.shape for spec in signature.inputs + signature.outputs}
    assert shapes["x"] == shapes["more.1"] == shapes["named.a"] == shapes["total"]
    assert shapes["x"] == ("batch", "x_dim1")
    model = jitney.load(path)
    assert torch.equal(model.infer(model.example)["total"], Mixed()(*args, scale=0.5).total)
    with pytest.raises(jitney.InputError, match=r"batch is 4 in input 'x', and must be the same"):
        model(torch.ones(4, 2), *args[1:])


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 3)

    def forward(self, ids: Tensor, mask: Tensor):
        return {"tokens": self.embed(ids) * mask.unsqueeze(2), "count": mask.sum(1)}


@pytest.mark.parametrize(
    ("module", "example", "expected"),
    [
        (
            nn.Conv2d(3, 4, 3),
            torch.ones(1, 3, 8, 8),
            "(input: float32[batch, 3, input_dim2, input_dim3]) "
            "-> (output: float32[batch, 4, output_dim2, output_dim3])",
        ),
        (
            Masked(),
            (torch.ones(5, 5).long(), torch.ones(5, 5)),
            "(ids: int64[batch, ids_dim1], mask: float32[batch, ids_dim1]) "
            "-> (tokens: float32[batch, ids_dim1, 3], count: float32[batch])",
        ),
        (
            unscriptable(lambda x: x.sum(1) / len(x[0])),  # A trace fixes len().
            torch.ones(2, 3),
            "(x: float32[batch, 3]) -> (output: float32[batch])",
        ),
        (
            unscriptable(lambda x: x if x.size(0) == 1 else x - x.mean(0)),
            torch.rand(4, 3),
            "(x: float32[4, x_dim1]) -> (output: float32[4, x_dim1])",
        ),
    ],
)
def test_dimensions_are_free_only_where_the_answer_holds(module, example, expected, path):
    assert str(jitney.save(module, path, example)) == expected


def test_dynamic_overrides(path):
    x = torch.ones(2, 4)
    assert jitney.save(mlp(), path, x, dynamic=False).inputs[0].shape == (2, 4)
    assert jitney.save(mlp(), path, x, dynamic={"input": {0: "n"}}).outputs[0].shape == ("n", 3)
    with pytest.warns(jitney.ModelWarning, match="at other sizes"):
        jitney.save(unscriptable(lambda x: x * len(x)), path, x, dynamic={"x": [0]})
    with pytest.raises(jitney.Error, match="dynamic= names 'y'; the inputs are: input"):
        jitney.save(mlp(), path, x, dynamic={"y": [0]})


def test_a_trace_that_misses_a_branch_is_refused_and_the_old_file_stays(path):
    path.write_bytes(b"old")
    with pytest.raises(jitney.ExportError, match="on other values than the example's"):
        jitney.save(unscriptable(lambda x: x / 255 if x.max() > 100 else x), path, torch.rand(3))
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, b"old")]


def test_a_branch_that_no_input_reached_is_warned_of(path):
    with pytest.warns(jitney.ModelWarning, match="reads tensor values into Python"):
        jitney.save(unscriptable(lambda x: x * 2 if x[0] == 42 else x + 1), path, torch.rand(3))


def test_what_cannot_be_traced_faithfully_is_refused(path):
    class Counts(nn.Module):
        calls = 0

        def forward(self, x, scale=1):
            self.calls += 1
            return (lambda: x * self.calls * scale)()

    for example, message in [
        (None, "Pass example_inputs"),
        ((torch.ones(1), 2), "Tracing would fix its arguments that are not tensors"),
        (torch.ones(1), "traced module does not match the original"),
    ]:
        with pytest.raises(jitney.ExportError, match=message):
            jitney.save(Counts(), path, example)


def test_an_example_that_the_module_refuses_is_reported(path):
    with pytest.raises(jitney.ExportError, match="fails on the example: mat1 and mat2"):
        jitney.save(mlp(), path, torch.ones(2, 5))


class TracedAccumulator(Accumulator):
    def forward(self, x):
        return (lambda: self.total.add_(x) + 0)()


@pytest.mark.parametrize("kind", [Accumulator, TracedAccumulator])
def test_saving_moves_no_state(kind, path):
    module = kind()
    module(torch.ones(2))
    jitney.save(module, path, torch.ones(2))
    assert module.total.tolist() == [1, 1]
    assert module.training
    assert jitney.load(path)(torch.ones(2)).tolist() == [2, 2]


def test_random_models_are_saved_and_the_generator_is_left_alone(path):
    x, before = torch.ones(2, 3), torch.get_rng_state()
    signature = jitney.save(unscriptable(lambda x: x + torch.randn_like(x)), path, x)
    assert signature.inputs[0].shape == ("batch", "x_dim1")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(jitney.Error, match=r"cannot write .*No such file"):
        jitney.save(mlp(), tmp_path / "absent" / "m.pt")
