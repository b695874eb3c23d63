"""Turns --input options into a model's inputs."""

import copy
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click
import jitney
import numpy as np
import torch
from jitney.model.learning import learn_signature
from jitney.verify.probes import Axis, random_tensor

from jitney_cli.options import split_spec
from jitney_cli.readers import DATA_SUFFIXES, Image, read_file

_GENERATED = re.compile(r"([a-z]+\d*):([\w, -]*)")

# The size at which free dimensions are generated: small, but not so small that a convolution fails.
_LEADING_SIZE, _OTHER_SIZE = 1, 64
_MAX_GENERATED = 2**30
_USE_PREPARE = (
    "put the preprocessing into the model with `jitney prepare MODEL OUT.pt --resize N --crop N "
    "--mean M --std S`, and give the image to that file"
)


@dataclass
class Inputs:
    values: dict[str, Any] = field(default_factory=dict)
    #: The free dimensions that ``DTYPE:DIMS`` named.
    free: dict[Axis, str] = field(default_factory=dict)
    #: Whether every tensor's shape was spelled out, so that no other dimension is free.
    spelled_out: bool = True
    #: Whether any input is random data, made from ``DTYPE:DIMS``.
    generated: bool = False
    #: The names of the inputs that came from images, and of those from float64 arrays.
    images: list[str] = field(default_factory=list)
    doubles: list[str] = field(default_factory=list)

    @property
    def declared(self) -> dict[Axis, str] | None:
        """The free dimensions, or ``None`` if they should be found by running the model."""
        return self.free if self.free or self.spelled_out else None


def read_inputs(specs: Sequence[str], signature: jitney.Signature) -> Inputs:
    """Parses ``--input`` options. A value without a name goes to the model's next input."""
    parsed = [split_spec(spec) for spec in specs]
    reader = _Reader(signature.inputs, {name for name, _ in parsed if name})
    for name, text in parsed:
        reader.read(name, text)
    return reader.inputs


def inputs_of(model: jitney.Model, specs: Sequence[str]) -> Inputs:
    """As :func:`read_inputs`, but runs the model to choose the dtypes that the signature lacks."""
    return with_dtypes_that_work(model, model.signature, read_inputs(specs, model.signature))


def with_dtypes_that_work(
    model: jitney.Model, signature: jitney.Signature, inputs: Inputs
) -> Inputs:
    typed = {spec.name for spec in signature.inputs if spec.dtype}
    doubles = [name for name in inputs.doubles if name not in typed]
    images = [name for name in inputs.images if name not in typed]
    if not (doubles or images) or not (failure := _failure(model, inputs.values)):
        return inputs
    if doubles:
        singles = inputs.values | {n: _converted(n, inputs.values[n], "float32") for n in doubles}
        if not (second := _failure(model, singles)):
            return replace(inputs, values=singles)
        if second != failure:
            failure = f"with float32 in place of float64, {second}. With float64, {failure}"
    if images:
        failure += (
            f". The image was given as uint8 pixels; if the model takes floats, {_USE_PREPARE}"
        )
    raise jitney.InputError(failure)


def given_or_stored_inputs(model: jitney.Model, specs: Sequence[str], path: Path) -> dict[str, Any]:
    if specs:
        return inputs_of(model, specs).values
    needed = [spec.name for spec in model.signature.inputs if not spec.optional]
    if needed and not model.example:
        raise click.UsageError(
            f"{path} stores no example, so it needs --input for: {', '.join(needed)}. "
            f"For example: --input {needed[0]}=data.npy, or --input {needed[0]}=float32:1,3,224,224"
        )
    return model.example


def _failure(model: jitney.Model, values: dict[str, Any]) -> str | None:
    try:
        model.stream().infer(values)
    except jitney.InputError as error:
        return str(error).rstrip(".")
    return None


def files_in(specs: Sequence[str]) -> list[Path]:
    """The existing files that ``specs`` may name, which a command must not overwrite."""
    # Unlike Path.is_file, os.path.isfile accepts text that is too long to be a file name.
    return [Path(text) for _, text in map(split_spec, specs) if os.path.isfile(text)]  # noqa: PTH113


def inputs_for(
    path: Path, specs: Sequence[str], op_libraries: Sequence[str], method: str | None
) -> Inputs:
    """As :func:`inputs_of`, for a command that loads the file itself. Empty without ``specs``."""
    if not specs:
        return Inputs(spelled_out=False)
    model = jitney.load(path, op_libraries=op_libraries, method=method, optimize=False)
    return inputs_of(model, specs)


