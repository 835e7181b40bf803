"""Operators that only move elements."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, tirx

from ...topi.kernel import Expr
from . import sizes
from .compute import At, Elements, call, compute, empty, value_of
from .graph import current
from .sizes import Shape, Size
from .tensor import Tensor, constant, is_small, replaced

#: Bounds of a slice beyond this mean "to the end".
_TO_THE_END = 2**61


def remap(name: str, x: Tensor, shape: Shape, source: Callable[..., Any], *numbers: Size) -> Tensor:
    """The tensor that has, at `at`, the element of `x` at `source(at, *numbers)`.

    `source` must work on NumPy's integers as on TIR's, because known elements move at import.
    """
    is_fixed = sizes.is_static(*shape, *x.shape, *numbers) and 0 not in shape
    grows = not is_small(shape) and sizes.at_most(sizes.product(shape), x.size) != 1
    if x.known is not None and is_fixed and not grows:
        extents = [sizes.static(size, "") for size in shape]
        moved = x.known[tuple(source(np.indices(extents, sparse=True), *numbers))]
        return constant(np.broadcast_to(np.asarray(moved, x.known.dtype), extents), x.dtype)
    return compute(name, shape, x.dtype, lambda at, x, n: x(*source(at, *n)), x, numbers)


def require_shape(actual: Shape, expected: Shape, what: str) -> None:
    agrees = len(actual) == len(expected) and sizes.product(map(sizes.equal, actual, expected))
    problem = f"{what}: expected shape {sizes.blanks(expected)}, got {sizes.blanks(actual)}"
    current().require(agrees, problem, *expected, *actual)


def expect_shape(x: Tensor, shape: Shape, what: str = "an input") -> Tensor:
    """`x`, with its sizes checked against those of `shape` and renamed to them."""
    if x.shape == tuple(shape):
        return x
    require_shape(x.shape, shape, what)
    return remap("rename_sizes", x, shape, lambda at: at)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """A 0 is a size like any other, and there is no -1."""
    shape = tuple(shape)
    if shape == x.shape:
        return x
    graph = current()
    problem = f"cannot reshape {sizes.blanks(x.shape)} to the expected shape {sizes.blanks(shape)}"
    graph.require(sizes.equal(x.size, sizes.product(shape)), problem, *x.shape, *shape)
    if x.known is not None and sizes.is_static(*shape):
        return constant(x.known.reshape([sizes.static(size, "") for size in shape]), x.dtype)
    if 0 in shape or x.is_empty:
        return compute("nothing", shape, x.dtype, lambda _: tirx.const(0, x.dtype))
    view = relax.op.reshape(value_of(x), relax.ShapeExpr(graph.extents(shape)))
    return replace(graph.emit(view, shape, x.dtype), parts=(x,))


def reshape_inferring(x: Tensor, shape: Shape, inferred: Sequence[Size]) -> Tensor:
    """Each size for which the condition in `inferred` holds is whatever the others leave."""
    given = [sizes.select(flag, 1, size) for flag, size in zip(inferred, shape, strict=True)]
    others = sizes.product(given)
    rest = 0 if others == 0 else x.size // others
    return reshape(x, [*map(sizes.select, inferred, itertools.repeat(rest), shape)])


def flatten(x: Tensor, first: int = 0) -> Tensor:
    """Merges the axes from `first` on."""
    return reshape(x, [*x.shape[:first], sizes.product(x.shape[first:])])


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    shape, rank = list(x.shape), x.ndim + len(axes)
    if any(not -rank <= axis < rank for axis in axes):
        raise ValueError(f"the axes {list(axes)} are out of range for rank {rank}")
    for axis in sorted(axis % rank for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Tensor, *axes: int) -> Tensor:
    dropped = {x.axis(axis) for axis in axes}
    units = [1 if axis in dropped else size for axis, size in enumerate(x.shape)]
    kept = [size for axis, size in enumerate(x.shape) if axis not in dropped]
    return reshape(expect_shape(x, units, "a squeezed tensor"), kept)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of `rank`."""
    return reshape(vector, [vector.size, *[1] * (rank - 1 - axis % rank)])


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [x.axis(axis) for axis in order]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"{order} is not a permutation of {x.ndim} axes")
    if order == sorted(order):
        return x
    if x.known is not None:
        return constant(x.known.transpose(order), x.dtype)
    shape = [x.shape[axis] for axis in order]
    return call(lambda value: relax.op.permute_dims(value, order), shape, x.dtype, x)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != x.axis(source)]
    order.insert(x.axis(destination), source)
    return permute(x, order)


