"""Chooses the cuts that balance the stages' costs, by dynamic programming."""

from collections.abc import Mapping

import numpy as np

from jitney.errors import Error

# Of cuts that are closer than this share of the total cost, only the one with least traffic is
# used.
_RESOLUTION = 1e-3
# The heaviest stage may exceed its optimum by this factor, so that less data crosses the cuts.
_MAX_SLOWDOWN = 1.02
# The weight of the bytes that cross a cut, against the squared shares of the stages.
_TRAFFIC_WEIGHT = 0.01


def balance(costs: np.ndarray, cuts: Mapping[int, int], stages: int) -> list[int]:
    """Returns the stages' bounds, from 0 to ``len(costs)``. ``cuts`` maps each possible cut to the
    bytes that cross it."""
    before = np.concatenate([[0], np.cumsum(costs)]) / max(costs.sum(), 1e-300)
    candidates: dict[int, int] = {}
    for cut in sorted(cuts, key=lambda cut: (-cuts[cut], cut)):
        if 0 < before[cut] < before[-1]:
            candidates[round(before[cut] / _RESOLUTION)] = cut
    if len(candidates) < stages - 1:
        raise Error(
            f"the model can be cut into at most {len(candidates) + 1} stages, since loops and "
            "branches cannot be cut and no stage may be empty; ask for fewer stages"
        )
    bounds = np.array([0, *sorted(candidates.values()), len(costs)])
    traffic = np.array([cuts.get(bound, 0) for bound in bounds], float)
    # shares[i, j] is the share of the total cost in a stage from bound i to bound j.
    shares = before[bounds][None] - before[bounds][:, None]
    shares[np.tril_indices(len(bounds))] = np.inf

    heaviest = shares[0]
    for _ in range(stages - 1):
        heaviest = np.maximum(heaviest[:, None], shares).min(0)
    penalties = np.where(shares <= _MAX_SLOWDOWN * heaviest[-1], shares**2, np.inf)
    penalties += _TRAFFIC_WEIGHT * traffic / max(traffic.max(), 1)
    total, choices = penalties[0], []
    for _ in range(stages - 1):
        choices.append((total[:, None] + penalties).argmin(0))
        total = (total[:, None] + penalties).min(0)
    path = [len(bounds) - 1]
    for choice in reversed(choices):
        path.append(choice[path[-1]])
    return [0, *(int(bounds[index]) for index in reversed(path))]
