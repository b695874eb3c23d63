"""Complex tensors and Fourier transforms. ONNX has no complex type, so each is two real tensors."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Value
from jitney.export.lowerings import shapes
from jitney.export.lowerings.registry import Lowering, lowers

Direct = Callable[[Builder, list[Any], dict[str, Any]], Any]
Pair = tuple[Value, Value]

_LOWERINGS: dict[str, Lowering] = {}
# Operators that apply to the real and the imaginary part separately.
_LINEAR = {
    *("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "mT", "expand", "expand_as", "repeat", "slice", "narrow"),
    *("select", "split", "split_with_sizes", "chunk", "unbind", "cat", "stack", "roll", "flip"),
    *("index", "index_select", "gather", "sum", "mean", "cumsum", "neg", "clone", "contiguous"),
    *("detach", "resolve_conj", "copy", "zeros", "zeros_like", "new_zeros", "empty", "empty_like"),
}


def involved(*values: Any) -> bool:
    return any(getattr(x, "dtype", torch.bool).is_complex for x in tree_leaves(values))


def find(name: str, real: Direct | None) -> Direct | None:
    """Returns an operator's lowering for complex tensors, given its lowering for ``real`` ones."""
    name = name.removeprefix("aten::")
    if name in _LINEAR and real is not None:
        return functools.partial(_by_parts, real)
    return _LOWERINGS.get(name)


def parts(g: Builder, x: Any, dtype: torch.dtype | None = None) -> Pair:
    """Returns the real and the imaginary part of any tensor or number."""
    dtype = (dtype or x.dtype).to_real()
    if isinstance(x, complex):
        return g.cast(x.real, dtype), g.cast(x.imag, dtype)
    if not isinstance(x, Value) or not x.dtype.is_complex:
        real = g.cast(x, dtype)
        return real, g.full(g.sizes(real), 0, dtype)
    if x.constant is not None:
        tensor = x.constant.resolve_conj()
        return g.constant(tensor.real, dtype), g.constant(tensor.imag, dtype)
    real = replace(x, dtype=x.dtype.to_real(), imaginary=None)
    return g.cast(real, dtype), g.cast(replace(x.imaginary, shape=x.shape), dtype)


def joined(g: Builder, real: Value, imaginary: Value) -> Value:
    if real.constant is not None and imaginary.constant is not None:
        return g.constant(torch.complex(real.constant, imaginary.constant))
    if real.constant is not None:
        # A complex value takes its real part's name, which a constant lacks.
        real = g.op("Add", real, 0)
    return replace(real, dtype=real.dtype.to_complex(), imaginary=imaginary)


def _by_parts(real: Direct, g: Builder, positional: list[Any], keywords: dict[str, Any]) -> Any:
    whole, dtype, halves = g.result, g.dtype, []
    for index in (0, 1):

        def half(x: Any, index: int = index) -> Any:
            data = isinstance(x, Value) and x.shape != () and x.dtype.is_floating_point
            return parts(g, x, dtype)[index] if data or involved(x) else x

        g.result = tree_map(torch.real, whole)
        halves.append(
            real(
                g,
                tree_map(half, positional),
                keywords | {"dtype": None} if "dtype" in keywords else keywords,
            )
        )
    return tree_map(functools.partial(joined, g), *halves)


def _lowers(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _LOWERINGS.update(dict.fromkeys(names.split(), Lowering(function)))
        return function

    return register


def _stacked(g: Builder, pair: Pair) -> Value:
    return g.op("Concat", *(g.unsqueeze(part, -1) for part in pair), axis=-1)


def _unstacked(g: Builder, x: Value) -> Pair:
    return g.op("Gather", x, 0, axis=-1), g.op("Gather", x, 1, axis=-1)


def _product(a: Pair, b: Pair, times: Callable[[Value, Value], Value] = operator.mul) -> Pair:
    return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])


_lowers("real")(lambda g, x: parts(g, x)[0])
_lowers("imag")(lambda g, x: parts(g, x)[1])
_lowers("view_as_real")(lambda g, x: _stacked(g, parts(g, x)))
_lowers("view_as_complex")(lambda g, x: joined(g, *_unstacked(g, x)))
_lowers("complex")(lambda g, a, b: joined(g, *shapes.broadcast(g, [a, b])))
_lowers("conj _conj conj_physical")(lambda g, x: joined(g, parts(g, x)[0], -parts(g, x)[1]))


