"""An `exp` that vectorizes. LLVM's calls the C library once for each element."""

import math
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..kernel import Expr
from ..numbers import spelled_out

#: Beyond these, the result is 0 or infinity in float32.
_LOWEST, _HIGHEST = -104.0, 89.0
#: Adding this leaves a float's nearest integer in its low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B40_0000
#: ln 2 in two parts; the first has so few bits that its multiples are exact.
_LN2_HIGH = 355 / 512
#: The series is cut where the next term is below float32's rounding.
_DEGREE = 7


def with_vector_exp(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def rewrite(call: Any) -> Expr:
        if getattr(call.op, "name", "") != "tirx.exp" or call.ty.dtype != "float32":
            return call
        return _exp(spelled_out(call.args[0]))

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, rewrite)))


def _let(value: tirx.Expr, body: Callable[[Expr], Expr]) -> Expr:
    variable = tirx.Var("exp", value.ty)
    return tirx.Let(variable, value, body(variable))


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


def _exp(argument: Expr) -> Expr:
    """2^n * e^r, where n is the nearest integer to x / ln 2."""

    def clamp(x: Expr) -> Expr:
        low, high = _number(_LOWEST), _number(_HIGHEST)
        return tirx.Select(x < low, low, tirx.Select(high < x, high, x))  # NaN passes through

    def nearest(x: Expr) -> Expr:
        shifted = x * _number(1 / math.log(2)) + _number(_ROUNDER)
        return tirx.reinterpret("int32", shifted) - tirx.const(_ROUNDER_BITS, "int32")

    def power_of_two(exponent: Expr) -> Expr:
        return tirx.reinterpret(
            "float32", (exponent + 127).astype("uint32") << tirx.const(23, "uint32")
        )

    def series(r: Expr) -> Expr:
        total = _number(1 / math.factorial(_DEGREE))
        for power in reversed(range(_DEGREE)):
            total = total * r + _number(1 / math.factorial(power))
        return total

    def scaled(x: Expr, n: tirx.Expr) -> Expr:
        steps = n.astype("float32")
        r = steps * _number(_LN2_HIGH - math.log(2)) + (steps * _number(-_LN2_HIGH) + x)
        # In two halves, since 2^n alone may be out of range when the result is not.
        return _let(r, series) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))

    return _let(
        _let(argument, clamp),
        lambda x: _let(nearest(x), lambda n: scaled(x, n)),
    )
