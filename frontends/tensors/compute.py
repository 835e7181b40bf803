"""Tensors given by a formula for one element."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from ...topi.kernel import Expr, index
from . import sizes
from .graph import current
from .sizes import Shape, Size, Symbolic
from .tensor import Tensor, check_type, constant

#: Coordinates in a formula.
At = Sequence[tirx.Expr]


class Elements:
    """A tensor as a formula sees it: `x(i, j)` loads an element."""

    def __init__(self, shape: list[Expr], dtype: str, stored: te.Tensor | None) -> None:
        self.shape, self.dtype, self._stored = shape, dtype, stored

    def __call__(self, *at: Expr | int) -> tirx.Expr:
        if self._stored is None:  # it is empty, so nothing that runs reads it
            return tirx.const(0, self.dtype)
        return self._stored(*map(index, at))


def value_of(x: Tensor) -> relax.Expr:
    """The Relax value that holds `x`."""
    if x.value is not None:
        return x.value
    if x.known is None or x.array is not None:
        return x.relax_constant
    shape = x.known.shape

    def element(at: At, elements: list[tirx.Expr]) -> Expr:
        offset = index(0)
        for coordinate, extent in zip(at, shape, strict=True):
            offset = offset * extent + coordinate
        chosen = elements[0]
        for number, candidate in enumerate(elements[1:], 1):
            chosen = tirx.Select(tirx.EQ(offset, index(number)), candidate, chosen)
        return chosen.astype(x.dtype)

    # A kernel, unlike `shape_to_tensor`, leaves its result on the model's device.
    return compute("sizes", shape, x.dtype, element, list(x.known.flat)).value


def empty(shape: Shape, dtype: str) -> Tensor:
    """A tensor with an extent of 0. TVM's kernels fail to build for those."""
    if sizes.is_static(*shape):
        return constant(np.zeros([sizes.static(size, "") for size in shape], dtype))
    graph = current()
    return graph.emit(relax.op.zeros(relax.ShapeExpr(graph.extents(shape)), dtype), shape, dtype)


def compute(
    name: str, shape: Shape, dtype: str, element: Callable[..., tirx.Expr], *arguments: Any
) -> Tensor:
    """The tensor whose element at `at` is `element(at, *arguments)`.

    Tensors arrive as `Elements` and sizes as int64 expressions, inside lists too. The formula
    must get everything that is known only at run time in this way.
    """
    check_type(dtype)
    if 0 in shape:
        return empty(shape, dtype)
    graph = current()
    result_type = graph.tensor_type(shape, dtype)
    # The kernel has symbols of its own, so that equal kernels are built once.
    symbols: dict[Size, tirx.Var] = {}
    extents: set[Size] = set(shape)
    inputs: list[tuple[te.Tensor, relax.Expr]] = []

    def local(size: Size) -> Expr:
        if isinstance(size, int):
            return index(size)
        return symbols.setdefault(size, tirx.Var(f"n{len(symbols)}", "int64"))

    def convert(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [convert(each) for each in argument]
        if isinstance(argument, Symbolic | int):
            return local(argument)
        own = [local(size) for size in argument.shape]
        if argument.is_empty:
            return Elements(own, argument.dtype, None)
        extents.update(argument.shape)
        inputs.append((te.placeholder(own, argument.dtype, f"x{len(inputs)}"), value_of(argument)))
        return Elements(own, argument.dtype, inputs[-1][0])

    given = convert(arguments)

    def stored(*at: Expr) -> Expr:
        value = element([*map(index, at)], *given)
        return value if isinstance(value, tirx.Reduce) else value.astype(dtype)

    out = te.compute([local(size) for size in shape], stored, name, varargs_names=_axes(shape))
    scalars = [size for size in symbols if size not in extents]
    function = te.create_prim_func(
        [*(each for each, _ in inputs), *(symbols[size] for size in scalars), out], "int64"
    )
    callee = graph.builder.add_func(function.without_attr("global_symbol"), name)
    operands = [*(value for _, value in inputs), *map(graph.symbol, scalars)]
    return graph.emit(relax.call_tir(callee, operands, result_type), shape, dtype)


def _axes(shape: Shape) -> list[str]:
    return [f"i{axis}" for axis in range(len(shape))]


def over(extents: Sequence[Expr | int]) -> list[tirx.IterVar]:
    """Axes for `te.sum` and its kin. No extent may be the constant 0."""
    return [te.reduce_axis(tvm.ir.Range(index(0), index(extent)), "k") for extent in extents]


def call(operator: Callable[..., relax.Expr], shape: Shape, dtype: str, *inputs: Tensor) -> Tensor:
    """A Relax operator whose result has only extents of its inputs."""
    if 0 in shape:
        return empty(shape, dtype)
    return current().emit(operator(*map(value_of, inputs)), shape, dtype)
