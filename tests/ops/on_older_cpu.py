"""Runs every kind of kernel. `make emulate` starts it on a CPU whose best ISA is argv[1]."""

import sys
import tempfile

import jitney
import torch
from torch import nn
from torch.nn import functional as F

assert jitney.cpu_capability() == sys.argv[1], jitney.cpu_capability()
torch.manual_seed(0)

image = torch.rand(2, 3, 20, 20, requires_grad=True)
swap = torch.tensor([[0.0, 1, 0], [1, 0, 0], [0, 0, 1]])
warped = torch.ops.jitney.warp_perspective(image, swap)
assert torch.equal(warped, image.mT)
assert torch.equal(*torch.autograd.grad(warped, image, warped), image)

x, weight, bias, h, c = map(torch.randn, [(2, 5), (24, 13), (24,), (2, 8), (2, 8)])
i, o, g = F.linear(torch.cat([h, x], 1), weight, bias).chunk(3, 1)
expected = (c + F.elu(g) * i.sigmoid()).tanh() * o.sigmoid()
torch.testing.assert_close(torch.ops.jitney.lltm(x, weight, bias, h, c)[0], expected)

module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 18 * 18, 32))
with torch.no_grad(), tempfile.NamedTemporaryFile(suffix=".pt") as file:
    torch.jit.script(module).save(file.name)
    torch.testing.assert_close(jitney.load(file.name)(image), module(image), rtol=0, atol=1e-5)
    torch.testing.assert_close(jitney.quantize(module, 8)(image), module(image), rtol=0, atol=1e-2)
print("passed on", sys.argv[1])
