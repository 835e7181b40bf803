"""Resize and Upsample, one axis at a time."""

from collections.abc import Callable, Sequence
from typing import Literal

from tvm import te, tirx

from ... import tensors as T
from ...tensors import Size, Tensor, sizes
from ..node import Node
from .layers import Ints
from .registry import converts
from .sampling import Taps, clamped, taps_around, weighted, zero_outside


def _filtered(x: Tensor, axis: int, taps: Taps) -> Tensor:
    def element(at: T.At, x: T.Elements, cells: T.Elements, weights: T.Elements) -> tirx.Expr:
        (k,) = T.over(cells.shape[1:])
        value = x(*T.replaced(at, axis, cells(at[axis], k.var)))
        return te.sum(weighted(weights(at[axis], k.var), value), axis=k)

    shape = T.replaced(x.shape, axis, taps[0].shape[0])
    return T.compute(
        "resize", shape, taps[1].dtype, element, x, clamped(taps[0], x.shape[axis]), taps[1]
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
            x = T.pick(x, clamped(T.cast(cells, "int64"), size), axis)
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
