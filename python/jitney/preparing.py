"""Gives a bare file a signature and, for a classifier of pictures, its preprocessing and labels."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, no_type_check

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitney._modules import quiet_torchscript
from jitney._native import native
from jitney.errors import Error, InputError
from jitney.files import atomic_path, extra_files
from jitney.model import Model, StrPath, load, require_torchscript
from jitney.probing import Axis, learn_signature
from jitney.signature import Signature, ValueSpec

_SIGNATURE = "jitney.json"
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

    @no_type_check  # Its result's type is the model's, which TorchScript works out.
    def forward(self, image: Tensor):
        x, height, width = image.float(), image.size(2), image.size(3)
        if self.resize > 0:
            short = min(height, width)
            assert max(height, width) <= 50 * short, "the picture is over 50 times as long as wide"
            height, width = self.resize * height // short, self.resize * width // short
            x = F.interpolate(x, [height, width], mode="bilinear", antialias=True)
        if self.crop > 0:
            assert min(height, width) >= self.crop, "the picture is smaller than the crop"
            top, left = int(round((height - self.crop) / 2)), int(round((width - self.crop) / 2))  # noqa: RUF046
            x = x.narrow(2, top, self.crop).narrow(3, left, self.crop)
        return self.model((((x / 255).type_as(self.mean) - self.mean) / self.std).contiguous())


def prepare(
    source: StrPath,
    target: StrPath,
    example: Mapping[str, Any] | None = None,
    *,
    free: Mapping[Axis, str] | None = None,
    resize: int | None = None,
    crop: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    labels: Sequence[str] | None = None,
    op_libraries: Iterable[StrPath] = (),
    method: str | None = None,
) -> Signature:
    """Writes a TorchScript file again with a signature and an example.

    With any of ``resize``, ``crop``, ``mean`` and ``std``, the new model takes RGB ``uint8``
    pictures ``[batch, 3, height, width]`` and needs no example.

    Args:
        example: Inputs under the signature's flat names.
        free: The free dimensions and their names. By default, all those that can change.
        resize: What the shorter side is scaled to.
        crop: The side of the square that is then cut from the middle.
        mean: For each channel, or for all, of values from 0 to 1. So is ``std``.
        labels: A name for each class of the first output that has so many.
    """
    original = load(source, op_libraries=op_libraries, method=method, optimize=False)
    require_torchscript(original, source, "prepare")
    files = extra_files(source)
    with quiet_torchscript(), atomic_path(target) as temporary:
        module = torch.jit.load(str(source), map_location="cpu").eval()
        model, inputs = original, dict(example or original.example)
        if any(step is not None for step in (resize, crop, mean, std)):
            module, inputs = _with_preprocessing(original, module, inputs, resize, crop, mean, std)
            files = {name: data for name, data in files.items() if not name.startswith("jitney")}
            _save(module, temporary, {})
            model, free = load(temporary, optimize=False), None
            rgb = ValueSpec("image", dtype="uint8", shape=("batch", 3, "height", "width"))
            model = model.with_signature(replace(model.signature, inputs=(rgb,)))
        if not inputs and original.signature.inputs:
            raise Error(f"'{source}' stores no example; give one with --input")
        signature = learn_signature(
            model.signature, lambda x: model.stream().infer(x), inputs, free
        )
        if labels is not None:
            signature = _with_labels(signature, labels)
        written = native.extra_files(model.method_name, signature, inputs)
        if _SIGNATURE in files:  # Other methods keep theirs.
            old, new = json.loads(files[_SIGNATURE]), json.loads(written[_SIGNATURE])
            written[_SIGNATURE] = json.dumps(
                new | {"methods": old["methods"] | new["methods"]}
            ).encode()
        _save(module, temporary, files | written)
    return signature


def labels_in(text: str) -> list[str]:
    return [line.strip() for line in text.rstrip().splitlines()]


def read_labels(path: StrPath) -> list[str]:
    """One to a line; or JSON: a list, or an object by index as TorchServe has it."""
    try:
        text = Path(path).read_text("utf-8-sig")
        if not text.lstrip().startswith(("[", "{")):
            return labels_in(text)
        found = json.loads(text)
        entries = found if isinstance(found, list) else [found[str(i)] for i in range(len(found))]
        return [str(entry[-1] if isinstance(entry, list) else entry) for entry in entries]
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror}; check the path") from None
    except (ValueError, LookupError, RecursionError) as error:
        raise InputError(
            f"cannot read labels from '{path}' ({error!r}); write one to a line in UTF-8, or JSON "
            "with one for each index from 0"
        ) from None


def _save(module: Any, path: Path, files: Mapping[str, bytes]) -> None:
    with path.open("wb") as file:
        torch.jit.save(module, file, _extra_files=dict(files))


def _with_preprocessing(
    original: Model,
    module: Any,
    example: Mapping[str, Any],
    resize: int | None,
    crop: int | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> tuple[Any, dict[str, Tensor]]:
    needed = [spec for spec in original.signature.inputs if not spec.optional]
    if len(needed) != 1 or needed[0].type != "Tensor" or original.method_name != "forward":
        raise Error(
            f"preprocessing needs a forward() that takes one tensor, not {original.signature}"
        )
    if needed[0].dtype not in (None, "float16", "bfloat16", "float32", "float64"):
        raise Error(f"preprocessing gives floats, and the model takes {needed[0]}")
    shift, scale = torch.tensor(mean or [0.0]).double(), torch.tensor(std or [1.0]).double()
    if {len(shift), len(scale)} - {1, 3} or not (
        (scale > 0).all() and (shift + scale).isfinite().all()
    ):
        raise Error("mean and std take one number or three, and those of std must be positive")
    if min(resize or 1, crop or 1) < 1 or (crop or 0) > (resize or crop or 0):
        raise Error(f"the crop is {crop} and the size before it {resize}; the crop must fit")
    dtype = getattr(torch, needed[0].dtype or "float32")
    wrapped = torch.jit.script(
        Preprocessed(module, resize or 0, crop or 0, shift, scale, dtype).eval()
    )
    given = example.get(needed[0].name)
    side = resize or crop or _USUAL_SIDE
    size = given.shape[-2:] if given is not None and not (resize or crop) else (side, side)
    generator = torch.Generator().manual_seed(0)
    return wrapped, {
        "image": torch.randint(256, (1, 3, *size), generator=generator, dtype=torch.uint8)
    }


def _with_labels(signature: Signature, labels: Sequence[str]) -> Signature:
    outputs = list(signature.outputs)
    for index, spec in enumerate(outputs):
        if spec.shape and len(spec.shape) <= 2 and spec.shape[-1] == len(labels):
            outputs[index] = replace(spec, labels=tuple(labels))
            return replace(signature, outputs=tuple(outputs))
    raise Error(
        f"there are {len(labels)} labels, and no output has so many classes: "
        f"{', '.join(map(str, outputs))}"
    )
