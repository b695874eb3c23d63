"""Keeps a cluster on one machine off the network.

Ray has no setting to skip its dashboard process or to choose a replica's gRPC address, so this
module patches two private functions of Ray's. It reads each function before patching it, and
therefore fails with a clear error if a later Ray renames one.
"""

import os
from typing import Any

import ray
from ray._common.network_utils import build_address
from ray._private import ray_constants
from ray._private.node import Node

from jitney.serving.asgi import is_loopback


def start_cluster(**options: Any) -> None:
    """Starts a cluster whose ports are all on loopback. ``options`` go to ``ray.init``."""
    # Without this switch, Ray's ports are on every interface. Ray's processes read the variable,
    # and this process read it when it imported Ray.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Ray starts its dashboard's process even with include_dashboard=False. That process asks the
    # cloud's metadata address for the provider, and sends telemetry even with usage reports off.
    start_dashboard = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        # Ray also asks the metadata address about any device that looks like a TPU.
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **options)
    finally:
        Node.start_api_server = start_dashboard  # type: ignore[method-assign]


def keep_replica_on_loopback() -> None:
    """Binds a replica's gRPC port to loopback, if the node's own address is loopback. Call it from
    a deployment's constructor, after which Ray Serve would open that port on every interface."""
    from ray.serve._private import replica

    node = ray.util.get_node_ip_address()
    if is_loopback(node):
        add_port: Any = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(
            server, build_address(node, address.rpartition(":")[2])
        )
