"""Runs a graph one step at a time, to learn what each costs and where it can be cut."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitney.common.nested import leaves
from jitney.quantization.matching import Node
from jitney.splitting.cutting import Steps, can_travel, is_constant, may_be_unset, reads

_RUNS = 3


@dataclass(frozen=True)
class Survey:
    #: For each step.
    seconds: np.ndarray
    weight_bytes: np.ndarray
    #: The bytes that cross each cut that can be made.
    cuts: dict[int, int]


def survey(steps: Steps, inputs: Sequence[Any]) -> Survey:
    count = len(steps.nodes)
    inner = [i for i in range(1, count) if not any(map(may_be_unset, steps.crossing[i]))]
    functions = {run: steps.function(*run) for run in itertools.pairwise([0, *inner, count])}
    seconds = np.full(count, np.inf)
    for _ in range(_RUNS):
        values = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
        cuts, shared = {}, []
        for (index, end), function in functions.items():
            tensors = _tensors(values)
            if index and all(can_travel(value.type()) for value in steps.crossing[index]):
                cuts[index] = sum(x.nbytes for x in tensors)
            owners = Counter(map(_storage, tensors))
            shared += [(index, x, x._version) for x in tensors if owners[_storage(x)] > 1]
            with torch.jit.optimized_execution(False):
                start = time.perf_counter()
                values = function(*values)
                each = (time.perf_counter() - start) / max(end - index, 1)
            seconds[index:end] = np.minimum(seconds[index:end], each)
    # Views of one tensor arrive as separate copies, and a write to one would miss the others.
    for index, tensor, version in shared:
        if tensor._version != version:
            cuts.pop(index, None)
    sizes = [sum(x.nbytes for x in weights_of(node)) for node in steps.nodes]
    return Survey(seconds, np.array(sizes, float), cuts)


def weights_of(node: Node) -> list[Tensor]:
    constants = {value.unique(): value for value in reads(node) if is_constant(value)}
    return _tensors(value.toIValue() for value in constants.values())


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [x for x in leaves(list(values)) if isinstance(x, Tensor) and x.layout == torch.strided]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
