"""The ways in which converting one step of a model can end early."""

from typing import Any


class Unsupported(Exception):
    """This route cannot convert the operator. Another may."""


class Declined(Unsupported):
    """These arguments are for another route."""


class Stop(Exception):
    """The path through the model ends here, so inputs that take it are refused."""


class Raised(Stop):
    """The original raises an error on this path too."""


class Unmergeable(Exception):
    """Two paths give values that no one ONNX value can stand for, such as None and a tensor."""


class Fork(Exception):
    """What follows must be converted twice: once for each value of ``condition``."""

    def __init__(self, condition: Any) -> None:
        self.condition = condition


class Restart(Exception):
    """The conversion must begin again, keeping the paths through ``node`` apart."""

    def __init__(self, node: Any) -> None:
        self.node = node
