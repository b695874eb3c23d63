"""What a model takes and returns, as flat lists of named values."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from jitney.errors import Error


@dataclass(frozen=True)
class ValueSpec:
    """One input or output. A field that is ``None`` is unknown, and is not checked."""

    name: str
    #: The TorchScript type, such as ``Tensor``, ``int`` or ``List[str]``.
    type: str = "Tensor"
    #: The element type, such as ``float32``.
    dtype: str | None = None
    #: A string names a free dimension. Dimensions with the same name must be equal in a call.
    shape: tuple[int | str, ...] | None = None
    optional: bool = False
    #: For an output of scores, the name of each class.
    labels: tuple[str, ...] = field(default=(), repr=False)

    def describe(self) -> str:
        """The type as text, such as ``float32[batch, 3]``."""
        if self.type != "Tensor":
            return self.type
        dims = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return (self.dtype or "Tensor") + dims

    def __str__(self) -> str:
        return f"{self.name}{'?' if self.optional else ''}: {self.describe()}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]

    def free_axes(self, given: Container[str]) -> dict[tuple[str, int], str]:
        """The name of each free dimension of the ``given`` tensors, by input and axis."""
        return {
            (spec.name, axis): size
            for spec in self.inputs
            for axis, size in enumerate(spec.shape or ())
            if isinstance(size, str) and spec.type == "Tensor" and spec.name in given
        }

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"


def with_labels(signature: Signature, labels: Sequence[str]) -> Signature:
    """Gives the labels to the first output that has that many classes."""
    outputs = list(signature.outputs)
    for index, spec in enumerate(outputs):
        if spec.shape and len(spec.shape) <= 2 and spec.shape[-1] == len(labels):
            outputs[index] = replace(spec, labels=tuple(labels))
            return replace(signature, outputs=tuple(outputs))
    raise Error(
        f"there are {len(labels)} labels, and no output has that many classes: "
        f"{', '.join(map(str, outputs))}"
    )
