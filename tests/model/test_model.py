"""Calling a loaded model."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jitney
import numpy as np
import pytest
import torch
from support import Accumulator, Identity, Mixed, mixed_arguments, mlp
from torch import Tensor, nn


def test_every_kind_of_argument_and_result(loaded):
    model, args = loaded(Mixed()), mixed_arguments()
    for extra in [{}, {"scale": 3, "negate": np.True_, "offset": torch.ones(2)}]:
        result, expected = model(*args, **extra), Mixed()(*args, **extra)
        assert torch.equal(result.total, expected.total)
        assert (result.label, result.sizes) == ("héllo!", [2, 1])


def test_flat_names_give_the_same_answer(loaded):
    model, args = loaded(Mixed()), mixed_arguments()
    flat = model.name_inputs(*args)
    assert " ".join(flat) == "x pair.0 pair.1 more.0 more.1 named.a label scale negate"
    outputs = model.infer(flat)
    assert list(outputs) == ["total", "label", "sizes"]
    assert torch.equal(outputs["total"], Mixed()(*args).total)


def test_a_bare_file_has_the_schemas_signature(loaded):
    assert str(loaded(Mixed()).signature) == (
        "(x: Tensor, pair.0: Tensor, pair.1: int, more: List[Tensor], named: Dict[str, Tensor], "
        "label: str, scale?: float, negate?: bool, offset?: Tensor) "
        "-> (total: Tensor, label: str, sizes: List[int])"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1.0]}, "input 'x' is of type list, expected Tensor; pass a torch tensor"),
        ({"x": np.array(["a"])}, "input 'x' is an array of <U1"),
        ({"pair": (torch.ones(2), 1.5)}, "input 'pair.1' is of type float, expected int"),
        ({"pair": (torch.ones(2), 2**70)}, "input 'pair.1' does not fit in 64 bits"),
        ({"pair": (torch.ones(2),)}, "input 'pair' has 1 members"),
        ({"named": {1: torch.ones(2)}}, r"input 'named.1 \(the key\)' is of type int"),
        ({"negate": 2}, "input 'negate' is of type int, expected bool"),
        ({"lable": "x"}, "there is no input 'lable'; the inputs are: x, pair"),
        ({"named": {}}, r"forward\(x: float32\[3, 2\].*failed: KeyError: a$"),
    ],
)
def test_bad_arguments_are_named(change, message, loaded):
    good = dict(zip(["x", "pair", "more", "named", "label"], mixed_arguments(), strict=True))
    with pytest.raises(jitney.InputError, match=message):
        loaded(Mixed())(**good | change)


def test_inputs_are_checked_against_the_signature(tmp_path):
    jitney.save(mlp(), tmp_path / "m.pt", torch.ones(2, 4))
    model, x = jitney.load(tmp_path / "m.pt"), torch.ones(2, 4)
    for call, message in [
        (lambda: model(np.ones((2, 4))), r"is float64\[2, 4\].*; convert it to float32"),
        (lambda: model(torch.ones(2, 5)), r"expected float32\[batch, 4\]; dimension 1 must be 4"),
        (lambda: model(torch.ones(4)), "add a leading dimension of 1"),
        (lambda: model(), "input 'input' is missing"),
        (lambda: model(x, x), "was given 2 arguments"),
        (lambda: model(x, input=x), "given twice"),
    ]:
        with pytest.raises(jitney.InputError, match=message):
            call()


def test_a_failure_inside_gives_its_cause_without_a_traceback(loaded):
    with pytest.raises(jitney.InputError) as caught:
        loaded(mlp())(torch.ones(2, 5))
    assert str(caught.value) == (
        "forward(input: float32[2, 5]) failed: "
        "mat1 and mat2 shapes cannot be multiplied (2x5 and 4x8)"
    )


class TestMemory:
    def test_arrays_are_read_in_place(self, loaded):
        array = np.ones((6, 4), np.float32)[::2].T
        assert np.shares_memory(loaded(Identity())(array).numpy(), array)

    def test_awkward_arrays_just_work(self, loaded):
        array = np.arange(6, dtype=np.float32)
        unaligned = np.frombuffer(b"x" + array.tobytes(), np.float32, offset=1)
        for given in (array[::-1], array.astype(">f4"), unaligned, array[:0], array[2]):
            np.testing.assert_array_equal(loaded(Identity())(given), given)

    def test_a_read_only_array_stays_as_it_is(self, loaded):
        array = np.frombuffer(bytes(8), np.float32)
        loaded(Identity())(array).add_(1)
        assert array.tolist() == [0, 0]

    def test_results_are_ordinary_tensors(self, loaded):
        result = loaded(mlp())(torch.ones(1, 4, requires_grad=True))
        assert not result.requires_grad
        assert not result.is_inference()

    def test_inputs_that_the_graph_writes_to_are_copied(self, loaded):
        class Scales(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(2))

            def forward(self, x: Tensor, rest: list[Tensor]):
                x /= 255
                torch.dropout(rest[0], 0.5, False)[0].zero_()
                rest.append(x)
                return x * self.weight

        model, x, y = loaded(Scales()), np.full(2, 255, np.float32), torch.ones(2, 2)
        assert model(x, [y]).tolist() == [1, 1]
        assert x.tolist() == [255, 255]
        assert (y == 1).all()
        assert not model.stateful

    def test_results_never_share_memory_with_weights(self, loaded):
        class Exposes(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(2, 2))

            def forward(self):
                return {"row": [self.weight[0]]}

        model = loaded(Exposes())
        model()["row"][0].zero_()
        assert model()["row"][0].tolist() == [1, 1]


def test_other_python_threads_run_while_a_model_does(loaded):
    class Waits(nn.Module):
        def forward(self, flags: Tensor):
            turns = 0
            while bool(flags[0] == 0) and turns < 5_000_000:
                turns += 1
            return flags[0] + 0

    model, flags = loaded(Waits()), np.zeros(1, np.int64)
    setter = threading.Timer(0.2, flags.fill, [1])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The timer can run only where the GIL is given up.
    try:
        setter.start()
        assert model(flags) == 1
    finally:
        sys.setswitchinterval(interval)
        setter.join()


def test_many_threads_get_their_own_answers(loaded):
    module = mlp()
    model, inputs = loaded(module), [torch.randn(1 + i % 5, 4) for i in range(400)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(model, [x.numpy() for x in inputs]))
    torch.testing.assert_close(results, [module(x) for x in inputs])


def test_other_methods_share_the_state(bare):
    path = bare(Accumulator())
    model = jitney.load(path)
    model(torch.ones(2))
    assert model.peek().tolist() == [1, 1]
    assert jitney.load(path, method="peek")().tolist() == [0, 0]
    with pytest.raises(AttributeError, match="no method 'poke'; the methods are: forward, peek"):
        model.poke()
