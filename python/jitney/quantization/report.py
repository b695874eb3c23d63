"""What quantizing did, and what it cost."""

from dataclasses import dataclass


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
    #: The largest relative error (L2) among the outputs, on samples that calibration did not see.
    #: For outputs that are not floats, the share of values that changed. ``None`` without samples.
    error: float | None
    #: The original's time over the quantized model's, on one sample. Measured for files.
    speedup: float | None = None
