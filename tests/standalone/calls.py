import numpy as np
import torch
from torch.utils._pytree import tree_map_only


def as_tensors(result):
    return tree_map_only(np.ndarray, torch.from_numpy, result)
