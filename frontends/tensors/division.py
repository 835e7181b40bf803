"""Quotients, remainders and powers. An integer divisor of 0 raises ZeroDivisionError."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from ...topi.errors import DivisionByZero
from ...topi.kernel import Expr
from . import elementwise as ew
from . import scalars, sizes
from .control import repeat
from .creation import read_sizes, require
from .layout import broadcast_shape, broadcast_to
from .reductions import all_of, any_of
from .tensor import Operand, Tensor, constant, is_small

_PROBLEM = "integer division by zero"


@dataclass(frozen=True)
class Division(ew.Operation):
    def __call__(self, *operands: Operand) -> Tensor:
        a, b = ew.same_type(*operands)
        if a.is_float:
            return super().__call__(a, b)
        is_unused = sizes.equal(sizes.product(broadcast_shape(a.shape, b.shape)), 0)
        if b.known is not None and is_small(b.shape):
            is_safe = sizes.product(1 - sizes.equal(size, 0) for size in read_sizes(b))
        else:
            is_safe = (
                int(b.array.all()) if b.array is not None else read_sizes(all_of(b), (0, 1))[0]
            )
        require(sizes.either(is_safe, is_unused), _PROBLEM, error=DivisionByZero)
        return super().__call__(a, b)


def _divide_arrays(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


divide = Division("divide", scalars.divide, _divide_arrays, sizes.truncdiv)
floor_divide = Division("floor_divide", scalars.floor_divide, np.floor_divide, sizes.floordiv)
fmod = Division("fmod", scalars.fmod, np.fmod, lambda a, b: a - sizes.truncdiv(a, b) * b)
remainder = Division("remainder", scalars.remainder, np.remainder, sizes.mod)

_CHEAP_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0.5: ew.sqrt,
    -0.5: ew.rsqrt,
    -1: ew.reciprocal,
    1: lambda x: x,
    2: ew.square,
    3: lambda x: ew.multiply(ew.square(x), x),
}


def power(base: Operand, exponent: Operand) -> Tensor:
    """An integer to a negative power is 0, unless it is 1 or -1."""
    base, exponent = ew.same_type(base, exponent)
    shape = broadcast_shape(base.shape, exponent.shape)
    if exponent.array is not None and exponent.size == 1:
        number = exponent.array.item()
        if number in _CHEAP_POWERS and (base.is_float or number >= 1):
            return broadcast_to(_CHEAP_POWERS[number](base), shape)
    if base.is_float:
        return ew.MATH["pow"](base, exponent)
    if base.array is not None and exponent.array is not None and (exponent.array >= 0).all():
        return constant(base.array**exponent.array, base.dtype)

    def step(result: Expr, square: Expr, exponent: Expr) -> Expr:
        is_odd = scalars.like(exponent, 0) < (exponent & scalars.like(exponent, 1))
        return scalars.multiply(result, tirx.Select(is_odd, square, scalars.like(square, 1)))

    def square_and_multiply(
        _: Tensor, result: Tensor, square: Tensor, rest: Tensor
    ) -> list[Tensor]:
        result, rest = (
            ew.pointwise("power", base.dtype, step, result, square, rest),
            ew.shift_right(rest, 1),
        )
        return [any_of(rest), result, ew.square(square), rest]

    is_negative = ew.less(exponent, 0)
    survives = ew.logical_or(ew.logical_not(is_negative), ew.equal(ew.absolute(base), 1))
    bits = ew.where(is_negative, ew.bitwise_and(exponent, 1), exponent)
    return repeat([constant(True), ew.cast(survives, base.dtype), base, bits], square_and_multiply)[
        1
    ]