def broadcast_shape(*shapes: Shape) -> list[Size]:
    rank = max(map(len, shapes))
    padded = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
    return [sizes.broadcast(column) for column in zip(*padded, strict=True)]


def broadcast_steps(own: Shape, shape: Shape) -> list[Size]:
    """For each axis of `own`, 1 if it spans that of `shape`, and 0 if its one element repeats."""
    pairs = list(zip(own, shape[max(len(shape) - len(own), 0) :], strict=False))
    allowed = (sizes.either(sizes.equal(a, b), sizes.equal(a, 1)) for a, b in pairs if a != b)
    problem = f"cannot broadcast {sizes.blanks(own)} to the expected shape {sizes.blanks(shape)}"
    current().require(len(own) <= len(shape) and sizes.product(allowed), problem, *own, *shape)
    return [
        0 if a == 1 else 1 if sizes.equal(a, b) == 1 else 1 - sizes.equal(a, 1) for a, b in pairs
    ]


def stepped(at: At, *steps: Any) -> list[Any]:
    """Where an operand with these `broadcast_steps` has its element for `at`."""
    return [i * step for i, step in zip(at[len(at) - len(steps) :], steps, strict=True)]


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == tuple(shape):
        return x
    steps = broadcast_steps(x.shape, shape)
    if list(shape) == [*[1] * (len(shape) - x.ndim), *x.shape]:
        return reshape(x, shape)
    if not sizes.is_static(*steps) or (x.known is not None and is_small(shape)) or x.is_empty:
        return remap("stretch", x, shape, stepped, *steps)
    own = zip(steps, shape[len(shape) - x.ndim :], strict=True)
    x = expect_shape(x, [size if step == 1 else 1 for step, size in own])
    extents = relax.ShapeExpr(current().extents(shape))
    return call(lambda value: relax.op.broadcast_to(value, extents), shape, x.dtype, x)


def window(x: Tensor, ranges: Mapping[int, tuple[Size, Size, Size]]) -> Tensor:
    """On each given axis, take `(first, count, step)`, all of which must lie inside `x`."""
    whole = [(0, size, 1) for size in x.shape]
    taken = [ranges.get(axis, each) for axis, each in enumerate(whole)]
    if taken == whole:
        return x
    firsts, shape, steps = zip(*taken, strict=True)

    def source(at: At, *numbers: Any) -> list[Any]:
        return [numbers[a] + i * numbers[len(at) + a] for a, i in enumerate(at)]

    return remap("slice", x, shape, source, *firsts, *steps)


def narrow(x: Tensor, axis: int, first: Size, count: Size, step: int = 1) -> Tensor:
    """`window` along one axis, checked."""
    axis, last = x.axis(axis), first + (count - 1) * step
    inside = sizes.at_most(0, first) * sizes.less(last, x.shape[axis])
    problem = "positions {} to {} are not all within a size of {}"
    if sizes.never_negative(first) and sizes.at_most(last, x.shape[axis] - 1) == 1:
        inside = 1
    current().require(
        sizes.either(sizes.equal(count, 0), inside), problem, first, last, x.shape[axis]
    )
    return window(x, {axis: (first, count, step)})


def select(x: Tensor, axis: int, position: Size) -> Tensor:
    return squeeze(narrow(x, axis, sizes.wrapped(position, x.shape[axis]), 1), axis)


def slice_range(
    size: Size, start: Size | None, stop: Size | None, step: Size
) -> tuple[Size, Size, Size]:
    """The `(first, count, step)` of the slice `start:stop:step`, with its bounds clamped."""
    current().require(1 - sizes.equal(step, 0), "a step cannot be 0")
    step = sizes.clamp(step, -_TO_THE_END, _TO_THE_END)
    # Walking backwards starts at the last element at most, and may end just before the first.
    backwards = sizes.less(step, 0)

    def position(bound: Size, low: Size) -> Size:
        if isinstance(bound, int) and abs(bound) >= _TO_THE_END:
            return size - backwards if bound > 0 else sizes.minimum(low, size - backwards)
        if sizes.bounds(bound)[0] < -_TO_THE_END:
            bound = sizes.clamp(bound, -_TO_THE_END, _TO_THE_END)
        return sizes.clamp(sizes.wrapped(bound, size), low, size - backwards)

    first = position(0 if start is None else start, 0)
    end = position(_TO_THE_END if stop is None else stop, -backwards)
    return first, sizes.steps_between(first, end, step), step


