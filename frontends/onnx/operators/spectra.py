"""Fourier transforms. The last axis holds the real part and, if it has length 2, the imaginary."""

import math
from collections.abc import Callable

from tvm import tirx

from ... import tensors as T
from ...tensors import Size, Tensor, sizes
from ..node import Node
from .registry import Setting, converts

#: A longer transform is split into two, if its length is static and has factors.
LONGEST_DIRECT = 64

_Complex = tuple[Tensor, Tensor | None]


def _roots(rows: Size, columns: Size, period: Size, dtype: str) -> tuple[Tensor, Tensor]:
    """`exp(-2 pi i * row * column / period)`, exact where it is 0."""

    def part(quarters: int) -> Tensor:
        def element(at: T.At, period: tirx.Expr) -> tirx.Expr:
            place = tirx.truncmod(4 * at[0] * at[1] + quarters * period, 4 * tirx.max(period, 1))
            angle = (
                place.astype("float64")
                * tirx.const(math.pi / 2, "float64")
                / period.astype("float64")
            )
            is_zero = tirx.any(tirx.EQ(place, period), tirx.EQ(place, 3 * period))
            return tirx.Select(is_zero, tirx.const(0, "float64"), tirx.cos(angle))

        return T.compute("roots", [rows, columns], dtype, element, period)

    return part(0), part(1)


def _times(
    multiply: Callable[..., Tensor], a: _Complex, b: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    real, imaginary = (multiply(a[0], each) for each in b)
    if a[1] is None:
        return real, imaginary
    return T.subtract(real, multiply(a[1], b[1])), T.add(imaginary, multiply(a[1], b[0]))


def _transform(x: _Complex, bins: Size) -> tuple[Tensor, Tensor]:
    """The first `bins` terms of the transform along the last axis, by Cooley and Tukey."""
    (*outer, length), dtype = x[0].shape, x[0].dtype
    is_long = isinstance(length, int) and length > LONGEST_DIRECT
    factors = range(math.isqrt(sizes.static(length, "")), 0, -1) if is_long else [1]
    low = next(factor for factor in factors if length % factor == 0)
    if low == 1:
        return _times(T.matmul, x, _roots(length, bins, length, dtype))
    high = length // low

    def turned(part: Tensor) -> Tensor:
        return T.move_axis(part, -1, -2)

    real, imaginary = (part and turned(T.reshape(part, [*outer, high, low])) for part in x)
    assert real is not None
    inner = _times(
        T.multiply, _transform((real, imaginary), high), _roots(low, high, length, dtype)
    )
    whole = _transform((turned(inner[0]), turned(inner[1])), low)
    first, second = (T.narrow(T.flatten(turned(part), len(outer)), -1, 0, bins) for part in whole)
    return first, second


def _parts(x: Tensor) -> _Complex:
    is_complex = sizes.static(x.shape[-1], "the length of the last axis") == 2
    return T.select(T.widen(x), -1, 0), T.select(T.widen(x), -1, 1) if is_complex else None


def _resized(x: Tensor, length: Size) -> Tensor:
    return T.pad(x, {-1: (0, length - x.shape[-1])}, T.constant(0, x.dtype))


@converts("DFT")
def dft(
    x: Tensor,
    dft_length: Tensor | None,
    axis: Setting,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Tensor:
    along = x.axis(axis[0] if axis else -2 if node.opset >= 20 else 1)
    real, imaginary = _parts(T.move_axis(x, along, -2))
    to_real = bool(inverse and onesided)
    given = real.shape[-1]
    length = T.read_size(dft_length) if dft_length else 2 * (given - 1) if to_real else given
    if to_real:  # the other half mirrors this one, so its terms count twice
        bins = T.arange(given)
        twice = T.multiply(bins, 2)
        is_single = T.logical_or(T.equal(bins, 0), T.equal(twice, length))
        weights = T.cast(
            T.where(T.greater(twice, length), 0, T.where(is_single, T.constant(1), 2)), real.dtype
        )
        real, imaginary = T.multiply(real, weights), imaginary and T.multiply(imaginary, weights)
    if inverse and imaginary:
        imaginary = T.negative(imaginary)
    signal = _resized(real, length), imaginary and _resized(imaginary, length)
    parts = list(_transform(signal, length // 2 + 1 if onesided and not inverse else length))
    if inverse:
        parts = [T.divide(parts[0], length), T.divide(parts[1], -length)][: 2 - to_real]
    return T.cast(T.move_axis(T.stack(parts, -1), -2, along), x.dtype)


@converts("STFT")
def stft(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None,
    frame_length: Tensor | None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = _parts(x if x.ndim == 3 else T.unsqueeze(x, -1))
    total, step = x.shape[1], T.read_size(frame_step)
    length = T.read_size(frame_length) if frame_length else window.shape[0] if window else total
    T.require(sizes.less(0, step), "the step must be positive; got {}", step)
    T.require(
        sizes.at_most(length, total), "a frame of {} is longer than the signal, {}", length, total
    )
    shape = [x.shape[0], (total - length) // step + 1, length]

    def framed(part: Tensor) -> Tensor:
        frames = T.remap(
            "frames", part, shape, lambda at, step: [at[0], at[1] * step + at[2]], step
        )
        return T.multiply(frames, T.widen(window)) if window else frames

    parts = _transform(
        (framed(signal[0]), signal[1] and framed(signal[1])),
        length // 2 + 1 if onesided else length,
    )
    return T.cast(T.stack(parts, -1), x.dtype)
