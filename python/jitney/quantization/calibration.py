"""Error-compensating rounding, after GPTQ (Frantar et al., arXiv:2210.17323).

Columns are rounded one at a time. Each column's error is spread over the remaining columns, in the
proportions that change the layer's output least on the calibration inputs.
"""

import torch
from torch import Tensor

from jitney.quantization.grid import Grid, Rounded, fit_scales, nearest_codes, spread_scales

_COLUMNS_AT_ONCE = 128


class Moments:
    """The sum of x xᵀ over a layer's input rows."""

    def __init__(self, fan_in: int) -> None:
        self.sum = torch.zeros(fan_in, fan_in)
        self.rows = 0

    def add(self, rows: Tensor) -> None:
        rows = rows[rows.isfinite().all(dim=1)].float()
        self.sum.addmm_(rows.T, rows)
        self.rows += len(rows)

    def damped(self) -> Tensor:
        """The Hessian, scaled so that its diagonal averages 1. It is damped more, which approaches
        plain rounding, when there are few rows for its size."""
        typical = self.sum.diagonal().mean().clamp(min=1e-30)
        damping = 0.01 + 0.1 * len(self.sum) / max(self.rows, 1)
        return self.sum / typical + damping * torch.eye(len(self.sum))

    def output_energy(self, matrix: Tensor) -> float:
        return float(((matrix @ self.sum) * matrix).sum())


def round_compensating(matrix: Tensor, grid: Grid, moments: Moments) -> Rounded:
    hessian = moments.damped()
    scales = fit_scales(matrix, grid, hessian.diagonal())
    # Round the most important columns first, while most of the others can still compensate.
    order = hessian.diagonal().argsort(descending=True, stable=True)
    weights = matrix.float().T[order]
    steps = spread_scales(scales, grid, len(order)).T[order]
    kept = weights != 0  # Pruned weights stay zero.
    # The inverse's upper Cholesky factor, computed from the Cholesky factor of the reversed matrix.
    reverse = order.flip(0)
    upper = torch.linalg.cholesky(hessian[reverse][:, reverse].double()).flip(0, 1).float()
    factor = torch.linalg.solve_triangular(upper, torch.eye(len(order)), upper=True)
    factor /= factor.diagonal().clone().unsqueeze(1)

    codes = torch.empty(weights.shape, dtype=torch.int8)
    for begin in range(0, len(order), _COLUMNS_AT_ONCE):
        end = min(begin + _COLUMNS_AT_ONCE, len(order))
        for i in range(begin, end):
            code = nearest_codes(weights[i], steps[i], grid).mul_(kept[i])
            codes[order[i]] = code
            weights[i].addcmul_(code, steps[i], value=-1)  # This row now holds its rounding error.
            weights[i + 1 : end].addr_(factor[i, i + 1 : end], weights[i], alpha=-1)
        weights[end:].addmm_(factor[begin:end, end:].T, weights[begin:end], alpha=-1)
    return Rounded(grid, codes.T, scales)
