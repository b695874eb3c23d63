"""Cuts a model into pipeline stages, each of which can run on a different machine."""

from jitney.splitting.splitter import split

__all__ = ["split"]
