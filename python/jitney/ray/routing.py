"""Tells Ray Serve which replicas may take a request."""

import random
from typing import Any

from ray.serve.request_router import RequestRouter


class PinningRouter(RequestRouter):
    """Ray's power-of-two-choices routing, except that a session id which names a replica is sent to
    that replica. Ray's own session affinity uses hashing, which moves some sessions whenever a
    replica is added or removed."""

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        owner = None
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True
            owner = pending_request.metadata.session_id
        pinned = [r for r in candidate_replicas if r.replica_id.unique_id == owner]
        return [pinned or random.sample(candidate_replicas, min(2, len(candidate_replicas)))]
