"""Wraps an image model in resizing, cropping and normalisation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, no_type_check

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitney.common.files import StrPath
from jitney.errors import Error
from jitney.model.formats.archives import save_module
from jitney.model.loading import load
from jitney.model.model import Model
from jitney.model.signature import ValueSpec
from jitney.verify.probes import random_tensor

_USUAL_SIDE = 224


class Preprocessed(nn.Module):
    """As torchvision's Resize, CenterCrop, ToTensor and Normalize. A size of 0 skips its step."""

    def __init__(
        self,
        model: nn.Module,
        resize: int,
        crop: int,
        mean: Tensor,
        std: Tensor,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.model, self.resize, self.crop = model, resize, crop
        self.mean, self.std = (nn.Buffer(x.view(-1, 1, 1).to(dtype)) for x in (mean, std))

    @no_type_check  # TorchScript infers the return type from the wrapped model.
    def forward(self, image: Tensor):
        x, height, width = image.float(), image.size(2), image.size(3)
        if self.resize > 0:
            short = min(height, width)
            assert max(height, width) <= 50 * short, "the image is over 50 times as long as wide"
            height, width = self.resize * height // short, self.resize * width // short
            x = F.interpolate(x, [height, width], mode="bilinear", antialias=True)
        if self.crop > 0:
            assert min(height, width) >= self.crop, "the image is smaller than the crop"
            top, left = int(round((height - self.crop) / 2)), int(round((width - self.crop) / 2))  # noqa: RUF046
            x = x.narrow(2, top, self.crop).narrow(3, left, self.crop)
        return self.model((((x / 255).type_as(self.mean) - self.mean) / self.std).contiguous())


def with_preprocessing(
    original: Model,
    source: StrPath,
    target: Path,
    example: Mapping[str, Any],
    resize: int | None,
    crop: int | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> tuple[Model, dict[str, Tensor]]:
    """Writes ``source``, the file of ``original``, to ``target`` with preprocessing in front.

    Returns the new model and a generated image that it accepts.
    """
    needed = [spec for spec in original.signature.inputs if not spec.optional]
    if len(needed) != 1 or needed[0].type != "Tensor" or original.method_name != "forward":
        raise Error(
            f"preprocessing needs a forward() that takes one tensor, not {original.signature}"
        )
    if needed[0].dtype not in (None, "float16", "bfloat16", "float32", "float64"):
        raise Error(f"preprocessing produces floats, and the model takes {needed[0]}")
    shift, scale = torch.tensor(mean or [0.0]).double(), torch.tensor(std or [1.0]).double()
    if {len(shift), len(scale)} - {1, 3} or not (
        (scale > 0).all() and (shift + scale).isfinite().all()
    ):
        raise Error("mean and std take one number or three, and those of std must be positive")
    if min(resize or 1, crop or 1) < 1 or (crop or 0) > (resize or crop or 0):
        raise Error(
            f"crop is {crop} and resize is {resize}; both must be positive, and crop must fit"
        )
    dtype = getattr(torch, needed[0].dtype or "float32")
    module = torch.jit.load(str(source), map_location="cpu").eval()
    wrapped = torch.jit.script(
        Preprocessed(module, resize or 0, crop or 0, shift, scale, dtype).eval()
    )
    save_module(wrapped, target)
    model = load(target, optimize=False)
    rgb = ValueSpec("image", dtype="uint8", shape=("batch", 3, "height", "width"))
    model = model.with_signature(replace(model.signature, inputs=(rgb,)))
    given = example.get(needed[0].name)
    side = resize or crop or _USUAL_SIDE
    size = given.shape[-2:] if given is not None and not (resize or crop) else (side, side)
    return model, {"image": random_tensor(torch.uint8, (1, 3, *size))}
