"""Cuts a model into stages, for machines that each hold one."""

from jitney.splitting.splitter import split

__all__ = ["split"]