def split(x: Tensor, axis: int, lengths: Shape) -> list[Tensor]:
    axis = x.axis(axis)
    require_shape([x.shape[axis]], [sizes.total(lengths)], "the axis to split")
    current().extents(lengths)  # none is negative
    firsts = itertools.accumulate(lengths, initial=0)
    return [window(x, {axis: (a, n, 1)}) for a, n in zip(firsts, lengths, strict=False)]


def flip(x: Tensor, *axes: int) -> Tensor:
    return window(x, {x.axis(axis): (x.shape[axis] - 1, x.shape[axis], -1) for axis in axes})


def roll(x: Tensor, axis: int, shift: Size) -> Tensor:
    axis = x.axis(axis)
    size = sizes.maximum(x.shape[axis], 1)

    def source(at: At, first: Any, size: Any) -> list[Any]:
        return replaced(at, axis, (at[axis] + first) % size)

    return remap("roll", x, x.shape, source, -shift % size, size)


def tile(x: Tensor, repeats: Shape) -> Tensor:
    x = reshape(x, [*[1] * (len(repeats) - x.ndim), *x.shape])
    pairs = list(zip(x.shape, repeats, strict=True))
    shape = [size * count for size, count in pairs]
    if all(1 in pair for pair in pairs):
        return broadcast_to(x, shape)

    def source(at: At, *extents: Any) -> list[Any]:
        return [i if n == 1 else i % size for i, size, n in zip(at, extents, repeats, strict=True)]

    return remap("tile", x, shape, source, *(sizes.maximum(size, 1) for size in x.shape))


def diagonal_starts(x: Tensor, offset: int, *axes: int) -> dict[int, int]:
    return dict(zip(map(x.axis, axes), (max(-offset, 0), max(offset, 0)), strict=True))


def diagonal(x: Tensor, offset: int, *axes: int) -> Tensor:
    """The diagonal of two axes becomes the last."""
    starts = diagonal_starts(x, offset, *axes)
    length = sizes.maximum(sizes.minimum(*(x.shape[a] - first for a, first in starts.items())), 0)

    def source(at: At) -> list[Any]:
        others = iter(at)
        return [at[-1] + starts[a] if a in starts else next(others) for a in range(x.ndim)]

    kept = [size for axis, size in enumerate(x.shape) if axis not in starts]
    return remap("diagonal", x, [*kept, length], source)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, axis = parts[0], parts[0].axis(axis)
    for part in parts:
        expected = replaced(first.shape, axis, *part.shape[axis : axis + 1])
        require_shape(part.shape, expected, "a part to concatenate")
        if part.dtype != first.dtype:
            raise TypeError(f"cannot concatenate {first.dtype} and {part.dtype}")
    shape = replaced(first.shape, axis, sizes.total(part.shape[axis] for part in parts))
    parts = [part for part in parts if part.shape[axis] != 0]
    if 0 in shape or len(parts) == 1:
        return empty(shape, first.dtype) if 0 in shape else parts[0]
    known = [part.known for part in parts if part.known is not None]
    if len(known) == len(parts):
        return constant(np.concatenate(known, axis), first.dtype)

    def element(at: At, parts: list[Elements], firsts: list[Expr]) -> Expr:
        if len(parts) == 1:
            return parts[0](*replaced(at, axis, at[axis] - firsts[0]))
        half = len(parts) // 2
        low, high = (element(at, parts[s], firsts[s]) for s in (slice(half), slice(half, None)))
        return tirx.if_then_else(at[axis] < firsts[half], low, high)

    firsts = list(itertools.accumulate((part.shape[axis] for part in parts[:-1]), initial=0))
    result = compute("concat", shape, first.dtype, element, parts, firsts)
    return replace(result, parts=tuple(parts)) if axis == 0 else result


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(part, axis) for part in parts], axis)
