"""Cuts a model into stages, for machines that each hold one."""

from jitney.splitting.splitter import Report, Stage, split

__all__ = ["Report", "Stage", "split"]
