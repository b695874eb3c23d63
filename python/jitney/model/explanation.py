"""What ran for one call of a model: the engine's kernels, and the operators that torch kept."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jitney._native import native


@dataclass(frozen=True)
class Step:
    #: The engine's kernel, or None if torch ran the step.
    kernel: str | None
    #: The operator that it came from, such as ``aten::linear``.
    operator: str
    #: Why torch ran it, or None.
    reason: str | None
    #: Where the model calls the operator, such as ``model.py:12``. May be empty.
    source: str
    shape: tuple[int, ...]
    #: ``contiguous``, ``channels last`` or ``strided``. Empty for a result with no axes.
    layout: str
    #: Those of the direct product, also where Winograd's algorithm needs fewer.
    multiply_adds: int
    seconds: float


@dataclass(frozen=True)
class Explanation:
    """From :meth:`Model.explain`. Print it for a table."""

    #: Empty if the engine does not run the model. ``optimizations`` then says why.
    steps: tuple[Step, ...]
    optimizations: tuple[str, ...]

    @classmethod
    def of(cls, steps: Sequence[native.PlanStep], info: native.ModelInfo) -> "Explanation":
        return cls(tuple(map(_step, steps)), tuple(info.optimizations))

    @property
    def engine_share(self) -> float:
        """The part of the steps' time that the engine's kernels took, from 0 to 1."""
        total = sum(step.seconds for step in self.steps)
        return sum(step.seconds for step in self.steps if step.kernel) / total if total else 0.0

    def __str__(self) -> str:
        if not self.steps:
            return "\n".join(["The engine does not run this call.", *self.optimizations])
        rows = [("Kernel", "Operator", "Source", "Result", "Layout", "µs", "GFLOP/s")]
        rows += map(_cells, self.steps)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(map(format, row, map("{}{}".format, "<<<<<>>", widths))).rstrip()
            for row in rows
        ]
        total = sum(step.seconds for step in self.steps)
        lines.append(f"\n{1e3 * total:.3g} ms, {self.engine_share:.1%} of it in the engine.")
        kept = Counter((step.operator, step.reason) for step in self.steps if step.reason)
        lines += (
            f"torch runs {operator} ({count}x), because {reason}."
            for (operator, reason), count in kept.items()
        )
        return "\n".join(lines)


def _step(step: native.PlanStep) -> Step:
    return Step(
        step.kernel or None,
        step.operator_name,
        step.reason or None,
        step.source,
        tuple(step.sizes),
        _layout(step.sizes, step.strides),
        step.multiply_adds,
        step.seconds,
    )


def _layout(sizes: list[int], strides: list[int]) -> str:
    def descends(axes: list[int]) -> bool:
        ordered = [strides[axis] for axis in axes if sizes[axis] != 1]
        return ordered == sorted(ordered, reverse=True)

    axes = list(range(len(sizes)))
    if not axes:
        return ""
    if descends(axes):
        return "contiguous"
    return "channels last" if descends([0, *axes[2:], 1]) else "strided"


def _cells(step: Step) -> tuple[str, str, str, str, str, str, str]:
    has_rate = step.multiply_adds and step.seconds
    return (
        step.kernel or "(torch)",
        step.operator,
        step.source,
        str(list(step.shape)) if step.shape else "",
        step.layout,
        f"{1e6 * step.seconds:.1f}",
        f"{2e-9 * step.multiply_adds / step.seconds:.0f}" if has_rate else "",
    )
