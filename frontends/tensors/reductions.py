"""Reductions and scans. Halves accumulate in float32, and a NaN wins every extreme."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ...topi.kernel import Expr
from ...topi.numbers import dtype_of
from . import elementwise as ew
from . import scalars, sizes
from .compute import At, Elements, call, compute, over
from .creation import arange, full, require
from .layout import along, concat, reshape, window
from .sizes import Size
from .tensor import Tensor, constant, is_small, replaced

#: None stands for all of them.
Axes = Iterable[int] | None

_PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), "prod")


def _axes(x: Tensor, axes: Axes) -> list[int]:
    return sorted({x.axis(axis) for axis in (range(x.ndim) if axes is None else axes)})


def _shape(x: Tensor, axes: list[int], keep: bool) -> list[Size]:
    return [1 if a in axes else size for a, size in enumerate(x.shape) if keep or a not in axes]


def _fold(
    name: str, reducer: Any, on_sizes: Any, identity: float, x: Tensor, axes: Axes, keep: bool
) -> Tensor:
    listed = _axes(x, axes)
    shape = _shape(x, listed, keep)
    if all(x.shape[axis] == 1 for axis in listed):
        return reshape(x, shape)
    if x.is_empty:
        return full(shape, identity, x.dtype)
    if x.known is not None and is_small(x.shape) and x.dtype in ew.SIZE_TYPES:
        rows = np.moveaxis(x.known.astype(object), listed, range(len(listed)))
        rows = rows.reshape(-1, *rows.shape[len(listed) :])
        totals = functools.reduce(np.vectorize(on_sizes, otypes=[object]), rows[:, None])
        return reshape(constant(totals, x.dtype), shape)

    def element(at: At, x: Elements) -> Expr:
        points = over([x.shape[axis] for axis in listed])
        reduced, others = iter(points), iter(at)
        place = (next(reduced).var if a in listed else next(others) for a in range(len(x.shape)))
        return reducer(x(*place), axis=points)

    return reshape(compute(name, _shape(x, listed, False), x.dtype, element, x), shape)


def _accumulable(x: Tensor) -> Tensor:
    return ew.cast(x, "int64") if x.dtype == "bool" else ew.widen(x)


def total(x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    return ew.cast(_fold("sum", te.sum, operator.add, 0, _accumulable(x), axes, keep), x.dtype)


def product(x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    return ew.cast(_fold("prod", _PRODUCT, operator.mul, 1, _accumulable(x), axes, keep), x.dtype)


def mean(x: Tensor, axes: Axes = None, keep: bool = False, correction: Any = 0) -> Tensor:
    """Integers sum in 64 bits, and round toward zero."""
    listed, wide = _axes(x, axes), ew.widen(x) if x.is_float else ew.cast(x, "int64")
    count = ew.as_tensor(sizes.product(x.shape[axis] for axis in listed), wide.dtype)
    if not isinstance(correction, int) or correction:
        count = ew.maximum(ew.subtract(count, correction), 0)
    return ew.pointwise("mean", x.dtype, scalars.divide, total(wide, listed, keep), count)


def centred(x: Tensor, axes: Axes, correction: Any = 0) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, that mean, and the variance; in float32 for halves."""
    listed, x = _axes(x, axes), ew.widen(x)
    centre = mean(x, listed, keep=True)
    deviations = ew.subtract(x, centre)
    return deviations, centre, mean(ew.square(deviations), listed, True, correction)


def ordered_keys(x: Tensor, nan_is_largest: bool = True) -> Tensor:
    """int32 or int64 keys that compare as `x` does, with NaN at one end.

    TVM's sorts and extremes mishandle NaN and infinities, and its sorts know few types.
    """
    key_type = "int64" if x.dtype.endswith("64") or x.dtype == "uint32" else "int32"
    if not x.is_float:
        return ew.cast(ew.bitwise_xor(x, 2**63) if x.dtype == "uint64" else x, key_type)
    nan_key = (tirx.max_value if nan_is_largest else tirx.min_value)(key_type)

    def key(value: Expr) -> Expr:
        magnitude = tirx.reinterpret(key_type, value) & tirx.max_value(key_type)
        signed = tirx.Select(value < scalars.like(value, 0), -magnitude, magnitude)
        return tirx.Select(scalars.is_nan(value), nan_key, signed)

    return ew.pointwise("ordered_keys", key_type, key, x)


