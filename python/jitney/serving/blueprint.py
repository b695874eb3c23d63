"""What the C++ service needs to know of an ensemble, users' Python or a sequence's control inputs.
runtime/serving/servables/runners/blueprint.h explains the fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from jitney._native import native
from jitney.model import Model
from jitney.model.signature import Signature
from jitney.serving.options import QueueOptions


class Step(NamedTuple):
    model: str
    version: int | None
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]


class Control(NamedTuple):
    name: str
    #: ``START``, ``END``, ``READY`` or ``CORRID``.
    kind: str
    off: torch.Tensor
    on: torch.Tensor
    is_text: bool = False


class State(NamedTuple):
    input: str
    output: str
    initial: torch.Tensor


class SequenceInputs(NamedTuple):
    controls: Sequence[Control]
    states: Sequence[State]
    seats: int
    has_fixed_slots: bool


class Launch(NamedTuple):
    model: str
    command: list[str]
    environment: list[str]
    setups: list[str]
    start_timeout: float
    scratch: str


@dataclass(frozen=True)
class Blueprint:
    platform: str
    signature: Signature
    steps: Sequence[Step] = ()
    instances: "native.Instances | None" = None
    model: Model | None = None
    sequences: SequenceInputs | None = None
    ragged: Sequence[str] = ()
    archive: str = ""

    @property
    def example(self) -> dict[str, Any]:
        """As a :class:`Model` has it."""
        return {}


class Prepared(NamedTuple):
    """The arguments of :meth:`Service.deploy`."""

    model: Model | Blueprint
    queue: QueueOptions
    config: str | None
