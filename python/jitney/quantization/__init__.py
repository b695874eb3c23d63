"""Replaces float weights with packed integers. docs/quantization.md specifies the format."""

from jitney.quantization.convert import quantize, quantize_file, quantize_with_report
from jitney.quantization.modules import prepare

__all__ = ["prepare", "quantize", "quantize_file", "quantize_with_report"]
