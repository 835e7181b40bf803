"""Tensors made from numbers, and numbers read from tensors."""

import math
from dataclasses import replace

import numpy as np

from ...topi.kernel import Expr
from . import sizes
from .compute import At, Elements, compute, value_of
from .elementwise import add, as_tensor, cast, multiply
from .graph import current
from .layout import broadcast_to, flatten
from .sizes import Shape, Size
from .tensor import MOST_FOLDED, Operand, Tensor, constant, is_small


def full(shape: Shape, value: Operand, dtype: str) -> Tensor:
    return broadcast_to(as_tensor(value, dtype), shape)


def from_sizes(numbers: Shape) -> Tensor:
    return constant(np.array(numbers, object))


def arange(count: Size, first: Operand = 0, step: Operand = 1, dtype: str = "int64") -> Tensor:
    """`count` terms, computed in 64 bits."""
    exact = "float64" if "float" in dtype else "int64"
    if isinstance(count, int) and is_small([count]):
        counted = constant(np.arange(count), exact)
        return cast(add(multiply(counted, as_tensor(step, exact)), as_tensor(first, exact)), dtype)
    if (
        exact == "int64"
        and not isinstance(first, Tensor | float)
        and not isinstance(step, Tensor | float)
    ):
        return compute("arange", [count], dtype, lambda at, a, b: a + at[0] * b, first, step)

    def element(at: At, first: Elements, step: Elements) -> Expr:
        return first() + at[0].astype(exact) * step()

    terms = compute(
        "arange", [count], exact, element, as_tensor(first, exact), as_tensor(step, exact)
    )
    return cast(terms, dtype)


def read_sizes(x: Tensor, limits: sizes.Bounds = (-math.inf, math.inf)) -> list[Size]:
    """The elements of a short tensor of integers. Only those unknown now are read at run time."""
    if x.known is not None:
        return [size if isinstance(size, sizes.Symbolic) else int(size) for size in x.known.flat]
    if x.parts and all(sizes.is_static(part.size) for part in x.parts):
        return [size for part in x.parts for size in read_sizes(part, limits)]
    count = sizes.static(x.size, "the length of a list of sizes")
    if count > MOST_FOLDED**2:
        raise NotImplementedError(f"a list of {count} sizes is too long")
    return current().read(value_of(flatten(cast(replace(x, parts=()), "int64"))), count, limits)


def read_size(x: Operand, limits: sizes.Bounds = (-math.inf, math.inf)) -> Size:
    if not isinstance(x, Tensor):
        return int(x) if isinstance(x, int | float) else x
    if x.size != 1:
        raise ValueError(f"expected one number; got a tensor of shape {sizes.describe(x.shape)}")
    return read_sizes(x, limits)[0]


def require(condition: Operand, problem: str, *values: Size, error: type = ValueError) -> None:
    """Raise `error` unless a condition on sizes, or a bool tensor of one element, holds."""
    current().require(read_size(condition, (0, 1)), problem, *values, error=error)
