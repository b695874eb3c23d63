"""``jitney optimize``: finds the fastest way to run a model here that keeps its answers."""

from jitney.tuning.search import optimize

__all__ = ["optimize"]
