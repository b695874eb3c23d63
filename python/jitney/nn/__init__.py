"""Layers built on jitney's operators. All of them can be scripted."""

from jitney import _native  # noqa: F401  Registers the operators.
from jitney.nn.lltm import LLTM, LLTMCell
from jitney.nn.quantized import QuantConv2d, QuantLinear, TernaryConv2d, TernaryLinear
from jitney.nn.warp import WarpPerspective

__all__ = [
    "LLTM",
    "LLTMCell",
    "QuantConv2d",
    "QuantLinear",
    "TernaryConv2d",
    "TernaryLinear",
    "WarpPerspective",
]
