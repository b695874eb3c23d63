import zipfile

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
    assert model.example["input"].shape == x.shape
    assert torch.equal(torch.jit.load(path)(x), module(x))


def test_the_example_can_be_left_out(path):
    jitney.save(mlp(), path, np.full((1, 4), 1234.5, np.float32), store_example=False)
    assert jitney.load(path).example == {}
    assert np.float32(1234.5).tobytes() not in path.read_bytes()


def test_nested_arguments_share_one_batch(path):
    args = mixed_arguments()
    signature = jitney.save(Mixed(), path, args, example_kwargs={"scale": 0.5}, store_example=True)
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


def through_a_write(x):
    total = torch.zeros(2)
    total[0] = x.sum()
    return total.tolist()[0] == 42


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x[0] == 42,
        lambda x: x.tolist()[0] == 42,
        lambda x: x.numpy()[0] == 42,
        lambda x: np.asarray(x * 2)[0] == 42,
        lambda x: torch.equal(x, torch.full((3,), 42.0)),
        lambda x: torch.allclose(x, torch.full((3,), 42.0)),
        lambda x: float(x.sum()) == 42,
        lambda x: 42 in x,
        lambda x: len((x == 42).nonzero()) > 0,
        lambda x: x[x == 42].shape[0] > 0,
        lambda x: x[x == 42].numel() > 0,
        through_a_write,
    ],
)
def test_a_branch_on_data_that_no_probe_reaches_is_refused_unless_accepted(condition, path):
    module, x = unscriptable(lambda x: x * 2 if condition(x) else x + 1), torch.rand(3)
    with pytest.raises(jitney.ExportError, match=r"reads tensor values .*test_save.py:\d+"):
        jitney.save(module, path, x)
    assert not path.exists()
    jitney.save(module, path, x, trust_trace=True)
    assert torch.equal(jitney.load(path)(x), x + 1)


def test_reading_sizes_and_constants_is_no_branch_on_data(path):
    scale, order = torch.tensor(3.0), torch.tensor([1, 0])
    module = unscriptable(lambda x: x * scale.item() if x[order].size(0) == len(order) else x)
    jitney.save(module, path, torch.rand(3))
    assert jitney.load(path)(torch.ones(3)).tolist() == [3, 3, 3]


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


@pytest.mark.parametrize("store_example", [None, True])
def test_the_real_example_is_stored_only_on_request(store_example, path):
    class Takes(nn.Module):
        def forward(self, x: Tensor, ids: Tensor, name: str, age: int, doses: list[float]):
            return x * age * doses[0] + torch.ones(9999)[ids].sum() + len(name)

    x, ids = torch.full((2, 4), 1234.5), torch.tensor([[7771, 7772]])
    jitney.save(Takes(), path, (x, ids, "Ada Patient", 7773, [0.777]), store_example=store_example)
    with zipfile.ZipFile(path) as archive:
        stored = b"".join(map(archive.read, archive.namelist()))
    secrets = [x, ids, np.bytes_("Ada Patient"), np.int64(7773), np.float64(0.777)]
    assert {np.asarray(secret).tobytes() in stored for secret in secrets} == {bool(store_example)}
    model = jitney.load(path)
    assert model.infer(model.example)["output"].shape == (2, 4)


class Encoder(nn.Module):
    """As BERT, it broadcasts token types, and reads only as much of the mask as it needs."""

    def __init__(self):
        super().__init__()
        self.words, self.types = nn.Embedding(10, 3), nn.Embedding(2, 3)

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor):
        used = mask[torch.arange(ids.size(0))[:, None], torch.arange(ids.size(1))]
        return (self.words(ids) + self.types(types)) * used.unsqueeze(2)


@pytest.mark.parametrize("shape", [(1, 5), (2, 5), (4, 4)])
def test_one_axis_has_one_name(shape, path, bare):
    example = torch.randint(10, shape), torch.ones(shape).long(), torch.zeros(shape).long()
    named = dict(zip(["ids", "mask", "types"], example, strict=True))
    prepared = jitney.prepare(bare(Encoder(), "bare.pt"), path.with_name("prepared.pt"), named)
    for signature in (jitney.save(Encoder(), path, example), prepared):
        assert {spec.shape for spec in signature.inputs} == {("batch", "ids_dim1")}
        assert signature.outputs[0].shape == ("batch", "ids_dim1", 3)


class Cached(nn.Module):
    def forward(self, cache: Tensor, x: Tensor):
        """The cache is [layers, batch, steps, features]."""
        longer = torch.cat([cache, x.expand(cache.size(0), -1, -1).unsqueeze(2)], 2)
        return longer.mean(0).mean(1) + x, longer


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_only_a_batch_is_called_batch(batch, path):
    signature = jitney.save(Cached(), path, (torch.rand(2, batch, 5, 7), torch.rand(batch, 7)))
    assert signature.inputs[0].shape == ("cache_dim0", "batch", "cache_dim2", "cache_dim3")
    assert signature.inputs[1].shape == ("batch", "cache_dim3")


def test_the_steps_of_a_sequence_are_no_batch(path):
    lstm = nn.LSTM(4, 3)
    signature = jitney.save(torch.jit.trace(lstm, torch.rand(5, 2, 4)), path, torch.rand(5, 2, 4))
    assert signature.inputs[0].shape == ("input_dim0", "input_dim1", 4)


def test_a_generated_example_is_one_that_the_model_takes_and_ends_on(path):
    class Grows(nn.Module):
        def forward(self, x: Tensor, rate: int):
            assert rate == 16000
            while x.min() < 100:
                x = x * 2
            return x

    jitney.save(Grows(), path, (torch.full((2, 8), 3.0), 16000), dynamic=False)
    example = jitney.load(path).example
    assert not (example["x"] == 3).any()
    assert Grows()(example["x"], int(example["rate"])).min() >= 100