def generated_inputs(signature: jitney.Signature) -> Inputs:
    specs = []
    for spec in signature.inputs:
        if spec.optional:
            continue
        if spec.type != "Tensor" or spec.dtype is None or spec.shape is None:
            raise click.UsageError(
                f"the dtype or shape of '{spec.name}' is unknown; pass it as in "
                f"--input {spec.name}=data.npy, or --input {spec.name}=float32:1,3,224,224"
            )
        dims = (re.sub(r"\W|^(?=\d)", "_", d) if isinstance(d, str) else str(d) for d in spec.shape)
        specs.append((spec.name, f"{spec.dtype}:{','.join(dims)}"))
    reader = _Reader(signature.inputs, set())
    for name, text in specs:
        reader.read(name, text)
    return reader.inputs


def with_inputs(model: jitney.Model, specs: Sequence[str]) -> jitney.Model:
    """The model with the signature and the example that ``specs`` describe."""
    inputs = inputs_of(model, specs)
    signature = learn_signature(
        model.signature,
        lambda values: model.stream().infer(values),
        inputs.values,
        inputs.declared,
    )
    return model.with_signature(signature, inputs.values)


def _parse_literal(text: str) -> Any:
    """Parses JSON, or a bool or a float as Python writes it. Raises ``ValueError``."""
    if text.lower() in ("true", "false", "null"):
        return json.loads(text.lower())
    try:
        return json.loads(text)
    except ValueError:
        return float(text)  # Such as nan, inf and .5


def _is_list(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list)
    except ValueError:
        return False


class Template:
    """The inputs that all --input options but one give, and a place for that one's values."""

    @classmethod
    def for_each(cls, specs: Sequence[str], signature: jitney.Signature) -> Iterator["Template"]:
        parsed = list(map(split_spec, specs))
        known, named = {s.name: s for s in signature.inputs}, {name for name, _ in parsed}
        unnamed = (spec for spec in signature.inputs if spec.name not in named)
        for index, (name, _) in enumerate(parsed):
            if spec := known.get(name) if name else next(unnamed, None):
                yield cls(signature, spec, parsed, index)

    def __init__(
        self,
        signature: jitney.Signature,
        spec: jitney.ValueSpec,
        parsed: list[tuple[str | None, str]],
        index: int,
    ) -> None:
        self.signature, self.spec = signature, spec
        self._name, self.text = parsed[index]
        self._others = parsed[:index] + parsed[index + 1 :]

    @property
    def is_literal(self) -> bool:
        try:
            _parse_literal(self.text)
        except ValueError:
            return self.text.lstrip().startswith(("[[", "{"))
        return True

    def check(self) -> None:
        """Raises if one of the other options is wrong."""
        self._reader()

    def with_value(self, value: Any) -> Inputs:
        reader = self._reader()
        reader.add(self.spec.name, value)
        return reader.inputs

    def with_file(self, path: Path) -> Inputs:
        reader = self._reader()
        try:
            reader.add_file(self._name, str(path))
        except click.UsageError as error:  # The fault is this file's, and not the command's.
            raise jitney.InputError(error.message) from None
        return reader.inputs

    @functools.cached_property
    def _shared(self) -> Inputs:
        reserved = {self.spec.name, *(name for name, _ in self._others if name)}
        reader = _Reader(self.signature.inputs, reserved)
        for name, text in self._others:
            reader.read(name, text)
        return reader.inputs

    def _reader(self) -> "_Reader":
        reader = _Reader(self.signature.inputs, set())
        reader.inputs = copy.deepcopy(self._shared)  # A model may write to its inputs.
        return reader


