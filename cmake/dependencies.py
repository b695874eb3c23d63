"""Gives a wheel its requirements: TorchScript has no stable ABI, so torch is pinned to the
version that the wheel is built against."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    release = version("torch").partition("+")[0]
    return {"dependencies": [f"torch=={release}", *settings["besides-torch"]]}
