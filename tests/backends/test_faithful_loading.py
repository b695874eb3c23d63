"""Files whose meaning lies in more than forward's plain graph."""

import copy
import os
import pickle
import sys
import threading

import jitney
import pytest
import torch
from corpus.reference import Original, assert_same
from support import Accumulator, mlp, rewrite_archive, run
from torch import Tensor, nn
from torch.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
either_way = pytest.mark.parametrize("optimize", [True, False])


def scale_down(module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] / 255


def shift(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] + 1,)


def only_looks(module, inputs: tuple[Tensor]) -> None:
    assert inputs[0].size(0) < 9, "too many rows"


def names_the_result(module, inputs: tuple[Tensor], output: Tensor) -> dict[str, Tensor]:
    return {"scores": output + inputs[0].sum()}


@either_way
def test_hooks_run(optimize, bare):
    module = nn.Linear(4, 8)
    for hook in (scale_down, only_looks, shift):
        module.register_forward_pre_hook(hook)
    module.register_forward_hook(names_the_result)
    model, x = jitney.load(bare(module), optimize=optimize), 255 * torch.rand(2, 4)
    assert_same(model.infer({"input": x})["scores"], module(x)["scores"].detach())
    with pytest.raises(jitney.InputError, match="too many rows"):
        model(torch.ones(9, 4))


def caps_large_batches(module, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
    return output.clamp(max=0) if output.size(0) > 1 else None


def test_a_hook_that_returns_none_keeps_the_result(loaded):
    module = nn.Linear(4, 8).requires_grad_(False)
    module.register_forward_hook(caps_large_batches)
    model = loaded(module)
    for x in (torch.randn(1, 4), torch.randn(2, 4)):
        assert_same(model(x), module(x))


class KeepsAPlainTensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(2)

    def forward(self, x):
        return self.total.add_(x) * 2


@either_way
def test_a_written_constant_is_state(optimize, bare):
    traced = torch.jit.trace(nn.Sequential(KeepsAPlainTensor()), torch.zeros(2))
    model, x = jitney.load(bare(traced), optimize=optimize), torch.ones(2)
    assert model.stateful
    first, second = model.stream(), model.stream()
    assert [float(stream(x)[0]) for stream in (first, first, second, model)] == [2, 4, 2, 2]


def test_an_export_names_a_written_constant(bare, tmp_path):
    path = bare(torch.jit.trace(KeepsAPlainTensor(), torch.zeros(2), check_trace=False))
    with pytest.raises(jitney.ExportError, match="register that tensor as a buffer"):
        jitney.export_onnx(path, tmp_path / "m.onnx", torch.ones(2))


def test_a_traced_tensor_that_each_call_makes_anew_is_no_state(loaded):
    class Anew(nn.Module):
        def forward(self, x):
            w = torch.ones(2)
            F.dropout(w, 0.1, False).add_(x.mean())
            return x + w

    model = loaded(torch.jit.trace(Anew(), torch.ones(2), check_trace=False))
    assert not model.stateful
    model(torch.full((2,), torch.nan))
    assert [model(torch.ones(2)).tolist() for _ in range(4)] == [[3, 3]] * 4


HIDING = torch.library.Library("hiding", "DEF")
HIDING.define("add_to(Tensor total, Tensor x) -> Tensor")
HIDING.impl("add_to", lambda total, x: total.add_(x).clone(), "CPU")
HIDING.define("add(Tensor total, Tensor x) -> Tensor")
HIDING.impl("add", lambda total, x: total + x, "CPU")


class HidesAWrite(nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.total, self.writes = nn.Buffer(torch.zeros(2)), writes

    def forward(self, x):
        if self.writes:
            return torch.ops.hiding.add_to(self.total, x)
        return torch.ops.hiding.add(self.total, x)


@either_way
@pytest.mark.parametrize("has_example", [True, False])
@pytest.mark.parametrize("writes", [True, False])
def test_a_write_that_a_schema_hides_is_found(writes, has_example, optimize, bare):
    path, x = bare(HidesAWrite(writes)), torch.ones(2)
    if has_example:
        jitney.save(HidesAWrite(writes), path, x)
    model = jitney.load(path, optimize=optimize)
    assert model.stateful == (writes and has_example)
    first, second = model.stream(), model.stream()
    assert [float(stream(x)[0]) for stream in (first, first, second)] == [1, 1 + writes, 1]
    assert model.info.state == ["total"] * writes


class Forces(nn.Module):
    __constants__ = ("enables", "marks")

    def __init__(self, enables, marks):
        super().__init__()
        self.layer, self.enables, self.marks = nn.Linear(4, 8), enables, marks

    def forward(self, x):
        if self.enables:
            torch.set_grad_enabled(True)
        if self.marks:
            x = x.detach().requires_grad_(True)
        force = torch.autograd.grad([self.layer(x).sum() + x.pow(2).sum()], [x])[0]
        assert force is not None
        return force


@pytest.mark.parametrize("caller", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(("enables", "marks"), [(True, True), (False, True), (False, False)])
def test_a_model_that_computes_gradients(enables, marks, caller, loaded):
    module, x = Forces(enables, marks), torch.randn(3, 4)
    expected = module.layer.weight.detach().sum(0) + 2 * x
    model = loaded(module)
    with caller():
        result = model(x.clone())
        assert torch.is_grad_enabled() == (caller is torch.enable_grad)
    assert not result.requires_grad
    assert_same(result, expected)


def test_a_model_that_computes_gradients_is_saved_and_batched(tmp_path):
    module, x = Forces(False, True), torch.randn(3, 4)
    jitney.save(module, tmp_path / "m.pt", x)
    with jitney.Batcher(jitney.load(tmp_path / "m.pt")) as batcher:
        assert batcher.batches
        assert_same(batcher.submit(x).result(), module(x))


def test_a_device_that_is_compared_keeps_its_meaning(loaded):
    class Compares(nn.Module):
        def forward(self, x):
            gpus = [torch.device("cuda"), torch.device("cuda:1")]
            y = x * 2 if x.device == torch.device("cuda") or x.device == gpus[1] else x
            return y.to(gpus[0]), gpus[0].type

    result, name = loaded(Compares())(torch.ones(1))
    assert (result.tolist(), name) == ([1], "cuda")


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_the_callers_autocast_the_original_answers(traced, dtype, bare):
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1, groups=2), nn.Linear(3, 5)
    module, x = nn.Sequential(*layers).eval(), torch.randn(2, 4, 5, 5)
    path = bare(torch.jit.trace(module, x) if traced else module)
    model, original = jitney.load(path), Original(path)
    assert_same(model(x), original(x))
    given = x if traced else x.to(dtype)
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(given), original(given), rtol=0, atol=0)
    assert_same(model(x), original(x))


def test_each_form_of_call_is_checked(bare):
    module, x = nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8)).eval(), torch.randn(4, 8, 8)
    module[1].running_mean.normal_()
    path = bare(without_a_rank_check(module))
    model, original = jitney.load(path), Original(path)
    for given in (x[None], x, x[None], x):
        assert_same(model(given), original(given))


