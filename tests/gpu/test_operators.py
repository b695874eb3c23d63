"""The operators on a GPU."""

import os

import jitney
import pytest
import torch
from support import OPERATOR_TESTS, run
from torch import nn

pytestmark = pytest.mark.gpu
ops = torch.ops.jitney
TILT = torch.tensor([[0.913, 0.207, -3.31], [-0.171, 1.043, 2.77], [1.3e-4, -2.1e-4, 1]])


def test_this_build_has_the_kernels():
    assert jitney.has_cuda_kernels()


@pytest.mark.parametrize("route", ["", "aten"])
def test_every_operator_test_passes_there(route):
    environment = os.environ | {"JITNEY_KERNELS": route}
    assert " passed" in run(*OPERATOR_TESTS, "--operators-on", "cuda", env=environment)


def lltm_arguments(steps, batch, features, state):
    weight = torch.randn(3 * state, state + features) / (state + features) ** 0.5
    states = torch.randn(2, batch, state)
    return [torch.randn(steps, batch, features), weight, torch.randn(3 * state), *states]


CALLS = {
    "warp": lambda: (ops.warp_perspective, [torch.rand(40, 3, 500, 450), TILT]),
    "short lltm": lambda: (ops.lltm_sequence, lltm_arguments(1, 16, 32, 128)),
    "small lltm": lambda: (ops.lltm_sequence, lltm_arguments(30, 200, 32, 128)),
    "large lltm": lambda: (ops.lltm_sequence, lltm_arguments(5, 64, 300, 700)),
}


def with_gradients(function, arguments):
    arguments = [x.detach().requires_grad_() for x in arguments]
    result = function(*arguments)
    result = result if torch.is_tensor(result) else result[0]
    return result.detach(), *torch.autograd.grad(result.square().sum(), arguments)


@pytest.mark.parametrize("name", CALLS)
def test_sizes_that_fill_a_gpu_match_the_cpu(name):
    function, arguments = CALLS[name]()
    expected = with_gradients(function, [x.double() for x in arguments])
    for a, e in zip(with_gradients(function, [x.cuda() for x in arguments]), expected, strict=True):
        torch.testing.assert_close(a.cpu().double(), e, rtol=0, atol=1e-4 * e.abs().max().item())


@pytest.mark.parametrize("name", [*CALLS, "packed"])
def test_kernels_use_the_current_stream_and_never_wait(name):
    """A CUDA graph records only its own stream, and its capture fails at any wait."""
    if name == "packed":
        function, arguments = jitney.quantize(nn.Linear(512, 300), 4).cuda(), [torch.randn(2, 512)]
    else:
        function, arguments = CALLS[name]()
    arguments = [x.cuda() for x in arguments]
    function(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(*arguments)
    arguments[0].normal_()
    graph.replay()
    torch.testing.assert_close(result, function(*arguments), rtol=0, atol=0)


def test_more_pixels_than_32_bits_count():
    image = torch.randint(0, 256, (66_000, 66_000), dtype=torch.uint8, device="cuda")
    shift = torch.tensor([[1.0, 0, -1], [0, 1, -2], [0, 0, 1]], device="cuda")
    assert torch.equal(ops.warp_perspective(image, shift)[-99:-2, :-1], image[-97:, 1:])


def test_autocast_keeps_the_operators_in_float32():
    function, arguments = CALLS["small lltm"]()
    arguments = [x.cuda() for x in arguments]
    with torch.autocast("cuda"):
        result = function(*arguments)
    torch.testing.assert_close(result, function(*arguments), rtol=0, atol=0)


def test_a_mix_of_devices_is_named():
    with pytest.raises(RuntimeError, match="on cuda:0 and on cpu; move them to one device"):
        ops.warp_perspective(torch.rand(4, 4, device="cuda"), TILT)