def _from_key(key: Expr) -> Expr:
    # The keys of NaN are the ends of the range, and both give the bits of a NaN.
    magnitude = tirx.Select(key < 0, -tirx.max(key, -tirx.max_value(dtype_of(key))), key)
    value = tirx.reinterpret(dtype_of(key).replace("int", "float"), magnitude)
    return tirx.Select(key < 0, -value, value)


def extreme(x: Tensor, largest: bool, axes: Axes = None, keep: bool = False) -> Tensor:
    """The extreme of nothing is the other end of the type's range."""
    if x.dtype == "bool":
        return ew.cast(extreme(ew.cast(x, "uint8"), largest, axes, keep), "bool")
    if not x.is_float:
        limits = np.iinfo(x.dtype)
        if largest:
            return _fold("max", te.max, sizes.maximum, limits.min, x, axes, keep)
        return _fold("min", te.min, sizes.minimum, limits.max, x, axes, keep)
    best = extreme(ordered_keys(x, largest), largest, axes, keep)
    float_type = best.dtype.replace("int", "float")
    infinity = tirx.const(int(np.array(math.inf, float_type).view(best.dtype)), best.dtype)

    def value(key: Expr) -> Expr:
        return _from_key(tirx.max(key, -infinity) if largest else tirx.min(key, infinity))

    return ew.pointwise("from_keys", x.dtype, value, best)


def any_of(x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    return extreme(ew.cast(x, "bool"), True, axes, keep)


def all_of(x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    return extreme(ew.cast(x, "bool"), False, axes, keep)


def require_elements(x: Tensor, axes: Axes) -> None:
    for axis in _axes(x, axes):
        require(sizes.less(0, x.shape[axis]), "there are no elements to choose from")


def arg_extreme(
    x: Tensor, largest: bool, axis: int, keep: bool = False, last: bool = False
) -> Tensor:
    """The position of the first extreme, or of the last."""
    require_elements(x, [axis])
    keys = ordered_keys(x, largest)
    is_best = ew.equal(keys, extreme(keys, largest, [axis], keep=True))
    places = along(arange(x.shape[axis]), axis, x.ndim)
    return extreme(
        ew.where(is_best, places, -1 if last else sizes.LARGEST_EXTENT), last, [axis], keep
    )


def log_sum_exp(x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    listed, wide = _axes(x, axes), ew.widen(x) if x.is_float else ew.cast(x, "float64")
    peak = extreme(wide, True, listed, keep=True)
    peak = ew.where(ew.is_inf(peak), 0, peak)
    result = ew.add(ew.log(total(ew.exp(ew.subtract(wide, peak)), listed, keep=True)), peak)
    return ew.cast(reshape(result, _shape(x, listed, keep)), x.dtype)


def softmax(x: Tensor, axis: int) -> Tensor:
    wide = ew.widen(x)
    function = functools.partial(relax.op.nn.softmax, axis=x.axis(axis))
    return ew.cast(call(function, x.shape, wide.dtype, wide), x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The 1 that the peak adds stays out of the sum, so a result near 0 keeps its digits."""
    below = ew.subtract(ew.widen(x), extreme(ew.widen(x), True, [axis], keep=True))
    peaks = total(ew.cast(ew.equal(below, 0), below.dtype), [axis], keep=True)
    others = total(ew.where(ew.less_equal(0, below), 0, ew.exp(below)), [axis], keep=True)
    return ew.cast(
        ew.subtract(below, ew.MATH["log1p"](ew.add(others, ew.subtract(peaks, 1)))), x.dtype
    )


def running_totals(x: Tensor, axis: int, multiply: bool = False) -> Tensor:
    """The sum or product of the first 0, 1, ..., n elements: one longer than `x`."""
    axis, scan = x.axis(axis), relax.op.cumprod if multiply else relax.op.cumsum
    # The leading identity also keeps TVM's scan, which always writes a first element, in bounds.
    padded = concat([full(replaced(x.shape, axis, 1), int(multiply), x.dtype), x], axis)
    function: Callable[[relax.Expr], relax.Expr] = functools.partial(scan, axis=axis)
    return call(function, padded.shape, x.dtype, padded)


def cumulative(x: Tensor, axis: int, multiply: bool = False, exclusive: bool = False) -> Tensor:
    """Floats accumulate in float64, or a long sum would drift."""
    totals = running_totals(
        ew.cast(x, "float64") if x.is_float else _accumulable(x), axis, multiply
    )
    return ew.cast(window(totals, {x.axis(axis): (int(not exclusive), x.shape[axis], 1)}), x.dtype)