def without_a_rank_check(layers):
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = layers

        def forward(self, x):
            return F.batch_norm(self.conv(x), self.norm.running_mean, self.norm.running_var)

    return Functional()


class Unruly(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 8)

    def forward(self, x):
        print("called")
        steps = 7 % int(x.min())
        while x.min() < 100:
            x = x * 2
        return self.layer(x) + torch.randn(8) + steps


def test_the_check_neither_prints_nor_draws_nor_loops_for_ever(loaded, capfd):
    module, x = Unruly().requires_grad_(False), torch.full((2, 4), 3.0)
    model = loaded(module)
    answers = []
    for function in (model, module):
        torch.manual_seed(1)
        answers.append(function(x))
        assert capfd.readouterr().out == "called\n"
    assert_same(*answers)
    assert model.info.optimizations[-1] == "checked against the original on the first call"
    with pytest.raises(jitney.InputError, match="divided by zero"):
        model(x * 0)


def test_first_calls_of_several_forms_may_race(loaded):
    module = nn.Sequential(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 9)).requires_grad_(False)
    model, inputs = loaded(module), [torch.randn(*[2] * rank, 300) for rank in [0, 1, 2, 3] * 2]
    results = {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: model(inputs[i])})) for i in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([results[i] for i in range(8)], [module(x) for x in inputs])


def test_setting_an_attribute_says_how_to_change_it(loaded):
    with pytest.raises(AttributeError, match=r"torch.jit.load\(path\); m.threshold = "):
        loaded(mlp()).threshold = 0.9


