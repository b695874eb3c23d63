"""Serves a repository on Ray Serve. It needs the extra ``[ray]``."""

import os
from importlib.util import find_spec

from jitney.errors import Error

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
if find_spec("ray") is None:
    raise Error("Ray is not installed; run `pip install 'ray[serve]'`, or install jitney's [ray]")

from jitney.ray.deploying import application, build

__all__ = ["application", "build"]
