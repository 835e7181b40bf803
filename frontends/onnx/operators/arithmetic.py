"""Elementwise operators."""

import functools
import math
from collections.abc import Callable
from typing import Literal

from tvm import tirx

from ... import tensors as T
from ...tensors import Tensor
from ...tensors.scalars import like
from ..loading import element_type
from .registry import converts, table


def _variadic(combine: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(combine, operands)


def of_floats(function: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.is_float else T.cast(function(T.cast(x, "float64")), x.dtype)


table(
    {
        "Abs": T.absolute,
        "Add": T.add,
        "And": T.logical_and,
        "BitwiseAnd": T.bitwise_and,
        "BitwiseNot": T.bitwise_not,
        "BitwiseOr": T.bitwise_or,
        "BitwiseXor": T.bitwise_xor,
        "Ceil": T.ceil,
        "Div": T.divide,
        "Equal": T.equal,
        "Floor": T.floor,
        "Greater": T.greater,
        "GreaterOrEqual": T.greater_equal,
        "IsNaN": lambda x: T.is_nan(_computable(x)),
        "Less": T.less,
        "LessOrEqual": T.less_equal,
        "Max": _variadic(T.maximum),
        "Mean": lambda *operands: T.divide(_variadic(T.add)(*operands), len(operands)),
        "Min": _variadic(T.minimum),
        "Mul": T.multiply,
        "Neg": T.negative,
        "Not": T.logical_not,
        "Or": T.logical_or,
        "PRelu": lambda x, slope: T.where(T.less(x, 0), T.multiply(x, slope), x),
        "Reciprocal": T.reciprocal,
        "Relu": lambda x: T.maximum(x, 0),
        "Round": T.rint,
        "Sigmoid": T.sigmoid,
        "Sign": T.sign,
        "Softplus": T.softplus,
        "Sqrt": T.sqrt,
        "Sub": T.subtract,
        "Sum": _variadic(T.add),
        "Where": T.where,
        "Xor": T.logical_xor,
        **{
            name.capitalize(): of_floats(T.MATH[name])
            for name in (
                *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp"),
                *("expm1", "log", "log1p", "sin", "sinh", "tan", "tanh"),
            )
        },
    }
)


def _computable(x: Tensor) -> Tensor:
    return T.convert(x, "float32") if x.dtype in T.FLOAT8_TYPES else x


@converts("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = _computable(x)
    signs = [sign for sign, on in ((-1, detect_negative), (1, detect_positive)) if on]
    found = (T.equal(x, sign * math.inf) for sign in signs)
    return functools.reduce(T.logical_or, found) if signs else T.full(x.shape, False, "bool")


@converts("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    return (T.fmod if fmod else T.remainder)(a, b)


@converts("BitShift")
def bit_shift(x: Tensor, by: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return (T.shift_left if direction == "LEFT" else T.shift_right)(x, by)


@converts("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.is_float and not base.is_float:
        return T.cast(T.power(T.cast(base, "float64"), T.cast(exponent, "float64")), base.dtype)
    dtype = T.widened(base.dtype) if base.is_float else "int64"
    return T.cast(T.power(T.cast(base, dtype), T.cast(exponent, dtype)), base.dtype)


@converts("Clip")
def clip(x: Tensor, min: Tensor | None, max: Tensor | None) -> Tensor:
    return T.clamp(x, min and T.cast(min, x.dtype), max and T.cast(max, x.dtype))


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    def formula(value: tirx.Expr, slope: tirx.Expr) -> tirx.Expr:
        return tirx.Select(value < like(value, 0), value * slope, value)

    return T.pointwise("leaky_relu", x.dtype, formula, x, T.constant(alpha, T.widened(x.dtype)))


@converts("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`round_mode` concerns float8e8m0 alone, which is refused."""
    return T.convert(x, element_type(to), bool(saturate))


@converts("CastLike")
def cast_like(x: Tensor, other: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return T.convert(x, other.dtype, bool(saturate))


@converts("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return T.reinterpret(x, element_type(to))