@_lowers("to type_as")
def _convert(g: Builder, x: Value, *_: Any, copy: bool = False) -> Value:
    return joined(g, *parts(g, x, g.dtype)) if g.dtype.is_complex else parts(g, x)[0]


@_lowers("abs")
def _abs(g: Builder, x: Value) -> Value:
    real, imaginary = parts(g, x)
    return g.op("Sqrt", real * real + imaginary * imaginary)


@_lowers("angle")
def _angle(g: Builder, x: Value) -> Value:
    return arc_tangent(g, *parts(g, x)[::-1])


@lowers("atan2.default arctan2")
def arc_tangent(g: Builder, y: Value, x: Value) -> Value:
    """``atan2``, with signed zeros."""
    y, x = g.cast(y, g.dtype), g.cast(x, g.dtype)

    def negative(value: Value) -> Value:
        return (value < 0) | (1 / value < 0)

    slope = g.op("Atan", g.op("Where", g.equal(y, 0), y, y / x))
    half_turn = g.op("Where", negative(y), g.cast(-torch.pi, y.dtype), torch.pi)
    return g.op("Where", negative(x), slope + half_turn, slope)


@_lowers("polar")
def _polar(g: Builder, size: Value, angle: Value) -> Value:
    return joined(g, size * g.op("Cos", angle), size * g.op("Sin", angle))


@_lowers("exp")
def _exp(g: Builder, x: Value) -> Value:
    real, imaginary = parts(g, x)
    return _polar(g, g.op("Exp", real), imaginary)


def _sum(sign: int) -> Callable[..., Value]:
    def lower(g: Builder, a: Any, b: Any, alpha: float = 1) -> Value:
        pairs = zip(parts(g, a, g.dtype), parts(g, b, g.dtype), strict=True)
        return joined(g, *(x + y * (sign * alpha) for x, y in pairs))

    return lower


_lowers("add")(_sum(1))
_lowers("sub")(_sum(-1))
for _names, _times in {"mul": operator.mul, "matmul mm bmm": operator.matmul}.items():
    _lowers(_names)(
        lambda g, a, b, times=_times: joined(
            g, *_product(parts(g, a, g.dtype), parts(g, b, g.dtype), times)
        )
    )


@_lowers("div")
def _div(g: Builder, a: Any, b: Any) -> Value:
    real, imaginary = parts(g, b, g.dtype)
    size = real * real + imaginary * imaginary
    return joined(g, *_product(parts(g, a, g.dtype), (real / size, -imaginary / size)))


@_lowers("einsum")
def _einsum(g: Builder, equation: str, tensors: list[Value], path: Any = None) -> Value:
    a, b = (parts(g, x, g.dtype) for x in tensors)
    return joined(g, *_product(a, b, functools.partial(g.op, "Einsum", equation=equation)))


def _fitted(g: Builder, x: Value, axis: int, length: Int) -> Value:
    """Truncates ``axis`` to ``length``, or pads it with zeros."""
    if g.dim(length) == x.dims[axis]:
        return x
    amounts: list[Int] = [0] * (2 * x.rank)
    amounts[x.rank + axis % x.rank] = length - g.size(x, axis)
    return g.with_size(g.op("Pad", x, amounts), axis, length)


def _transform(
    g: Builder, pair: Pair, axis: int, length: Int, inverse: bool, norm: str | None
) -> Pair:
    moved = [g.move(_fitted(g, part, axis, length), axis, -1) for part in pair]
    rows = g.reshape(_stacked(g, (moved[0], moved[1])), [-1, length, 2])
    done = g.reshape(g.op("DFT", rows, axis=1, inverse=inverse), [*g.sizes(moved[0]), 2])
    if norm not in (None, "backward"):  # ONNX's inverse divides by the length.
        count = g.cast(length, done.dtype)
        factor = g.op("Sqrt", count) if norm == "ortho" else count
        done = done * factor if inverse else done / factor
    real, imaginary = (g.move(part, -1, axis) for part in _unstacked(g, done))
    return real, imaginary


