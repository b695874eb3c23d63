"""The warp beside OpenCV, and its gradient beside kornia and grid_sample. Limit: a copy."""

from collections.abc import Callable, Iterator

import cv2
import jitney  # noqa: F401
import kornia
import numpy as np
import torch
from harness import Row, compare
from torch import Tensor
from torch.nn import functional as F

warp = torch.ops.jitney.warp_perspective

_MODES = {
    "bilinear": (cv2.INTER_LINEAR, 1.25),
    "nearest": (cv2.INTER_NEAREST, 1.0),
    "bicubic": (cv2.INTER_CUBIC, 1.0),
}
_IMAGES = {
    "1080p uint8x3": ((1080, 1920, 3), np.uint8, (1080, 1920)),
    "1080p uint8x1": ((1080, 1920, 1), np.uint8, (1080, 1920)),
    "1080p floatx1": ((1080, 1920, 1), np.float32, (1080, 1920)),
    "512² floatx3": ((512, 512, 3), np.float32, (512, 512)),
    "1080p uint8x3 to 224²": ((1080, 1920, 3), np.uint8, (224, 224)),
}


def _tilt(source: tuple[int, ...], size: tuple[int, int], degrees: float) -> np.ndarray:
    """Turns an image about its centre, with some perspective, and fits it to ``size``."""
    turn = cv2.getRotationMatrix2D((source[1] / 2, source[0] / 2), degrees, 1)
    matrix = np.vstack([turn, [0.02 / source[1], 0.02 / source[0], 1]])
    return np.asarray(np.diag([size[1] / source[1], size[0] / source[0], 1]) @ matrix)


def _forward(name: str, mode: str, degrees: int) -> Row:
    shape, dtype, size = _IMAGES[name]
    array = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    matrix = _tilt(shape, size, degrees)
    image, tensor = torch.from_numpy(array).permute(2, 0, 1), torch.from_numpy(matrix)
    result = cv2.warpPerspective(array, matrix, size[::-1])  # OpenCV writes into this each time.
    flag, target = _MODES[mode]
    return compare(
        f"{mode}, {name}, {degrees}°",
        lambda: warp(image, tensor, size, mode),
        {"OpenCV": lambda: cv2.warpPerspective(array, matrix, size[::-1], result, flag)},
        target,
        torch.from_numpy(result).clone,
    )


def _with_grid_sample(image: Tensor, matrix: Tensor, points: Tensor) -> Tensor:
    side = image.size(-1)
    to_unit = torch.tensor([[2 / (side - 1), 0, -1], [0, 2 / (side - 1), -1], [0, 0, 1]])
    mapped = (to_unit @ matrix.inverse()) @ points
    grid = (mapped[:, :2] / mapped[:, 2:]).transpose(1, 2).unflatten(1, (side, side))
    return F.grid_sample(image, grid, align_corners=True)


def _training(for_matrix: bool) -> Row:
    image, incoming = torch.rand(32, 3, 224, 224).requires_grad_(), torch.rand(32, 3, 224, 224)
    matrices = [_tilt((224, 224), (224, 224), degrees) for degrees in np.linspace(-45, 45, 32)]
    matrix = torch.from_numpy(np.stack(matrices)).float().requires_grad_(for_matrix)
    y, x = torch.meshgrid(torch.arange(224.0), torch.arange(224.0), indexing="ij")
    points = torch.stack([x, y, torch.ones_like(x)]).flatten(1)

    def step(forward: Callable[[], Tensor]) -> Callable[[], object]:
        wanted = (image, matrix) if for_matrix else (image,)
        return lambda: torch.autograd.grad(forward(), wanted, incoming)

    return compare(
        f"32 x 3 x 224², forward and backward to image{' and matrix' if for_matrix else ''}",
        step(lambda: warp(image, matrix)),
        {
            "kornia": step(lambda: kornia.geometry.warp_perspective(image, matrix, (224, 224))),
            "grid_sample": step(lambda: _with_grid_sample(image, matrix, points)),
        },
        3.0,
        lambda: (image.detach().clone(), incoming.clone()),
    )


def rows() -> Iterator[Row]:
    cv2.setNumThreads(torch.get_num_threads())
    for mode in _MODES:
        for name in _IMAGES:
            yield _forward(name, mode, 5)
            yield _forward(name, mode, 45)
    yield _training(for_matrix=False)
    yield _training(for_matrix=True)
