"""Operators on boxes."""

import math
from collections.abc import Sequence
from typing import Literal

from tvm import tirx

from ... import tensors as T
from ...tensors import Size, Tensor, sizes
from ...tensors.scalars import like
from ..node import Node
from .registry import converts
from .sampling import Taps, sample, taps_around, terms


def _overlap(*corners: tirx.Expr) -> tirx.Expr:
    """The intersection over the union of two boxes, each as its low and then its high corner."""
    a, b, zero = corners[:4], corners[4:], like(corners[0], 0)
    sides = [tirx.max(tirx.min(a[i + 2], b[i + 2]) - tirx.max(a[i], b[i]), zero) for i in (0, 1)]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    shared = sides[0] * sides[1]
    return tirx.Select(zero < shared, shared / (areas[0] + areas[1] - shared), zero)


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None,
    iou_threshold: Tensor | None,
    score_threshold: Tensor | None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    """Each step of a loop keeps the best remaining box of every image and class."""
    (batch, classes, count), most = scores.shape, T.reshape(limit, []) if limit else 0
    first, second = T.split(T.expect_shape(boxes, [batch, count, 4], "the boxes"), 2, [2, 2])
    if center_point_box:
        first, second = (T.add(first, T.multiply(second, half)) for half in (-0.5, 0.5))
    corners = T.concat([T.minimum(first, second), T.maximum(first, second)], 2)

    is_candidate = (
        T.greater(scores, T.reshape(score_threshold, []))
        if score_threshold
        else T.logical_not(T.is_nan(scores))
    )
    found = T.total(T.cast(is_candidate, "int64"), [2], keep=True)
    # The sorted lists end at the longest run of candidates, and have one spare place.
    width = sizes.clamp(T.read_size(T.extreme(found, True)), 0, count)
    order = T.window(
        T.argsort(T.where(is_candidate, scores, -math.inf), 2, True), {2: (0, width, 1)}
    )
    images = T.along(T.arange(batch, 0, count), 0, 3)
    flat = T.reshape(corners, [batch * count, 4])
    sides = [
        T.pad(
            T.pick(T.select(flat, 1, side), T.add(order, images)),
            {2: (0, 1)},
            T.constant(0, flat.dtype),
        )
        for side in range(4)
    ]
    places = T.arange(width + 1)
    threshold = T.reshape(iou_threshold, []) if iou_threshold else 0

    def keep_best(_: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        waiting, kept = state
        best = T.extreme(T.where(waiting, places, width), False, [2], keep=True)
        chosen = [T.pick_elements(side, best, 2) for side in sides]
        clashes = T.greater(
            T.pointwise("overlap", flat.dtype, _overlap, *sides, *chosen), threshold
        )
        is_best = T.equal(places, best)
        waiting = T.logical_and(waiting, T.logical_not(T.logical_or(is_best, clashes)))
        return T.any_of(waiting), [waiting, T.logical_or(kept, is_best)], []

    start = [T.less(places, found), T.full([batch, classes, width + 1], False, "bool")]
    (_, kept), _ = T.loop(most, T.any_of(start[0]), start, keep_best, stacks=False)
    survivors = T.flat_nonzero(T.window(kept, {2: (0, width, 1)}))
    image, category, _ = T.unravel(survivors, order.shape)
    return T.stack([image, category, T.pick(T.flatten(order), survivors)], 1)


@converts("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    is_centred = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    count, bins = rois.shape[0], [output_height, output_width]
    corners = T.subtract(T.multiply(T.widen(rois), spatial_scale), 0.5 * is_centred)
    images = T.take(T.arange(x.shape[0]), T.expect_shape(batch_indices, [count]), wrap=False)
    used = []

    def taps_along(axis: int) -> Taps:
        size = x.shape[2 + axis]
        start, end = (
            T.along(T.select(corners, 1, column), 0, 4) for column in (1 - axis, 3 - axis)
        )
        length = T.subtract(end, start)
        pitch = T.divide(length if is_centred else T.maximum(length, 1), bins[axis])
        samples = (
            T.full(pitch.shape, sampling_ratio, pitch.dtype)
            if sampling_ratio > 0
            else T.ceil(pitch)
        )
        most: Size = sampling_ratio or sizes.maximum(
            T.read_size(T.extreme(T.cast(samples, "int64"), True)), 1
        )
        steps = T.arange(most, dtype=pitch.dtype)
        within = T.add(
            T.along(T.arange(bins[axis], dtype=pitch.dtype), 1 + axis, 4),
            T.divide(T.add(steps, 0.5), samples),
        )
        places = T.add(start, T.multiply(within, pitch))
        cells, weights = taps_around(T.clamp(places, 0, size - 1), "linear")
        is_used = T.less(steps, samples)
        counts = T.logical_and(
            is_used, T.logical_and(T.greater_equal(places, -1), T.less_equal(places, size))
        )
        weights = T.divide(weights, T.unsqueeze(samples, -1)) if mode == "avg" else weights
        parts = cells, T.where(T.unsqueeze(counts, -1), weights, 0), T.unsqueeze(is_used, -1)
        cells, weights, is_used = (
            T.reshape(
                T.broadcast_to(each, [count, *bins, most, 2]), [count, math.prod(bins), 2 * most]
            )
            for each in parts
        )
        used.append(T.unsqueeze(is_used, 1, -1 - axis))
        return cells, weights

    taps = [taps_along(0), taps_along(1)]
    if mode == "avg":
        result = sample(x, images, taps)
    else:  # of the weighted pixels, as the standard has it
        result = T.extreme(
            T.where(T.logical_and(*used), terms(x, images, taps), -math.inf), True, [3, 4]
        )
        result = T.where(T.any_of(T.logical_and(*used), [3, 4]), result, 0)
    return T.cast(T.reshape(result, [count, x.shape[1], *bins]), x.dtype)


@converts("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    scaled = T.multiply(T.widen(rois), spatial_scale)
    corners = T.trunc(T.add(scaled, T.copysign(0.5, scaled)))
    result, is_filled = (
        T.take(x, T.cast(T.select(rois, 1, 0), "int64"), wrap=False),
        T.constant(True),
    )
    for axis, bins in zip((2, 3), pooled_shape, strict=True):
        start, end = (
            T.along(T.select(corners, 1, column), 0, 5) for column in (4 - axis, 6 - axis)
        )
        pitch = T.divide(T.maximum(T.add(T.subtract(end, start), 1), 1), bins)
        steps = T.along(T.arange(bins, dtype=pitch.dtype), axis, 5)
        low = T.add(T.floor(T.multiply(steps, pitch)), start)
        high = T.add(T.ceil(T.multiply(T.add(steps, 1), pitch)), start)
        cells = T.along(T.arange(x.shape[axis], dtype=pitch.dtype), axis + 1, 5)
        inside = T.logical_and(T.greater_equal(cells, low), T.less(cells, high))
        result = T.extreme(T.where(inside, T.unsqueeze(result, axis), -math.inf), True, [axis + 1])
        is_filled = T.logical_and(is_filled, T.any_of(inside, [axis + 1]))
    return T.where(is_filled, result, 0)
