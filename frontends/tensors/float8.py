"""Conversions to and from the 8-bit floats. TVM's own do not round or saturate as they should."""

import numpy as np

from ...topi.numbers import HALF_TYPES
from . import elementwise as ew
from .indexing import pick
from .selection import search_sorted
from .tensor import FLOAT8_TYPES, Tensor, check_type, constant


def convert(x: Tensor, dtype: str, saturate: bool = False) -> Tensor:
    """`cast`, to and from every type. With `saturate`, an 8-bit float does not overflow."""
    if x.dtype == dtype:
        return x
    check_type(dtype)
    if x.dtype in FLOAT8_TYPES:
        x = pick(constant(_values(x.dtype)), ew.cast(ew.reinterpret(x, "uint8"), "int32"))
    return (
        _encoded(ew.cast(x, "float32"), dtype, saturate)
        if dtype in FLOAT8_TYPES
        else ew.cast(x, dtype)
    )


def stored_as(x: Tensor, dtype: str) -> Tensor:
    """`convert`, for a result that a fused reader may take before it is rounded to a half."""
    if dtype in HALF_TYPES and x.dtype == "float32" and x.array is None:
        return ew.pointwise("astype", dtype, lambda value: value, x)
    return convert(x, dtype)


def _values(dtype: str) -> np.ndarray:
    return np.arange(256, dtype="uint8").view(dtype).astype("float32")


def _encoded(x: Tensor, dtype: str, saturate: bool) -> Tensor:
    """Finds each magnitude among the points at which rounding changes its result."""
    finite = np.unique(np.abs(_values(dtype)[np.isfinite(_values(dtype))]))
    steps = np.append(finite, 2 * finite[-1] - finite[-2])
    middles = (steps[:-1] + steps[1:]) / 2
    # A tie goes to the even neighbour.
    edges = np.where(np.arange(len(middles)) % 2, middles, np.nextafter(middles, np.inf))
    outcomes = np.append(finite, [finite[-1] if saturate else np.inf, np.nan]).astype("float32")
    with np.errstate(all="ignore"):
        codes = np.concatenate([outcomes, -outcomes]).astype(dtype).view("uint8")
    place = search_sorted(constant(np.append(edges, np.nan), "float32"), ew.absolute(x), right=True)
    is_negative = ew.less(ew.reinterpret(x, "int32"), 0)
    place = ew.where(is_negative, ew.add(place, len(outcomes)), place)
    return ew.reinterpret(pick(constant(codes), place), dtype)
