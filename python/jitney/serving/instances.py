"""Starts the processes that run users' Python, from the package ``jitney_worker``."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from jitney._native import native, thread_budget
from jitney.errors import LoadError
from jitney.serving.blueprint import Launch
from jitney.serving.service import Service

MAX_INSTANCES = 256


def require_permission(is_allowed: bool, what: str) -> None:
    if not is_allowed:
        raise LoadError(
            f"{what} is Python code, which can do anything that the server can; if you trust it, "
            "pass --allow-native-code"
        )


def start_instances(
    service: Service,
    name: str,
    setups: Sequence[dict[str, Any]],
    start_timeout: float | None = None,
    scratch: str = "",
) -> "native.Instances":
    """Returns once each process has loaded the model. They share the thread budget equally."""
    threads = max(1, thread_budget() // len(setups))
    shared = {
        "threads": threads,
        "instances": len(setups),
        "quotes_clients": service.options.log_requests == "all",
    }
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
    environment.pop("JITNEY_API_KEY", None)
    command = [sys.executable, "-P", "-u", "-m", "jitney_worker", str(os.getpid())]
    launch = Launch(
        name,
        command,
        [f"{key}={value}" for key, value in environment.items()],
        [json.dumps(setup | shared) for setup in setups],
        float(start_timeout or service.options.start_timeout),
        scratch,
    )
    return native.Instances(service._service, launch)
