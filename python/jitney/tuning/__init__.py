"""Finds the fastest faithful way to run a model on this machine."""

from jitney.tuning.optimizer import optimize
from jitney.tuning.report import Candidate, Report, Setting

__all__ = ["Candidate", "Report", "Setting", "optimize"]
