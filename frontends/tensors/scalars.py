"""Formulas for one element, with the rules for NaN, infinities, overflow and division.

TVM's own operators drop a NaN in `max`, are false for it in `!=`, turn `not a < b` into `b <= a`,
and trap in integer division.
"""

import math
import operator
from collections.abc import Callable

from tvm import tirx

from ...topi.kernel import bytes_of
from ...topi.numbers import HALF_TYPES, bits_of, dtype_of, from_bits, is_float, rounded_bits
from ...topi.reductions import ADD, MAX, MIN, MUL, wrapping
from ...topi.safeguards import equal, negated

Formula = Callable[..., tirx.Expr]


def widened(dtype: str) -> str:
    """The type in which arithmetic on `dtype` is done."""
    return "float32" if dtype in HALF_TYPES else dtype


def like(x: tirx.Expr, number: float) -> tirx.Expr:
    return tirx.const(number, dtype_of(x))


def below_zero(x: tirx.Expr) -> tirx.Expr:
    """TVM fails on a select by `unsigned < 0`."""
    return tirx.const(False) if dtype_of(x)[0] == "u" else x < like(x, 0)


def is_nan(x: tirx.Expr) -> tirx.Expr:
    return negated(x <= like(x, math.inf)) if is_float(x) else tirx.const(False)


def is_inf(x: tirx.Expr) -> tirx.Expr:
    return like(x, math.inf) <= tirx.abs(x) if is_float(x) else tirx.const(False)


def cast(x: tirx.Expr, dtype: str) -> tirx.Expr:
    if dtype == "bool":
        return negated(equal(x, like(x, 0)))
    if dtype == "bfloat16":  # rounded here, since TVM skips the rounding within a kernel
        bits = rounded_bits(x, dtype).astype("uint32") << tirx.const(16, "uint32")
        return from_bits(bits, "float32").astype(dtype)
    if "float" in dtype or not is_float(x):
        return x.astype(dtype)
    # Out of range, LLVM's result is undefined. This is the one that x86 gives.
    if dtype == "uint64":
        return tirx.Select(like(x, 2**63) <= x, x.astype(dtype), cast(x, "int64").astype(dtype))
    whole = "int64" if dtype in ("int64", "uint32", "uint8") else "int32"
    fits = tirx.abs(x) < like(x, 2 ** (8 * bytes_of(whole) - 1))
    return tirx.Select(fits, x.astype(whole), tirx.min_value(whole)).astype(dtype)


add, multiply, maximum, minimum = ADD.combine, MUL.combine, MAX.combine, MIN.combine
subtract = wrapping(operator.sub)


def negative(x: tirx.Expr) -> tirx.Expr:
    return -x if is_float(x) else subtract(like(x, 0), x)


def absolute(x: tirx.Expr) -> tirx.Expr:
    return tirx.abs(x) if is_float(x) else tirx.Select(below_zero(x), negative(x), x)


def sign(x: tirx.Expr) -> tirx.Expr:
    unit = tirx.Select(like(x, 0) < x, like(x, 1), x)
    return tirx.Select(below_zero(x), negative(like(x, 1)), unit)


def copysign(x: tirx.Expr, other: tirx.Expr) -> tirx.Expr:
    top = like(bits_of(x), 1 << (8 * bytes_of(dtype_of(x)) - 1))
    return from_bits(bits_of(tirx.abs(x)) | (bits_of(other) & top), dtype_of(x))


def _divisor(b: tirx.Expr) -> tirx.Expr:
    """1 in place of 0 and -1, which can trap. Without a select, which TVM sees through."""
    unsafe = equal(b, like(b, 0))
    if dtype_of(b)[0] == "i":
        unsafe = unsafe | equal(b, like(b, -1))
    return b ^ multiply(b ^ like(b, 1), unsafe.astype(dtype_of(b)))


def divide(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    """Integers round toward zero."""
    if is_float(a):
        return tirx.Div(a, b)
    quotient = tirx.truncdiv(a, _divisor(b))
    is_signed = dtype_of(b)[0] == "i"
    return tirx.Select(equal(b, like(b, -1)), negative(a), quotient) if is_signed else quotient


def fmod(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    """The remainder with the sign of `a`."""
    return tirx.Mod(a, b if is_float(a) else _divisor(b))


def _rounded_up(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    """Whether dividing toward zero gives more than the floor."""
    rest, zero = fmod(a, b), like(a, 0)
    return (below_zero(rest) & (zero < b)) | ((zero < rest) & below_zero(b))


def remainder(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    """The remainder with the sign of `b`."""
    rest = tirx.Select(_rounded_up(a, b), add(fmod(a, b), b), fmod(a, b))
    return copysign(rest, b) if is_float(a) else rest


def floor_divide(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    step = _rounded_up(a, b).astype(dtype_of(a))
    if not is_float(a):
        return subtract(divide(a, b), step)
    # floor(a / b) would be one too large where the quotient rounds up.
    whole = tirx.nearbyint(divide(a - fmod(a, b), b)) - step
    return tirx.Select(equal(b, like(b, 0)), divide(a, b), whole)


def _shift(shift: Formula, overflow: Formula) -> Formula:
    def shifted(x: tirx.Expr, by: tirx.Expr) -> tirx.Expr:
        last = like(by, 8 * bytes_of(dtype_of(x)) - 1)
        return tirx.Select(equal(by & last, by), shift(x, by & last), overflow(x, last))

    return shifted


shift_left = _shift(wrapping(operator.lshift), lambda x, _: like(x, 0))
shift_right = _shift(
    operator.rshift, lambda x, last: x >> last if dtype_of(x)[0] == "i" else like(x, 0)
)


def library(name: str) -> Formula:
    """A function of the C and CUDA math libraries. TVM's stand-ins for these lose digits."""

    def formula(*x: tirx.Expr) -> tirx.Expr:
        dtype = dtype_of(x[0])
        return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *x)

    return formula


def sigmoid(x: tirx.Expr) -> tirx.Expr:
    return tirx.Div(like(x, 1), like(x, 1) + tirx.exp(-x))


def softplus(x: tirx.Expr) -> tirx.Expr:
    return maximum(x, like(x, 0)) + library("log1p")(tirx.exp(-tirx.abs(x)))


def log_add_exp(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    total = maximum(a, b) + library("log1p")(tirx.exp(-tirx.abs(a - b)))
    return tirx.Select(is_inf(a) & equal(a, b), a, total)
