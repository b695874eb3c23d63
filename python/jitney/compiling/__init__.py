"""Writes .jitney files, which run without torch. docs/standalone.md is the guide."""

from jitney.compiling.compiler import compile
from jitney.compiling.report import Report

__all__ = ["Report", "compile"]
