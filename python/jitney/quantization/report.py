"""What quantizing did, and what it cost."""

from dataclasses import dataclass
from typing import Literal

#: What an error was measured on. Generated data says little about real inputs, and a stored
#: example is generated data unless its file was written with ``store_example=True``.
Data = Literal["samples", "stored example", "generated data"]


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]
    float_bytes: int
    bytes: int
    #: ``None`` for a layer that stays float.
    bits: int | None = None
    #: The relative error that rounding the weights gives its output; without calibration, that
    #: of the weights themselves.
    error: float | None = None
    #: Why it stays float.
    reason: str | None = None


@dataclass(frozen=True)
class Report:
    layers: tuple[LayerReport, ...]
    calibrated: bool
    #: The largest relative error (L2) among the outputs, of the result against the original, on
    #: inputs that calibration did not see. For outputs that are not floats, the share of values
    #: that changed. ``None`` without samples.
    error: float | None
    #: The original's time over the quantized model's, on one sample. Measured for files.
    speedup: float | None = None
    measured_on: Data | None = None
    #: For an output of scores: the rows that were measured, and how many of them have their largest
    #: value at another class than in the original.
    choices: int = 0
    changed_choices: int = 0
