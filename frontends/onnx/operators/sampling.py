"""Operators that read an image between its pixels."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from tvm import te, tirx

from ... import tensors as T
from ...tensors import Size, Tensor, sizes
from ...tensors.scalars import like
from ..node import Node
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


def _clamped(cells: Tensor, size: Size) -> Tensor:
    T.require(sizes.either(sizes.less(0, size), sizes.equal(cells.size, 0)), "the image is empty")
    return T.clamp(cells, 0, size - 1)


def _weighted(weight: tirx.Expr, value: tirx.Expr) -> tirx.Expr:
    """A tap of weight 0 is not read, even if it holds an infinity."""
    return tirx.Select(
        like(weight, 0) < tirx.abs(weight), weight * value.astype(weight.ty.dtype), like(weight, 0)
    )


def terms(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    """The weighted pixels, `[n, channels, points, *taps]`, of `x[images[n]]`.

    The taps of each axis are `[n, points, taps]`.
    """
    cells = [_clamped(each[0], size) for each, size in zip(taps, x.shape[2:], strict=True)]
    weights = [T.broadcast_to(weight, cell.shape) for cell, weight in taps]
    count, points, _ = cells[0].shape

    def element(
        at: T.At, x: T.Elements, images: T.Elements, cells: list, weights: list
    ) -> tirx.Expr:
        n, channel, point, *ks = at
        place = (cell(n, point, k) for cell, k in zip(cells, ks, strict=True))
        factor = math.prod(weight(n, point, k) for weight, k in zip(weights, ks, strict=True))
        return _weighted(factor, x(images(n), channel, *place))

    shape = [count, x.shape[1], points, *(cell.shape[2] for cell in cells)]
    return T.compute("terms", shape, weights[0].dtype, element, x, images, cells, weights)


def sample(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    return T.total(terms(x, images, taps), range(-len(taps), 0))


def _filtered(x: Tensor, axis: int, taps: Taps) -> Tensor:
    def element(at: T.At, x: T.Elements, cells: T.Elements, weights: T.Elements) -> tirx.Expr:
        (k,) = T.over(cells.shape[1:])
        value = x(*T.replaced(at, axis, cells(at[axis], k.var)))
        return te.sum(_weighted(weights(at[axis], k.var), value), axis=k)

    shape = T.replaced(x.shape, axis, taps[0].shape[0])
    return T.compute(
        "resize", shape, taps[1].dtype, element, x, _clamped(taps[0], x.shape[axis]), taps[1]
    )


_Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


def _sources(
    kind: str, size: Size, count: Size, scale: Tensor, length: Tensor, region: Sequence[Tensor]
) -> Tensor:
    """Where on an axis of `size` each of `count` results lies. `length` is `count` unrounded."""
    i, last = T.arange(count, dtype="float32"), T.as_tensor(size - 1, "float32")
    is_single = T.as_tensor(sizes.at_most(count, 1), "bool")
    shifted = T.divide(T.add(i, 0.5), scale)
    if kind == "asymmetric":
        return T.divide(i, scale)
    if kind == "tf_half_pixel_for_nn":
        return shifted
    if kind == "align_corners":
        return T.where(is_single, 0, T.divide(T.multiply(i, last), count - 1))
    if kind == "tf_crop_and_resize":
        start, span = (
            T.multiply(region[0], last),
            T.multiply(T.subtract(region[1], region[0]), last),
        )
        steps = T.divide(T.multiply(i, span), count - 1)
        return T.add(start, T.where(is_single, T.multiply(span, 0.5), steps))
    centres = T.subtract(shifted, 0.5)
    if kind == "half_pixel_symmetric":
        margin = T.subtract(1, T.divide(count, length))
        return T.add(centres, T.multiply(margin, T.multiply(T.as_tensor(size, "float32"), 0.5)))
    return T.where(is_single, 0, centres) if kind == "pytorch_half_pixel" else centres


_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: T.ceil(T.subtract(x, 0.5)),
    "round_prefer_ceil": lambda x: T.floor(T.add(x, 0.5)),
    "floor": T.floor,
    "ceil": T.ceil,
}


def _targets(
    old: T.Shape, scales: Tensor | None, wanted: Tensor | None, policy: str
) -> list[tuple[Size, Tensor, Tensor]]:
    """For each axis: the new size, the scale, and the new size before it was rounded."""
    extents = [T.as_tensor(size, "float32") for size in old]
    if wanted is None or wanted.is_empty:
        if scales is None:
            raise ValueError("either scales or sizes must be given")
        factors, half = [T.select(T.cast(scales, "float32"), 0, a) for a in range(len(old))], 0.0
    else:
        counts = T.read_sizes(wanted)
        factors = [T.divide(*pair) for pair in zip(counts, extents, strict=True)]
        if policy == "stretch":
            return [(n, f, T.as_tensor(n, "float32")) for n, f in zip(counts, factors, strict=True)]
        factors, half = [T.extreme(T.stack(factors, 0), policy == "not_smaller")] * len(old), 0.5

    def target(size: Size, extent: Tensor, factor: Tensor) -> tuple[Size, Tensor, Tensor]:
        length = T.multiply(extent, factor)
        if factor.array is not None and factor.array % 1 == 0:
            return size * int(factor.array), factor, length
        return T.read_size(T.cast(T.add(length, half), "int64")), factor, length

    return list(map(target, old, extents, factors))


@converts("Resize", "Upsample")
def resize(
    x: Tensor,
    roi: Tensor | None,
    scales: Tensor | None,
    wanted: Tensor | None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: _Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
    node: Node,
) -> Tensor:
    kind, is_early = (
        coordinate_transformation_mode,
        node.opset < 11 or node.proto.op_type == "Upsample",
    )
    if is_early:
        scales, kind = scales or roi, "asymmetric"
    listed = [x.axis(axis) for axis in axes or range(x.ndim)]
    old, dtype, crops = [x.shape[axis] for axis in listed], x.dtype, kind == "tf_crop_and_resize"
    outside = []
    for number, (count, scale, length) in enumerate(
        _targets(old, scales, wanted, keep_aspect_ratio_policy)
    ):
        axis, size = listed[number], old[number]
        is_kept = count == size and (wanted is not None or scale.array == 1)
        if is_kept and not crops and kind != "tf_half_pixel_for_nn":
            continue
        ends = (number, number + len(listed)) if crops else ()
        region = [
            T.select(T.cast(roi, "float32"), 0, end)
            if roi
            else T.constant(end >= len(listed), "float32")
            for end in ends
        ]
        places = _sources(kind, size, count, scale, length, region)
        if crops:
            outside.append(
                T.along(T.logical_or(T.less(places, 0), T.greater(places, size - 1)), axis, x.ndim)
            )
        if mode == "nearest":
            cells = _ROUNDINGS[nearest_mode](places)
            cells = (
                T.where(T.less(scale, 1), T.ceil(places), T.floor(places)) if is_early else cells
            )
            x = T.pick(x, _clamped(T.cast(cells, "int64"), size), axis)
            continue
        cells, weights = taps_around(
            places, mode, cubic_coeff_a, T.minimum(scale, 1) if antialias else None
        )
        weights = zero_outside((cells, weights), size)[1] if exclude_outside else weights
        if antialias or exclude_outside:
            weights = T.divide(weights, T.total(weights, [1], keep=True))
        x = _filtered(
            x, axis, (cells, T.cast(weights, "float64" if dtype.endswith("64") else "float32"))
        )
    for mask in outside:
        x = T.where(mask, extrapolation_value, x)
    if x.is_float and "float" not in dtype:
        raise NotImplementedError(f"interpolating {dtype} is not supported")
    return T.cast(x, dtype)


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
