"""What a model takes and returns, as flat lists of named values."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ValueSpec:
    """One input or output. What is ``None`` is not known, and goes unchecked."""

    name: str
    #: As TorchScript writes it: ``Tensor``, ``int``, ``List[str]``.
    type: str = "Tensor"
    #: As NumPy and torch write it: ``float32``.
    dtype: str | None = None
    #: A string is a free dimension. Those of one name have one size in a call.
    shape: tuple[int | str, ...] | None = None
    optional: bool = False
    #: For an output of scores, the name of each class.
    labels: tuple[str, ...] = field(default=(), repr=False)

    def describe(self) -> str:
        """``float32[batch, 3]``"""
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

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"
