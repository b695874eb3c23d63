"""Measures a model's latency and throughput, in this process or behind a server."""

from jitney.bench.calls import measure_model
from jitney.bench.profiling import profile
from jitney.bench.remote import RemoteModel

__all__ = ["RemoteModel", "measure_model", "profile"]
