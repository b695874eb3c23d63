"""Runs a graph one step at a time, to measure each step's cost and find where it can be cut."""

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
from jitney.torchscript.cutting import Steps, can_cross_a_cut, is_constant, may_be_unset, reads
from jitney.torchscript.nodes import Node, storage_of

_RUNS = 3


@dataclass(frozen=True)
class Profile:
    #: The time and the weights of each step.
    seconds: np.ndarray
    weight_bytes: np.ndarray
    #: For each possible cut, the bytes that cross it.
    cuts: dict[int, int]


def profile_steps(steps: Steps, inputs: Sequence[Any]) -> Profile:
    count = len(steps.nodes)
    inner = [i for i in range(1, count) if not any(map(may_be_unset, steps.crossing[i]))]
    functions = {run: steps.function(*run) for run in itertools.pairwise([0, *inner, count])}
    seconds = np.full(count, np.inf)
    for _ in range(_RUNS):
        values = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
        cuts, shared = {}, []
        for (index, end), function in functions.items():
            tensors = _tensors(values)
            if index and all(can_cross_a_cut(value.type()) for value in steps.crossing[index]):
                cuts[index] = sum(x.nbytes for x in tensors)
            owners = Counter(map(storage_of, tensors))
            shared += [(index, x, x._version) for x in tensors if owners[storage_of(x)] > 1]
            with torch.jit.optimized_execution(False):
                start = time.perf_counter()
                values = function(*values)
                each = (time.perf_counter() - start) / max(end - index, 1)
            seconds[index:end] = np.minimum(seconds[index:end], each)
    # Views of one tensor would cross a cut as separate copies, and a later write would reach only
    # one.
    for index, tensor, version in shared:
        if tensor._version != version:
            cuts.pop(index, None)
    sizes = [sum(x.nbytes for x in weights_of(node)) for node in steps.nodes]
    return Profile(seconds, np.array(sizes, float), cuts)


def weights_of(node: Node) -> list[Tensor]:
    constants = {value.unique(): value for value in reads(node) if is_constant(value)}
    return _tensors(value.toIValue() for value in constants.values())


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [x for x in leaves(list(values)) if isinstance(x, Tensor) and x.layout == torch.strided]
