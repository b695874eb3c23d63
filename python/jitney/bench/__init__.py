"""Measures a model's latency and throughput, in this process or behind a server."""

from jitney.bench.calls import measure_model
from jitney.bench.measurement import Measurement
from jitney.bench.profiling import OperatorTime, profile
from jitney.bench.remote import RemoteModel

__all__ = ["Measurement", "OperatorTime", "RemoteModel", "measure_model", "profile"]
