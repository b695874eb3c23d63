"""Finds the fastest faithful way to run a model on this machine."""

from jitney.tuning.optimizer import optimize

__all__ = ["optimize"]
