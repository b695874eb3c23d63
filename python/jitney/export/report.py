"""What an export produced, and how it was checked."""

from dataclasses import dataclass

from jitney.model.signature import Signature


@dataclass(frozen=True)
class Report:
    #: The model first, and then its external data if it has any.
    files: tuple[str, ...]
    opset: int
    target: str
    #: Where the lowerings came from: ``jitney``, ``onnxscript``, ``decomposition`` or ``user``.
    route: str
    #: The operators that took each route.
    routes: dict[str, list[str]]
    signature: Signature
    free_dimensions: tuple[str, ...]
    #: Dimensions that are free in the original and fixed in the file, with the reason.
    fixed_dimensions: dict[str, str]
    #: Inputs that can have only the example's value, such as strings.
    fixed_inputs: tuple[str, ...]
    #: For each extra input, the output to feed back into it.
    state: dict[str, str]
    #: Checked inputs that the original takes and the file refuses, by reason.
    refusals: dict[str, list[str]]
    #: Sides of branches that no checked input took. Their operators were checked one by one.
    untested_branches: tuple[str, ...]
    #: Calls that were compared with the original's.
    checks: int
    #: Inputs left out of the check, since the original's own answer to them depends on rounding.
    inconclusive: tuple[str, ...]
    #: The largest absolute difference in any checked output.
    largest_error: float
    #: Whether the wider tolerance applied, because the model rounds intermediate values.
    lossy: bool