def _mirrored(g: Builder, pair: Pair, axis: int, length: Int) -> Pair:
    """The whole spectrum of a real signal, from its first half."""
    at = g.arange(length)
    order, late = g.op("Min", at, length - at), at > length // 2
    signs = g.unsqueeze(
        1 - 2 * g.cast(late, pair[0].dtype), *range(1, pair[0].rank - axis % pair[0].rank)
    )
    real, imaginary = (
        g.op("Gather", _fitted(g, p, axis, length // 2 + 1), order, axis=axis) for p in pair
    )
    return real, imaginary * signs


def _fourier(inverse: bool, half: bool) -> Callable[..., Value]:
    def lower(
        g: Builder,
        x: Value,
        lengths: Int | list[Int] | None,
        axes: int | list[int] | None,
        norm: str | None,
    ) -> Value:
        given = lengths if isinstance(lengths, list) or lengths is None else [lengths]
        axes = [axes] if isinstance(axes, int) else axes or list(range(-len(given or x.dims), 0))
        pair = parts(g, x, g.dtype)
        for index, axis in enumerate(axes):
            last = half and index == len(axes) - 1
            length = g.size(pair[0], axis)
            length = given[index] if given else 2 * (length - 1) if last and inverse else length
            pair = _mirrored(g, pair, axis, length) if last and inverse else pair
            pair = _transform(g, pair, axis, length, inverse, norm)
            if last and not inverse:
                pair = (
                    _fitted(g, pair[0], axis, length // 2 + 1),
                    _fitted(g, pair[1], axis, length // 2 + 1),
                )
        return pair[0] if half and inverse else joined(g, *pair)

    return lower


for _name in ("fft", "ifft", "rfft", "irfft"):
    _lowers(f"fft_{_name} fft_{_name}2 fft_{_name}n")(_fourier(_name[0] == "i", "r" in _name))


def _window(g: Builder, window: Value | None, length: int, size: int, dtype: torch.dtype) -> Value:
    own = g.full([length], 1, dtype) if window is None else g.cast(window, dtype)
    return g.op("Pad", own, [(size - length) // 2, (size - length + 1) // 2])


@lowers("stft.default")
@_lowers("stft")
def stft(
    g: Builder,
    x: Value,
    size: int,
    hop: int | None,
    length: int | None,
    window: Value | None,
    normalized: bool,
    onesided: bool | None,
    *_: Any,
) -> Value:
    frames = shapes.unfold(g, x, -1, size, hop or size // 4)
    frames = frames * _window(g, window, length or size, size, x.dtype)
    transform = _fourier(False, onesided is not False)
    spectrum = parts(g, transform(g, frames, None, -1, "ortho" if normalized else None))
    real, imaginary = (g.move(part, -1, -2) for part in spectrum)
    return joined(g, real, imaginary) if g.dtype.is_complex else _stacked(g, (real, imaginary))


@_lowers("istft")
def _istft(
    g: Builder,
    x: Value,
    size: int,
    hop: int | None,
    length: int | None,
    window: Value | None,
    centred: bool,
    normalized: bool,
    onesided: bool | None,
    wanted: Int | None,
    *_: Any,
) -> Value:
    hop, dtype, steps = hop or size // 4, g.dtype, g.size(x, -1)
    frames = _fourier(True, True)(g, x, size, -2, "ortho" if normalized else None)
    taper = g.unsqueeze(_window(g, window, length or size, size, dtype), 1)
    total = size + hop * (steps - 1)

    def overlapped(columns: Value) -> Value:
        sums = g.op(
            "Col2Im", g.reshape(columns, [-1, size, steps]), [1, total], [1, size], strides=[1, hop]
        )
        return g.reshape(sums, [*g.sizes(columns)[:-2], total])

    start = size // 2 * centred
    end = total - start if wanted is None else start + wanted
    signal, envelope = (
        g.slice(overlapped(columns), -1, start, end)
        for columns in (frames * taper, g.expand(taper * taper, [size, steps]))
    )
    return _fitted(g, signal / envelope, -1, end - start)
