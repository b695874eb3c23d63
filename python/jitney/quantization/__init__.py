"""Replaces float weights with packed integers. docs/quantization.md specifies the format."""

from jitney.quantization.convert import quantize, quantize_file, quantize_with_report
from jitney.quantization.modules import prepare
from jitney.quantization.packed import PackedConv2d, PackedLinear
from jitney.quantization.report import LayerReport, Report

__all__ = [
    "LayerReport",
    "PackedConv2d",
    "PackedLinear",
    "Report",
    "prepare",
    "quantize",
    "quantize_file",
    "quantize_with_report",
]
