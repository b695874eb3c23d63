"""Symbolic sizes. Two sizes compare equal only if they are equal for every input."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_serials = itertools.count()


@dataclass(frozen=True)
class Size:
    """``factor`` times some unknowns, none of them negative."""

    factor: int
    unknowns: tuple[int, ...]

    def __str__(self) -> str:
        return "*".join([str(self.factor), *(f"n{unknown}" for unknown in self.unknowns)])


#: ``None`` is a size of which nothing is known.
Dim = int | Size | None
#: A size of the members of an empty list, which is compatible with every other size.
ANY_SIZE = -1


def serial() -> int:
    """Returns a number greater than the id of every unknown so far."""
    return next(_serials)


def fresh() -> Size:
    return Size(1, (serial(),))


def name_unknowns(shape: Iterable[Dim]) -> tuple[int | Size, ...]:
    """Replaces each unknown size with a new symbol."""
    return tuple(fresh() if dim is None or dim == ANY_SIZE else dim for dim in shape)


def _parts(dim: int | Size) -> tuple[int, tuple[int, ...]]:
    return (dim, ()) if isinstance(dim, int) else (dim.factor, dim.unknowns)


def _make(factor: int, unknowns: Iterable[int]) -> int | Size:
    ordered = tuple(sorted(unknowns))
    return Size(factor, ordered) if ordered and factor else factor


def product(dims: Iterable[Dim]) -> Dim:
    factor, unknowns = 1, list[int]()
    for dim in dims:
        if dim is None:
            return None
        factor *= _parts(dim)[0]
        unknowns += _parts(dim)[1]
    return _make(factor, unknowns)


def quotient(whole: Dim, part: Dim) -> Dim:
    """Returns ``whole / part`` if the division is provably exact, and otherwise None."""
    if whole is None or not part:
        return None
    (above, numerator), (below, denominator) = _parts(whole), _parts(part)
    if above % below or Counter(denominator) - Counter(numerator):
        return None
    return _make(above // below, (Counter(numerator) - Counter(denominator)).elements())


def common(first: Sequence[Dim], second: Sequence[Dim]) -> tuple[Dim, ...]:
    """Returns the most specific shape that describes both shapes."""
    return tuple(
        b if a == ANY_SIZE else a if b in (a, ANY_SIZE) else None
        for a, b in zip(first, second, strict=True)
    )


def forget_sizes_after(mark: int, shape: Iterable[Dim]) -> tuple[Dim, ...]:
    """Replaces with None each size that uses an unknown created after ``mark``."""
    return tuple(None if isinstance(d, Size) and d.unknowns[-1] > mark else d for d in shape)
