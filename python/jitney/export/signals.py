"""The exceptions that end a step of the conversion early."""

from typing import Any


class Unsupported(Exception):
    """This route cannot convert the operator. Another may."""


class Declined(Unsupported):
    """This lowering does not cover these arguments, and leaves them to another route."""


class PathRefused(Exception):
    """This path through the model cannot continue, so the graph refuses the inputs that take it."""


class ModelRaises(PathRefused):
    """The original raises an error on this path too."""


class Unmergeable(Exception):
    """Two paths give values that no single ONNX value can represent, such as None and a tensor."""


class Fork(Exception):
    """The rest of the block must be converted twice: once for each value of ``condition``."""

    def __init__(self, condition: Any) -> None:
        self.condition = condition


class ConversionFailed(Exception):
    """The conversion cannot go on. The reasons are in the interpreter's ``failures``."""


class Restart(Exception):
    """The conversion must start again, without merging the paths through ``node``."""

    def __init__(self, node: Any) -> None:
        self.node = node
