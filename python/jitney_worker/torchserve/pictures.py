"""The preprocessing of TorchServe's picture handlers, with the same pixels as torchvision's."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image

# Pillow supports many more formats, and runs external programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_RESIZE, _CROP = 256, 224
SHAPE = (3, _CROP, _CROP)
_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
_DEVIATION = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def tensor_for(value: Any, crops: bool, max_pixels: int) -> torch.Tensor:
    """Takes a file's bytes, those in base64, or nested lists, which are used as they are."""
    if isinstance(value, str):
        value = base64.b64decode(value)
    if not isinstance(value, bytes | bytearray):
        return torch.tensor(value, dtype=torch.float32)
    image: Image.Image = Image.open(io.BytesIO(value), formats=_FORMATS)
    shorter, longer = sorted(image.size)
    stretched = int(_RESIZE * longer / shorter)
    if max(shorter * longer, crops * _RESIZE * stretched) > max_pixels:
        raise ValueError(f"it has, or would be resized to, more than {max_pixels} pixels")
    if not crops:
        # TorchServe leaves a grey picture its one channel, which a model may count on.
        return _scaled(image if image.mode in ("RGB", "L") else image.convert("RGB"))
    # TorchServe fails on other modes than RGB. It does not apply the EXIF orientation.
    image = image if image.mode == "RGB" else image.convert("RGB")
    size = (_RESIZE, stretched) if image.width <= image.height else (stretched, _RESIZE)
    left, top = (round((side - _CROP) / 2) for side in size)
    image = image.resize(size, Image.Resampling.BILINEAR).crop(
        (left, top, left + _CROP, top + _CROP)
    )
    return _scaled(image).sub_(_MEAN).div_(_DEVIATION)


def _scaled(image: Image.Image) -> torch.Tensor:
    pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return torch.from_numpy(pixels.astype(np.float32, order="C")).div_(255)
