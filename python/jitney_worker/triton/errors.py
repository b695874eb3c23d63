"""Triton's errors, and their HTTP statuses."""

import enum

from jitney_worker.events import as_text


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class _Code(enum.IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


_STATUSES = {
    _Code.NOT_FOUND: 404,
    _Code.INVALID_ARG: 400,
    _Code.UNAVAILABLE: 503,
    _Code.UNSUPPORTED: 501,
    _Code.ALREADY_EXISTS: 409,
    _Code.CANCELLED: 499,
}


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND = _Code.UNKNOWN, _Code.INTERNAL, _Code.NOT_FOUND
    INVALID_ARG, UNAVAILABLE, UNSUPPORTED = _Code.INVALID_ARG, _Code.UNAVAILABLE, _Code.UNSUPPORTED
    ALREADY_EXISTS, CANCELLED = _Code.ALREADY_EXISTS, _Code.CANCELLED

    def __init__(self, message: str, code: _Code = _Code.INTERNAL) -> None:
        self._message, self._code = as_text(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> _Code:
        return self._code


def status_of(error: TritonError) -> int:
    return _STATUSES.get(error.code(), 500)


def error_for(status: int, message: str) -> TritonError:
    code = next((code for code, own in _STATUSES.items() if own == status), _Code.INTERNAL)
    return TritonError(message, code)


def unsupported(feature: str) -> TritonModelException:
    return TritonModelException(f"jitney does not support {feature}")
