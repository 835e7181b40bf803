"""Operators that rearrange tensors."""

import itertools
from typing import Literal

from ... import tensors as T
from ...tensors import Size, Tensor, sizes
from ..node import Node
from .registry import Setting, converts, table

table(
    {
        "Concat": lambda *parts, axis=1: T.concat(parts, axis),
        "Identity": lambda x: x,
        "Transpose": lambda x, *, perm=None: T.permute(x, perm or range(x.ndim)[::-1]),
    }
)


@converts("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = T.read_sizes(shape)
    # A size that comes from shapes is meant as that size, even when it happens to be 0 or -1.
    is_code = [sizes.is_static(size) or sizes.may_be_any(size) for size in wanted]
    inferred = [
        sizes.equal(size, -1) if code else 0 for size, code in zip(wanted, is_code, strict=True)
    ]
    T.require(sizes.at_most(sizes.total(inferred), 1), "only one size may be -1")
    for axis, size in enumerate(wanted[: x.ndim]):
        if is_code[axis] and not allowzero:
            wanted[axis] = sizes.select(sizes.equal(size, 0), x.shape[axis], size)
    return T.reshape_inferring(x, wanted, inferred)


@converts("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return T.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@converts("Squeeze")
def squeeze(x: Tensor, axes: Setting) -> Tensor:
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in (size for size in x.shape if size != 1):
            T.require(
                1 - sizes.equal(size, 1), "without axes, a dynamic size of 1 cannot be dropped"
            )
    return T.squeeze(x, *axes)


@converts("Unsqueeze")
def unsqueeze(x: Tensor, axes: Setting) -> Tensor:
    return T.unsqueeze(x, *axes or ())


@converts("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    wanted = T.read_sizes(shape)
    T.current().extents(wanted)  # none is negative
    result = T.broadcast_shape(x.shape, wanted)
    T.broadcast_steps(wanted, result)
    return T.broadcast_to(x, result)


@converts("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return T.tile(x, T.read_sizes(repeats))


@converts("Slice")
def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Setting, steps: Tensor | None) -> Tensor:
    firsts, stops = T.read_sizes(starts), T.read_sizes(ends)
    strides = T.read_sizes(steps) if steps else [1] * len(firsts)
    listed = map(x.axis, range(len(firsts)) if axes is None else axes)
    bounds = zip(listed, firsts, stops, strides, strict=True)
    return T.window(x, {axis: T.slice_range(x.shape[axis], *rest) for axis, *rest in bounds})


@converts("Split")
def split(
    x: Tensor, split: Tensor | None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> tuple[Tensor, ...]:
    if split is not None:
        return tuple(T.split(x, axis, T.read_sizes(split)))
    size, count = x.shape[x.axis(axis)], num_outputs or len(node.proto.output)
    chunk = (size + count - 1) // count
    edges: list[Size] = [sizes.minimum(chunk * number, size) for number in range(count)]
    return tuple(T.split(x, axis, [b - a for a, b in itertools.pairwise([*edges, size])]))


@converts("Pad")
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None,
    axes: Setting,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    widths = T.read_sizes(pads)
    listed = range(x.ndim) if axes is None else axes
    pairs = zip(widths[: len(listed)], widths[len(listed) :], strict=True)
    fill = T.as_tensor(value if value and not value.is_empty else 0, x.dtype)
    return T.pad(x, dict(zip(listed, pairs, strict=True)), fill if mode == "constant" else mode)


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, [blocksize, blocksize]
    parts, order = (
        ([*block, depth], [3, 4, 1, 5, 2]) if mode == "DCR" else ([depth, *block], [1, 4, 2, 5, 3])
    )
    cells = T.permute(T.reshape(x, [batch, *parts, height, width]), [0, *order])
    return T.reshape(cells, [batch, depth, height * blocksize, width * blocksize])


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels = x.shape[:2]
    height, width = (size // blocksize for size in x.shape[2:])
    cells = T.reshape(x, [batch, channels, height, blocksize, width, blocksize])
    cells = T.permute(cells, [0, *([3, 5, 1] if mode == "DCR" else [1, 3, 5]), 2, 4])
    return T.reshape(cells, [batch, channels * blocksize**2, height, width])


@converts("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    steps = T.along(T.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = T.along(T.cast(lengths, "int64"), batch_axis, x.ndim)
    source = T.where(T.less(steps, ends), T.subtract(T.subtract(ends, 1), steps), steps)
    return T.gather_elements(x, T.broadcast_to(source, x.shape), time_axis)
