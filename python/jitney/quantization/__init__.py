"""Replaces float weights with packed integers. docs/quantization.md specifies the format."""

from jitney.quantization.convert import quantize
from jitney.quantization.packed import PackedConv2d, PackedLinear

__all__ = ["PackedConv2d", "PackedLinear", "quantize"]
