"""Decodes pictures."""

import io
import warnings
from typing import Any

import numpy as np
import torch

from jitney.errors import InputError
from jitney.signature import ValueSpec

# Pillow knows many more, some of which it hands to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


def decode(data: bytes, max_pixels: int | None = None, grey: bool = False) -> np.ndarray | None:
    """``uint8`` ``[H, W, channels]``, turned as its EXIF tag says and without alpha. None if the
    data is no picture. Raises :class:`InputError`."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = InputError(
        f"the picture has more than {max_pixels or 2 * (Image.MAX_IMAGE_PIXELS or 0)} pixels; "
        "make it smaller, or raise --max-image-pixels"
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Any = Image.open(io.BytesIO(data), formats=_FORMATS)
            if max_pixels is not None and image.width * image.height > max_pixels:
                raise too_large
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):  # 16 bits, which a conversion would clip.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError:
        raise too_large from None
    except InputError:
        raise
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise InputError(f"the picture is damaged or incomplete ({error})") from None


def image_layout(spec: ValueSpec) -> tuple[int, int] | None:
    """The axis and the number of channels, if an input takes pictures as they are decoded."""
    shape = spec.shape or ()
    if spec.dtype != "uint8" or len(shape) not in (3, 4):
        return None
    return next(((axis, n) for n in (3, 1) for axis in (-3, -1) if shape[axis] == n), None)


def decode_for(data: bytes, spec: ValueSpec, max_pixels: int) -> torch.Tensor:
    """A picture as a model's input."""
    layout = image_layout(spec)
    if layout is None:
        raise InputError(
            f"a picture needs an input of uint8 with 3 channels or 1, and this model takes {spec}; "
            "put the preprocessing into it with `jitney prepare --resize --crop --mean --std`"
        )
    pixels = decode(data, max_pixels, grey=layout[1] == 1)
    if pixels is None:
        raise InputError("the picture is damaged or incomplete")
    image = torch.from_numpy(pixels).movedim(-1, layout[0])
    return image[None] if len(spec.shape or ()) == 4 else image
