from collections.abc import Sequence

import torch
from torch import Tensor, nn


class WarpPerspective(nn.Module):
    """``torch.ops.jitney.warp_perspective`` with its settings fixed.

    Args:
        size: The result's ``(height, width)``. By default the image's.
        mode: ``nearest``, ``bilinear`` or ``bicubic``.
        border: ``constant``, ``replicate``, ``reflect``, ``reflect_101`` or ``wrap``.
        fill: The constant border's value.
        inverse: Whether the matrix maps destination to source.
    """

    size: list[int] | None

    def __init__(
        self,
        size: Sequence[int] | None = None,
        mode: str = "bilinear",
        border: str = "constant",
        fill: float = 0.0,
        inverse: bool = False,
    ) -> None:
        super().__init__()
        self.size = None if size is None else [int(side) for side in size]
        self.mode = mode
        self.border = border
        self.fill = float(fill)
        self.inverse = inverse

    def forward(self, image: Tensor, matrix: Tensor) -> Tensor:
        warped: Tensor = torch.ops.jitney.warp_perspective(
            image, matrix, self.size, self.mode, self.border, self.fill, self.inverse
        )
        return warped

    def extra_repr(self) -> str:
        return f"size={self.size}, mode={self.mode}, border={self.border}, fill={self.fill}"
