"""Chooses the cuts."""

from collections.abc import Mapping

import numpy as np

from jitney.errors import Error

# Cuts that are closer than this share of the whole count as one.
_RESOLUTION = 1e-3
# How much heavier than it need be the heaviest stage may get, so that less has to travel.
_SLACK = 1.02
_TRAFFIC = 0.01


def balance(costs: np.ndarray, cuts: Mapping[int, int], stages: int) -> list[int]:
    """The stages' bounds, from 0 to ``len(costs)``. ``cuts`` has the bytes that cross each."""
    before = np.concatenate([[0], np.cumsum(costs)]) / max(costs.sum(), 1e-300)
    places: dict[int, int] = {}
    for cut in sorted(cuts, key=lambda cut: (-cuts[cut], cut)):
        if 0 < before[cut] < before[-1]:
            places[round(before[cut] / _RESOLUTION)] = cut
    if len(places) < stages - 1:
        raise Error(
            f"it can be cut into at most {len(places) + 1} stages, since a loop or a branch stays "
            "whole and each stage needs a share; ask for fewer"
        )
    bounds = np.array([0, *sorted(places.values()), len(costs)])
    traffic = np.array([cuts.get(bound, 0) for bound in bounds], float)
    # shares[i, j] is that of a stage from bound i to bound j.
    shares = before[bounds][None] - before[bounds][:, None]
    shares[np.tril_indices(len(bounds))] = np.inf

    heaviest = shares[0]
    for _ in range(stages - 1):
        heaviest = np.maximum(heaviest[:, None], shares).min(0)
    prices = np.where(shares <= _SLACK * heaviest[-1], shares**2, np.inf)
    prices += _TRAFFIC * traffic / max(traffic.max(), 1)
    total, choices = prices[0], []
    for _ in range(stages - 1):
        choices.append((total[:, None] + prices).argmin(0))
        total = (total[:, None] + prices).min(0)
    path = [len(bounds) - 1]
    for choice in reversed(choices):
        path.append(choice[path[-1]])
    return [0, *(int(bounds[index]) for index in reversed(path))]
