"""The two operators that torchvision's detectors call, for a server without torchvision."""

import importlib.util
import math

import numpy as np
import torch

_libraries: list[torch.library.Library] = []


def register_unless_installed() -> None:
    if importlib.util.find_spec("torchvision") is not None:
        return
    library = torch.library.Library("torchvision", "DEF")
    library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    library.define(
        "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
        "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor"
    )
    # A scripted detector names this too, in a branch for rotated boxes that it never takes.
    library.define("box_iou_rotated(Tensor boxes1, Tensor boxes2) -> Tensor")
    library.impl("nms", nms, "CPU")
    library.impl("roi_align", roi_align, "CPU")
    _libraries.append(library)  # Its operators last as long as it does.


def nms(boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
    """Keeps boxes from the best down, unless one that was kept overlaps them too much."""
    left = scores.argsort(descending=True, stable=True).numpy()
    x1, y1, x2, y2 = boxes.detach().numpy().T
    areas, kept = (x2 - x1) * (y2 - y1), []
    with np.errstate(all="ignore"):
        while left.size:
            best, left = left[0], left[1:]
            kept.append(best)
            width = np.minimum(x2[best], x2[left]) - np.maximum(x1[best], x1[left])
            height = np.minimum(y2[best], y2[left]) - np.maximum(y1[best], y1[left])
            shared = width.clip(0) * height.clip(0)
            overlap = shared / (areas[best] + areas[left] - shared)
            left = left[~(overlap.astype(np.float64) > threshold)]
    return torch.tensor(kept, dtype=torch.int64)


def roi_align(
    features: torch.Tensor,
    regions: torch.Tensor,
    scale: float,
    height: int,
    width: int,
    samples: int,
    aligned: bool,
) -> torch.Tensor:
    """Each cell is a mean of bilinear samples. That is separable: a matrix for each axis."""
    maps = features.detach().permute(0, 2, 3, 1).contiguous().numpy()
    pooled = np.empty((len(regions), height, width, maps.shape[3]), maps.dtype)
    corners = (regions[:, 1:] * scale - 0.5 * aligned).detach().numpy()
    for index, (image, (x1, y1, x2, y2)) in enumerate(
        zip(regions[:, 0].tolist(), corners, strict=True)
    ):
        rows, down = _weights(y1, y2, height, samples, aligned, maps.shape[1])
        columns, across = _weights(x1, x2, width, samples, aligned, maps.shape[2])
        pooled[index] = across @ np.tensordot(down, maps[int(image)][np.ix_(rows, columns)], 1)
    return torch.from_numpy(pooled).permute(0, 3, 1, 2).contiguous()


def _weights(
    start: np.floating, end: np.floating, cells: int, samples: int, aligned: bool, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The pixels along one axis that a region samples, and their weights for each cell."""
    cell = (end - start if aligned else max(end - start, start.dtype.type(1))) / cells
    count = samples if samples > 0 else max(math.ceil(cell), 0)
    places = start + (np.arange(cells * count) + 0.5) * cell / max(count, 1)
    is_inside = (places >= -1) & (places <= size)
    places = places.clip(0, size - 1)
    pixels = np.unique([np.floor(places), np.ceil(places)]).astype(np.int64)
    weights = (1 - abs(places[:, None] - pixels)).clip(0) * is_inside[:, None]
    summed = weights.reshape(cells, count, len(pixels)).sum(1)
    return pixels, (summed / max(count, 1)).astype(start.dtype)
