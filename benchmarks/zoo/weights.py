"""Random weights under which activations neither vanish nor blow up.

With a library's own initialisation, a deep network in eval mode often fades into denormal numbers,
which are slow, and every runtime then agrees on an answer of zeros.
"""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from zoo.catalog import Inputs


@torch.no_grad()
def randomize(model: nn.Module, inputs: Inputs) -> None:
    """Scales each convolution and linear layer so that its output on ``inputs`` has unit size."""
    hooks = []
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            for scale in (layer.weight, layer.running_var):
                assert scale is not None
                scale.uniform_(0.8, 1.2)
            for shift in (layer.bias, layer.running_mean):
                assert shift is not None
                shift.normal_(std=0.1)
        elif isinstance(layer, nn.Linear | _ConvNd) and not parametrize.is_parametrized(layer):
            bound = (3 / layer.weight[0].numel()) ** 0.5
            layer.weight.uniform_(-bound, bound)
            if layer.bias is not None:
                layer.bias.normal_(std=0.1)
            hooks.append(layer.register_forward_hook(_normalize))
    model(*inputs)
    for hook in hooks:
        hook.remove()


def _normalize(layer: nn.Module, _: object, output: Tensor) -> Tensor:
    size = output.square().mean().sqrt()
    for parameter in layer.parameters():
        parameter.div_(size)
    return output / size
