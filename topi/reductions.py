"""The six reductions, one record each."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import tirx

from .kernel import Expr, bytes_of
from .numbers import (
    FLOAT_TYPES,
    HALF_TYPES,
    INTEGER_TYPES,
    bits_type,
    dtype_of,
    is_float,
    wrapped_to,
)

Combine = Callable[[Expr, Expr], Expr]


def wrapping(operation: Combine) -> Combine:
    def combine(total: Expr, value: Expr) -> Expr:
        if is_float(total):
            return operation(total, value)
        # TVM tells LLVM that no operation of 32 bits or more overflows, not even an unsigned one,
        # so `0u - x` would be 0. Narrow integers cannot overflow in 64 bits. Those of 64 bits do
        # so only at the ends of the signed range, where the instructions wrap.
        wide = "uint64" if dtype_of(total) == "uint32" and operation is operator.mul else "int64"
        return wrapped_to(
            operation(wrapped_to(total, wide), wrapped_to(value, wide)), dtype_of(total)
        )

    return combine


def _extreme(of_integers: Combine, beats: Combine) -> Combine:
    def combine(total: Expr, value: Expr) -> Expr:
        if not is_float(total):
            return of_integers(total, value)
        # No value beats a NaN total, so a NaN stays once it is in.
        # This test for a number is one instruction, in vectors too.
        is_number = value <= tirx.const(math.inf, dtype_of(value))
        return tirx.Select(is_number, tirx.Select(beats(value, total), value, total), value)

    return combine


def _bound(dtype: str, sign: int) -> Expr:
    if dtype in FLOAT_TYPES:
        return tirx.const(sign * math.inf, dtype)
    return tirx.max_value(dtype) if sign > 0 else tirx.min_value(dtype)


def _zero(dtype: str) -> Expr:
    return tirx.const(-0.0 if dtype in FLOAT_TYPES else 0, dtype)


def _unlikely_bits(dtype: str) -> Expr:
    """Overwriting has no identity. This stands in for one wherever no update equals it."""
    return tirx.const(0x7FF5_C1A7_7FA5_C1A7 % 2 ** (8 * bytes_of(dtype)), dtype)


def _widen_halves(dtype: str) -> str:
    return "float32" if dtype in HALF_TYPES else "uint8" if dtype == "bool" else dtype


def _widen_integers(dtype: str) -> str:
    if dtype in INTEGER_TYPES:
        return "uint64" if dtype == "uint64" else "int64"
    return _widen_halves(dtype)


def _divide(total: Expr, count: Expr) -> Expr:
    signed = dtype_of(total).startswith("int")
    return tirx.floordiv(total, count) if signed else tirx.div(total, count)


@dataclass(frozen=True)
class Reduction:
    """How a group of values becomes one. All callables work on the accumulator type."""

    name: str
    identity: Callable[[str], Expr]
    combine: Combine
    accumulator: Callable[[str], str] = _widen_halves
    #: The result from the total and the size of the group, if it is not the total itself.
    finish: Combine | None = None
    #: Whether floats give other bits when a group is reduced in pieces.
    rounds: bool = False
    #: The atomic operation that does `combine`, where hardware has one.
    atomic: str | None = None


_add = wrapping(operator.add)

UPDATE = Reduction(
    "update",
    _unlikely_bits,
    lambda total, value: value,
    accumulator=bits_type,  # moves any type, and changes no bit of it
    atomic="store",
)
ADD = Reduction("add", _zero, _add, rounds=True, atomic="add")
MUL = Reduction("mul", lambda dtype: tirx.const(1, dtype), wrapping(operator.mul), rounds=True)
MIN = Reduction("min", lambda t: _bound(t, 1), _extreme(tirx.min, operator.lt), atomic="min")
MAX = Reduction("max", lambda t: _bound(t, -1), _extreme(tirx.max, operator.gt), atomic="max")
MEAN = Reduction("mean", _zero, _add, _widen_integers, _divide, rounds=True, atomic="add")

REDUCTIONS = {each.name: each for each in (UPDATE, ADD, MUL, MIN, MAX, MEAN)}
_ALIASES = {"none": "update", "sum": "add", "prod": "mul", "amin": "min", "amax": "max"}
_ON_BOOL = {"add": "max", "mul": "min"}


def canonical_name(name: str) -> str:
    name = _ALIASES.get(name, name)
    if name not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}; got {name!r}")
    return name


def find_reduction(name: str, dtype: str) -> Reduction:
    """The record that does `name` on `dtype`."""
    name = canonical_name(name)
    if name == "update":
        if tvm.DataType(dtype).bits % 8:
            raise TypeError(f"scatter needs a type of whole bytes; got {dtype}")
    elif dtype == "bool" and name != "mean":
        name = _ON_BOOL.get(name, name)
    elif dtype not in FLOAT_TYPES + INTEGER_TYPES:
        raise TypeError(f"reduction {name!r} is not defined for {dtype}")
    return REDUCTIONS[name]
