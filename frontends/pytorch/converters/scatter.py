"""PyTorch's scatter family, each member as one `scatter_elements` or `scatter_nd`."""

import itertools
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from ... import tensors as T
from ...tensors import Operand, Size, Tensor, sizes
from . import addressing
from .pointwise import scaled
from .registry import Call, at_least_1d, converts, name_of, table
from .views import assigned


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
@converts("scatter_reduce.two")
def scatter(
    g: Call,
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Operand,
    reduce: str = "update",
    include_self: bool = True,
) -> Tensor:
    if index.is_empty:
        return x
    index = at_least_1d(index)
    if isinstance(src, Tensor) and "value" not in name_of(g.node.target):
        src = at_least_1d(src)
        for axis, size in enumerate(index.shape):  # src may be larger than index
            src = T.narrow(src, axis, 0, size)
    else:
        src = T.full(index.shape, src, g.dtype)
    reduction = "mul" if reduce == "multiply" else reduce
    result = T.scatter_elements(at_least_1d(x), index, src, dim, reduction, include_self, False)
    return T.reshape(result, x.shape)


def _slices(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    how: str = "update",
    with_self: bool = True,
    wrap: bool = False,
) -> Tensor:
    return T.reshape(
        T.scatter_slices(at_least_1d(x), index, source, dim, how, with_self, wrap), x.shape
    )


table(
    {
        "scatter_add": lambda g, x, dim, index, src: scatter(g, x, dim, index, src, "add"),
        "index_copy index_reduce": lambda g, *arguments: _slices(*arguments),
        "index_add": lambda g, x, dim, index, source, alpha: _slices(
            x, dim, index, source if alpha == 1 else scaled(g, source, alpha), "add"
        ),
        "index_fill.int_Scalar index_fill.int_Tensor": lambda g, x, dim, index, value: _slices(
            x, dim, index, value, wrap=True
        ),
        "put": lambda g, x, index, source, accumulate: T.reshape(
            _slices(
                T.flatten(x),
                0,
                index,
                T.flatten(source),
                "add" if accumulate else "update",
                wrap=True,
            ),
            x.shape,
        ),
        "select_scatter": lambda g, x, src, dim, index: _slices(
            x, dim, T.from_sizes([index]), T.unsqueeze(src, x.axis(dim)), wrap=True
        ),
    }
)


@converts("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    g: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, *_: Any
) -> Tensor:
    axis, index = next((i, index) for i, index in enumerate(indices) if index is not None)
    if addressing.is_mask(index) and all(other is None for other in indices[axis + 1 :]):
        trailing = x.shape[axis + index.ndim :]
        if all(size == 1 for size in values.shape[: max(values.ndim - len(trailing), 0)]):
            # Every masked slice gets the same values, which needs no list of positions.
            T.require_shape(index.shape, x.shape[axis : axis + index.ndim], "a mask")
            mask, values = (
                T.reshape(index, [*index.shape, *[1] * len(trailing)]),
                assigned(values, trailing, g.dtype),
            )
            return T.where(mask, T.add(x, values) if accumulate else values, x)
    cells = addressing.coordinates(x, indices)
    return cells.scatter(
        assigned(values, cells.shape(), g.dtype), "add" if accumulate else "update"
    )


@converts("masked_scatter")
def masked_scatter(g: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Each masked row fetches its own row of the source, so no size depends on the mask."""
    shape, expanded = T.broadcast_shape(x.shape, mask.shape), g.node.args[1]
    mask = g.value_of(expanded.args[0]) if name_of(expanded.target) == "expand" else mask
    # The last axes, along which the mask only repeats, make a row.
    repeats = len(list(itertools.takewhile(lambda size: size == 1, reversed(mask.shape))))
    outer, width = shape[: len(shape) - repeats], sizes.product(shape[len(shape) - repeats :])
    mask = T.flatten(T.broadcast_to(T.reshape(mask, mask.shape[: mask.ndim - repeats]), outer))
    rows, ranks = T.reshape(T.broadcast_to(x, shape), [mask.size, width]), T.ranks(mask)
    # Checked as an index, so that no count is read back from the device.
    needed = T.checked(T.multiply(T.narrow(ranks, 0, mask.size, 1), width), source.size + 1)

    def element(at: T.At, x: T.Elements, *others: T.Elements) -> tirx.Expr:
        (row, column), (mask, source, ranks, needed) = at, others
        first = ranks(row) * x.shape[1]
        return tirx.if_then_else(
            tirx.all(mask(row), first < needed(0)), source(first + column), x(*at)
        )

    return T.reshape(
        T.compute(
            "masked_scatter",
            rows.shape,
            x.dtype,
            element,
            rows,
            mask,
            T.flatten(source),
            ranks,
            needed,
        ),
        shape,
    )


@converts("slice_scatter")
def slice_scatter(g: Call, x: Tensor, src: Tensor, dim: int, *bounds: Any) -> Tensor:
    first, length, step = T.slice_range(x.shape[dim], *bounds)
    count = src.shape[dim]
    T.require(sizes.equal(count, length), "expected a length of {}, got {}", length, count)
    if step == 1 and count == x.shape[dim]:
        return T.expect_shape(src, x.shape)
    return _slices(x, dim, T.arange(count, first, step), src)


@converts("diagonal_scatter")
def diagonal_scatter(g: Call, x: Tensor, src: Tensor, offset: int, *dims: int) -> Tensor:
    starts = T.diagonal_starts(x, offset, *dims)
    cells = T.Coordinates(
        x, {axis: T.arange(src.shape[-1], first) for axis, first in starts.items()}
    )
    return cells.scatter(T.cast(src, g.dtype), batch_at=src.ndim - 1)


@converts("as_strided_scatter")
def as_strided_scatter(g: Call, _x: Tensor, src: Tensor, *layout: Any) -> Tensor:
    storage = addressing.Storage(g)
    written = T.scatter_slices(storage.elements, storage.positions(*layout), T.flatten(src))
    return T.take(written, storage.own_positions(), wrap=False)


@converts("max_unpool2d", "max_unpool3d")
def max_unpool(g: Call, x: Tensor, indices: Tensor, image: Sequence[Size], *_: Any) -> Tensor:
    outer = x.ndim - len(image)
    canvas = T.full([*x.shape[:outer], sizes.product(image)], 0, g.dtype)
    result = T.scatter_elements(
        canvas, T.flatten(indices, outer), T.flatten(x, outer), -1, wrap=False
    )
    return T.reshape(result, g.shape)
