"""What a compilation produced, and how it was checked."""

from dataclasses import dataclass

from jitney.model.signature import Signature


@dataclass(frozen=True)
class Report:
    file: str
    signature: Signature
    #: Inputs that can have only one value: text, and lists of numbers or of text.
    fixed_inputs: tuple[str, ...]
    #: The attributes that each stream keeps between calls.
    state: tuple[str, ...]
    #: Checked sizes that the original takes and the file refuses, by reason.
    refusals: dict[str, list[str]]
    #: Inputs left out of the check, since the original's own answer to them depends on rounding.
    inconclusive: tuple[str, ...]
    #: Calls that were compared with the original's.
    checks: int
    #: The largest absolute difference in any checked output, in float32.
    largest_error: float
    precision: str
    #: The relative error of bfloat16 on the example. ``None`` if this CPU does not have it.
    precision_error: float | None