class _Reader:
    def __init__(self, specs: Sequence[jitney.ValueSpec], reserved: set[str]) -> None:
        self._reserved = reserved
        self._specs = {spec.name: spec for spec in specs}
        self._sizes: dict[str, int] = {}
        self.inputs = Inputs()

    def read(self, name: str | None, text: str) -> None:
        """The text and the input's type decide what a value means. Which files exist does not."""
        if text.lower().endswith(DATA_SUFFIXES):
            self.add_file(name, text)
            return
        name = name or self._next_name(text)
        if (spec := self._specs.get(name)) and spec.type == "str":
            self.add(name, text)
        elif spec and spec.type == "List[str]" and not _is_list(text):
            self.add(name, [text])
        elif match := _GENERATED.fullmatch(text):
            self.add(name, self._generate(name, match[1], match[2]))
        else:
            try:
                value = _parse_literal(text)
            except ValueError:
                if not os.path.exists(text):  # noqa: PTH110
                    raise click.UsageError(
                        f"--input {text} is not a file, a scalar or DTYPE:DIMS such as "
                        "float32:batch,3"
                    ) from None
                self.add_file(name, text)
            else:
                self.add(name, value)

    def add_file(self, name: str | None, text: str) -> None:
        content = read_file(Path(text))
        self.inputs.spelled_out = False
        if isinstance(content, Image):
            name = name or self._next_name(text)
            if (spec := self._specs.get(name)) and "float" in (spec.dtype or ""):
                raise jitney.InputError(
                    f"'{text}' is an image of uint8 pixels, and the model takes {spec}; "
                    f"{_USE_PREPARE}"
                )
            self.inputs.images.append(name)
            self.add(name, content.pixels)
        elif not isinstance(content, dict):
            self.add(name or self._next_name(text), content)
        elif name:
            spec = self._specs.get(name)
            flat = spec is not None and (spec.type == "Tensor" or spec.shape is not None)
            self.add(name, next(iter(content.values())) if flat and len(content) == 1 else content)
        else:
            for key, value in content.items():  # np.savez(file, x, y) calls them arr_0 and arr_1.
                self.add(self._next_name(text) if re.fullmatch(r"arr_\d+", key) else key, value)

    def _next_name(self, text: str) -> str:
        for name in self._specs:
            if name not in self.inputs.values and name not in self._reserved:
                return name
        known = ", ".join(self._specs) or "none"
        raise click.UsageError(f"--input {text} is one too many; the inputs are: {known}")

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, member in value.items():
                self.add(f"{name}.{key}", member)
        elif name in self.inputs.values:
            raise click.UsageError(f"input '{name}' is given twice")
        elif value is not None:
            if isinstance(value, np.ndarray) and value.dtype.name == "float64":
                self.inputs.doubles.append(name)
            self.inputs.values[name] = _as_input(name, value, self._specs.get(name))

    def _generate(self, name: str, dtype_name: str, dims: str) -> torch.Tensor:
        dtype = getattr(torch, dtype_name, None)
        if not isinstance(dtype, torch.dtype):
            raise click.UsageError(f"'{dtype_name}' is not a dtype; try float32, int64 or uint8")
        self.inputs.generated = True
        shape = []
        for index, dim in enumerate(part.strip() for part in dims.split(",") if dims.strip()):
            if dim.isidentifier():
                self.inputs.free[name, index] = dim
                usual = _LEADING_SIZE if index == 0 or dim == "batch" else _OTHER_SIZE
                shape.append(self._sizes.setdefault(dim, usual))
            elif dim.isdecimal():
                shape.append(int(dim))
            else:
                raise click.UsageError(f"'{dim}' in {dims} is neither a size nor a name")
        if np.prod(shape, dtype=float) > _MAX_GENERATED:
            raise click.UsageError(f"{dims} is over the limit of {_MAX_GENERATED} elements")
        return random_tensor(dtype, shape, seed=len(self.inputs.values))


def _as_input(name: str, value: Any, spec: jitney.ValueSpec | None) -> Any:
    """Converts a value to the input's dtype. An array changes only its precision, not its kind."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        tensor = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        # Integers do not become floats: they may be pixels, which would need scaling too.
        kind = {"f": "float", "i": "int", "u": "int", "c": "complex"}.get(value.dtype.kind, "bool")
        if spec and spec.type == "Tensor" and spec.dtype and kind in spec.dtype:
            return _converted(name, tensor, spec.dtype)
        return tensor
    if isinstance(value, torch.Tensor | np.ndarray) or (spec and spec.type != "Tensor"):
        return value
    try:
        array = np.array(value)
    except ValueError:
        raise jitney.InputError(f"input '{name}' has rows of unequal length") from None
    if array.dtype.kind not in "biuf":
        raise jitney.InputError(f"input '{name}' must hold only numbers")
    tensor = torch.from_numpy(array)
    if spec is None or spec.dtype is None:
        return tensor.float() if tensor.is_floating_point() else tensor
    return _converted(name, tensor, spec.dtype)


def _converted(name: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    converted = tensor.to(getattr(torch, dtype))
    if converted.is_floating_point() or converted.is_complex():
        fits = converted.isfinite() == tensor.isfinite()
    else:  # NumPy compares signed with unsigned integers by their values.
        fits = torch.as_tensor(converted.numpy() == tensor.numpy())
    if not fits.all():
        bad = tensor.numpy()[~fits.numpy()][0]
        raise jitney.InputError(f"input '{name}' has the value {bad}, which {dtype} cannot hold")
    return converted