FORKS = """
import os, signal, sys, torch, jitney
torch.set_num_threads(2)
jitney.set_thread_budget(2)
model, x = jitney.load(sys.argv[1]), torch.ones(64, 512)
for _ in range(2):  # Before the parent's first call, and after it.
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(int(model(x).shape != (64, 512)))
    assert os.waitpid(child, 0)[1] == 0
    model(x)
"""


def test_a_forked_child_gets_answers(bare):
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    run(sys.executable, "-c", FORKS, bare(nn.Linear(512, 512)), env=environment)


def test_a_deep_copy_has_the_state_and_goes_its_own_way(loaded):
    model, x = loaded(Accumulator()), torch.ones(2)
    model(x)
    twin = copy.deepcopy({"model": model})["model"]
    assert [float(m(x)[0]) for m in (twin, twin, model, copy.copy(model))] == [2, 3, 2, 3]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickling_is_refused_clearly(protocol, loaded):
    model = loaded(mlp())
    for value in (model, model.info):
        with pytest.raises(jitney.Error, match="cannot be pickled; pass the model's path"):
            pickle.dumps(value, protocol)


class Codec(nn.Module):
    @torch.jit.export
    def encode(self, x: Tensor):
        return x + 1

    @torch.jit.export
    def decode(self, x: Tensor):
        return x - 1


def test_without_forward_the_method_must_be_chosen(loaded):
    model, x = loaded(Codec()), torch.zeros(1)
    assert (model.encode(x).item(), model.decode(x).item()) == (1, -1)
    for use in (lambda: model(x), lambda: model.infer({"x": x}), lambda: jitney.Batcher(model)):
        with pytest.raises(jitney.InputError, match=r"choose a method .*: decode, encode"):
            use()


def test_the_methods_of_submodules(bare):
    holder, x = nn.Module(), torch.randn(2, 4)
    holder.encoder, holder.codec = mlp().requires_grad_(False), Codec()
    path = bare(holder)
    assert jitney.load(path).info.methods == ["encoder.forward", "codec.decode", "codec.encode"]
    assert_same(jitney.load(path, method="encoder.forward")(x), holder.encoder(x))
    assert_same(jitney.load(path, method="encoder.0.forward")(x), holder.encoder[0](x))


def with_operator(path, name):
    rewrite_archive(path, ".py", lambda code: code.replace(b"torch.relu(", name + b"("))
    return path


class Rectifies(nn.Module):
    def forward(self, x):
        return torch.relu(x)


def test_a_mobile_file_is_named_as_one(bare):
    with pytest.raises(jitney.LoadError, match="optimized for mobile devices and needs XNNPACK"):
        jitney.load(with_operator(bare(Rectifies()), b"ops.prepacked.no_such_run"))


def test_torchvision_is_imported_where_it_is_installed(bare, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)  # As if it were not installed.
    path = with_operator(bare(Rectifies()), b"ops.torchvision.halve")
    with pytest.raises(jitney.LoadError, match="of torchvision; install the torchvision"):
        jitney.load(path)
    (tmp_path / "torchvision.py").write_text(
        "import torch\n"
        "library = torch.library.Library('torchvision', 'FRAGMENT')\n"
        "library.define('halve(Tensor x) -> Tensor')\n"
        "library.impl('halve', lambda x: x / 2, 'CPU')\n"
    )
    script = "import sys, jitney, torch; print(jitney.load(sys.argv[1])(torch.ones(())).item())"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert run(sys.executable, "-c", script, path, env=environment) == "0.5\n"


def test_a_write_to_an_input_goes_where_it_would_in_torch(loaded):
    class Writes(nn.Module):
        def forward(self, x, y):
            x.contiguous().add_(1)
            return x + y

    model, x = loaded(Writes()), torch.zeros(2, 4)
    assert model(x, x).unique().tolist() == [2]
    assert model(x[:, :2], x[:, 2:]).unique().tolist() == [0]
    assert not x.any()


def test_a_warm_up_on_blank_inputs_does_not_cost_the_rewrites(loaded):
    module = nn.Sequential(nn.Linear(300, 64), nn.LayerNorm(64, eps=1e-12)).requires_grad_(False)
    module[0].weight -= module[0].weight.mean(1, keepdim=True)  # Ones give only rounding noise.
    module[0].bias.zero_()
    model, x = loaded(module), torch.randn(2, 300)
    model(torch.ones(2, 300))
    assert model.info.optimizations[-1] == "checked against the original on the first call"
    assert_same(model(x), module(x))
