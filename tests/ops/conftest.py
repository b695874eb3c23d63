"""With --operators-on cuda, these tests check the GPU's kernels against the same references."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def copy_to_device(tensor, device):
    """Copies a tensor, keeping its strides and its storage offset."""
    storage = tensor.untyped_storage()
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).to(device)
    return torch.empty(0, dtype=tensor.dtype, device=device).set_(
        whole.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


class RunOnDevice(TorchDispatchMode):
    """Runs jitney's operators on another device, and copies their results back to the CPU."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
        if function.namespace != "jitney" or not all(x.is_cpu for x in tensors):
            return function(*args, **kwargs or {})
        args = tree_map_only(torch.Tensor, lambda x: copy_to_device(x, self.device), args)
        return tree_map_only(
            torch.Tensor, lambda x: copy_to_device(x, "cpu"), function(*args, **kwargs or {})
        )


@pytest.fixture(autouse=True)
def operators_device(request):
    if device := request.config.getoption("operators_on"):
        with RunOnDevice(device):
            yield
    else:
        yield
