"""Operators that only move elements."""

from collections.abc import Sequence
from typing import Any

from ... import tensors as T
from ...tensors import Operand, Size, Tensor, sizes
from .registry import Call, at_least_1d, converts, table

table(
    {
        "alias clone detach lift_fresh_copy _local_scalar_dense item": lambda g, x, *_: x,
        "_to_copy prims.convert_element_type": lambda g, x, *_: T.convert(x, g.dtype),
        "view _unsafe_view view_copy": lambda g, x, _shape: T.reshape(x, g.shape),
        "view.dtype": lambda g, x, _dtype: T.reinterpret(x, g.dtype),
        "unsqueeze": lambda g, x, dim: T.unsqueeze(x, dim),
        "expand": lambda g, x, *_: T.broadcast_to(x, g.shape),
        "copy copy_": lambda g, x, source, *_: assigned(source, x.shape, g.dtype),
        "permute permute_copy": lambda g, x, dims: T.permute(x, dims),
        "select.int": lambda g, x, dim, index: T.select(x, dim, index),
        "split_with_sizes": lambda g, x, lengths, dim: T.split(x, dim, lengths),
        "diagonal": lambda g, x, offset, *dims: T.diagonal(x, offset, *dims),
        "narrow_copy": lambda g, x, dim, first, count: T.narrow(
            x, dim, sizes.wrapped(first, x.shape[dim]), count
        ),
        "unbind_copy.int": lambda g, x, dim: [
            T.select(x, dim, n) for n in range(len(g.node.meta["val"]))
        ],
        "repeat": lambda g, x, repeats: T.tile(x, repeats),
        "flip": lambda g, x, dims: T.flip(x, *dims) if x.ndim else x,
    }
)


def assigned(source: Operand, shape: T.Shape, dtype: str) -> Tensor:
    """Broadcast as an assignment does: surplus leading dimensions of 1 are dropped."""
    if isinstance(source, Tensor):
        source = T.convert(T.squeeze(source, *range(source.ndim - len(shape))), dtype)
    return T.full(shape, source, dtype)


@converts("squeeze.dim", "squeeze.dims")
def squeeze(g: Call, x: Tensor, dims: int | Sequence[int]) -> Tensor:
    """The rank of the result was fixed by the sizes at export."""
    exported = g.node.args[0].meta["val"].shape
    named = (
        {x.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims)} if x.ndim else set()
    )
    dropped = [a for a in named if isinstance(exported[a], int) and exported[a] == 1]
    for axis in named.difference(dropped):
        T.require(
            1 - sizes.equal(x.shape[axis], 1), "the model was exported for a size other than 1"
        )
    return T.squeeze(x, *dropped)


@converts("slice.Tensor")
def slice_along(g: Call, x: Tensor, dim: int, *bounds: Any) -> Tensor:
    first, count, step = T.slice_range(x.shape[dim], *bounds)
    if not g.numbers.unknown(g.example.shape[dim]):  # PyTorch's formula is the simpler one
        simpler = g.numbers.extent(g.example.shape[dim])
        T.require(sizes.equal(count, simpler), "expected a length of {}, got {}", simpler, count)
        count = simpler
    return T.window(x, {x.axis(dim): (first, count, step)})


@converts("roll")
def roll(g: Call, x: Tensor, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    rolled = at_least_1d(x) if dims else T.flatten(x)
    for dim, shift in zip(dims or [0], shifts, strict=True):
        rolled = T.roll(rolled, dim, shift)
    return T.reshape(rolled, x.shape)


@converts("cat")
def cat(g: Call, tensors: Sequence[Tensor], dim: int) -> Tensor:
    """An empty vector may stand among parts of any rank."""
    return T.concat([T.convert(x, g.dtype) for x in tensors if x.shape != (0,)], dim)


def _padding(fill: str | None) -> Any:
    def convert(g: Call, x: Tensor, widths: Sequence[Size], value: Operand = 0) -> Tensor:
        """`widths` pairs up from the last dimension backwards."""
        pairs = {-1 - n: pair for n, pair in enumerate(zip(widths[::2], widths[1::2], strict=True))}
        return T.pad(x, pairs, fill or T.as_tensor(value, g.dtype))

    return convert


converts("constant_pad_nd")(_padding(None))
converts(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(_padding("edge"))
