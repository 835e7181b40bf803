"""Operators that read an image between its pixels."""

import math
from collections.abc import Sequence
from typing import Literal

from tvm import tirx

from ... import tensors as T
from ...tensors import Size, Tensor, sizes
from ...tensors.scalars import like
from .layers import Ints, kernel_of, slides
from .registry import converts

#: Along one axis: the positions that each sample reads, and their weights, as `[..., taps]`.
Taps = tuple[Tensor, Tensor]


def _weights(distances: Tensor, mode: str, a: float) -> Tensor:
    def formula(distance: tirx.Expr) -> tirx.Expr:
        d, zero = tirx.abs(distance), like(distance, 0)
        if mode == "linear":
            return tirx.max(1 - d, zero)
        near = (like(d, a + 2) * d - like(d, a + 3)) * d * d + 1
        far = (((d - 5) * d + 8) * d - 4) * like(d, a)
        return tirx.Select(d <= 1, near, tirx.Select(d < 2, far, zero))

    return T.pointwise("weights", distances.dtype, formula, distances)


def taps_around(
    places: Tensor, mode: str, a: float = -0.75, narrowing: Tensor | None = None
) -> Taps:
    """The taps of a "linear" or "cubic" filter, which is wider by `1 / narrowing`."""
    reach: Size = 1 if mode == "linear" else 2
    if narrowing is not None:
        reach = T.read_size(T.cast(T.ceil(T.divide(reach, narrowing)), "int64"))
    places = T.unsqueeze(places, -1)
    cells = T.add(T.floor(places), T.arange(2 * reach, 1 - reach, dtype=places.dtype))
    distances = T.subtract(cells, places)
    weights = _weights(T.multiply(distances, narrowing) if narrowing else distances, mode, a)
    return T.cast(cells, "int64"), weights


def _inside(cells: Tensor, size: Size) -> Tensor:
    return T.logical_and(T.greater_equal(cells, 0), T.less(cells, size))


def zero_outside(taps: Taps, size: Size) -> Taps:
    return taps[0], T.where(_inside(taps[0], size), taps[1], 0)


def clamped(cells: Tensor, size: Size) -> Tensor:
    T.require(sizes.either(sizes.less(0, size), sizes.equal(cells.size, 0)), "the image is empty")
    return T.clamp(cells, 0, size - 1)


def weighted(weight: tirx.Expr, value: tirx.Expr) -> tirx.Expr:
    """A tap of weight 0 is not read, even if it holds an infinity."""
    return tirx.Select(
        like(weight, 0) < tirx.abs(weight), weight * value.astype(weight.ty.dtype), like(weight, 0)
    )


def terms(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    """The weighted pixels, `[n, channels, points, *taps]`, of `x[images[n]]`.

    The taps of each axis are `[n, points, taps]`.
    """
    cells = [clamped(each[0], size) for each, size in zip(taps, x.shape[2:], strict=True)]
    weights = [T.broadcast_to(weight, cell.shape) for cell, weight in taps]
    count, points, _ = cells[0].shape

    def element(
        at: T.At, x: T.Elements, images: T.Elements, cells: list, weights: list
    ) -> tirx.Expr:
        n, channel, point, *ks = at
        place = (cell(n, point, k) for cell, k in zip(cells, ks, strict=True))
        factor = math.prod(weight(n, point, k) for weight, k in zip(weights, ks, strict=True))
        return weighted(factor, x(images(n), channel, *place))

    shape = [count, x.shape[1], points, *(cell.shape[2] for cell in cells)]
    return T.compute("terms", shape, weights[0].dtype, element, x, images, cells, weights)


def sample(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    return T.total(terms(x, images, taps), range(-len(taps), 0))


def _folded(places: Tensor, low: T.Operand, high: T.Operand) -> Tensor:
    """Reflected at `low` and `high` until it lies between them."""
    span = T.subtract(T.as_tensor(high, places.dtype), low)
    phase = T.remainder(T.subtract(places, low), T.multiply(span, 2))
    return T.add(
        T.where(T.equal(span, 0), 0, T.subtract(span, T.absolute(T.subtract(phase, span)))), low
    )


@converts("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    rank, batch, points = x.ndim - 2, x.shape[0], grid.shape[1:-1]
    grid = T.reshape(T.widen(grid), [batch, sizes.product(points), rank])

    def taps_along(axis: int) -> Taps:
        size = x.shape[2 + axis]
        unit = T.multiply(T.add(T.select(grid, 2, rank - 1 - axis), 1), 0.5)
        places = (
            T.multiply(unit, size - 1) if align_corners else T.subtract(T.multiply(unit, size), 0.5)
        )
        if mode == "nearest":
            cells = T.unsqueeze(T.cast(T.rint(places), "int64"), -1)
            weights = T.full(cells.shape, 1, grid.dtype)
        else:
            cells, weights = taps_around(places, mode.removeprefix("bi"))
        if padding_mode == "reflection":
            margin = 0 if align_corners else 0.5
            high = T.add(T.as_tensor(size - 1, "float64"), margin)
            cells = T.cast(_folded(T.cast(cells, "float64"), -margin, high), "int64")
        return zero_outside((cells, weights), size) if padding_mode == "zeros" else (cells, weights)

    result = sample(x, T.arange(batch), [*map(taps_along, range(rank))])
    return T.cast(T.reshape(result, [*x.shape[:2], *points]), x.dtype)


@converts("DeformConv")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    (batch, channels, *image), kernel = x.shape, kernel_of(weight, kernel_shape)
    moves, rank = slides(image, kernel, strides, pads, dilations), len(image)
    counts = [slide.count(size) for slide, size in zip(moves, image, strict=True)]
    planes, points = batch * offset_group, sizes.product([*kernel, *counts])
    offset = T.reshape(T.widen(offset), [planes, *kernel, rank, *counts])

    def taps_along(axis: int) -> Taps:
        slide = moves[axis]
        within = T.along(T.arange(kernel[axis], 0, slide.dilation, offset.dtype), axis, 2 * rank)
        starts = T.along(
            T.arange(counts[axis], -slide.before, slide.stride, offset.dtype), axis, rank
        )
        places = T.add(T.add(within, starts), T.select(offset, 1 + rank, axis))
        return zero_outside(taps_around(T.flatten(places, 1), "linear"), image[axis])

    images = T.reshape(x, [planes, channels // offset_group, *image])
    columns = sample(images, T.arange(planes), [*map(taps_along, range(rank))])
    if mask is not None:
        columns = T.multiply(columns, T.reshape(T.widen(mask), [planes, 1, points]))
    inner = sizes.product(weight.shape[1:])
    filters = T.reshape(T.widen(weight), [group, weight.shape[0] // group, inner])
    result = T.matmul(filters, T.reshape(columns, [batch, group, inner, sizes.product(counts)]))
    return T.cast(T.with_bias(T.reshape(result, [batch, weight.shape[0], *counts]), bias), x.dtype)
