"""A tensor during import: its sizes, its type, and its elements or what computes them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ...topi.geometry import normalize_axis
from ...topi.numbers import FLOAT_TYPES, INTEGER_TYPES
from . import sizes
from .sizes import Shape, Size, Symbolic

#: Shapes, axes and pads are shorter than this. Anything longer is left for a kernel to compute.
MOST_FOLDED = 64

FLOAT8_TYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
ARITHMETIC_TYPES = (*FLOAT_TYPES, *INTEGER_TYPES, "bool")


def check_type(dtype: str) -> None:
    if dtype not in (*ARITHMETIC_TYPES, *FLOAT8_TYPES):
        raise NotImplementedError(f"tensors of type {dtype} are not supported")


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[Size, ...]
    dtype: str
    #: The elements, if import knows them. An array of objects holds sizes.
    known: np.ndarray | None = None
    #: Otherwise, the Relax value.
    value: relax.Expr | None = None
    #: Tensors whose elements, one after another, are those of this one.
    parts: tuple[Tensor, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def is_empty(self) -> bool:
        """For every input, that is."""
        return 0 in self.shape

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def array(self) -> np.ndarray | None:
        """The elements, if they are all constants."""
        return None if self.known is None or self.known.dtype == object else self.known

    def constants(self, what: str) -> list[Any]:
        """The elements of a setting, such as a list of axes, as Python numbers."""
        if self.array is None:
            raise NotImplementedError(f"{what} must be constant")
        return self.array.reshape(-1).tolist()

    def axis(self, axis: int) -> int:
        return normalize_axis(axis, self.ndim)

    @cached_property
    def relax_constant(self) -> relax.Expr:
        check_type(self.dtype)
        return relax.const(tvm.runtime.tensor(np.asarray(self.array, order="C")))


#: Numbers and sizes take the type of the tensors that they meet.
Operand = Tensor | Symbolic | float


def constant(elements: Any, dtype: str | None = None) -> Tensor:
    """From numbers, sizes or an array of either. Integers wrap into `dtype`."""
    array = np.asarray(elements)
    if array.dtype == object:
        dtype = dtype or "int64"
        if not sizes.is_static(*array.flat):
            return Tensor(array.shape, dtype, array)
        if "float" not in dtype:
            array = np.array([int(x) % 2**64 for x in array.flat], "uint64").reshape(array.shape)
    with np.errstate(all="ignore"):
        array = array.astype(dtype or array.dtype, copy=False)
    return Tensor(array.shape, array.dtype.name, array)


def is_small(shape: Shape) -> bool:
    count = sizes.product(shape)
    return sizes.is_static(*shape) and isinstance(count, int) and count <= MOST_FOLDED


def replaced(shape: Any, axis: int, *items: Any) -> list[Any]:
    return [*shape[:axis], *items, *shape[axis + 1 :]]
