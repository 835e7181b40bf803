"""Scatters, gathers, and operators that find elements."""

from typing import Literal

from ... import tensors as T
from ...tensors import Tensor, sizes
from ..node import Node
from ..torch_records import is_from_torch, recover_scatter
from .registry import converts, table

_REDUCTIONS = ("none", "add", "mul", "min", "max", "mean")


def _reduction(name: str) -> str:
    if name not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}; got {name!r}")
    return "update" if name == "none" else name


@converts("Scatter", "ScatterElements")
def scatter_elements(
    _data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
    node: Node,
) -> Tensor:
    data, reduction, include_self = recover_scatter(node, _reduction(reduction))
    if is_from_torch(node) and indices.ndim == updates.ndim:
        common = map(sizes.minimum, indices.shape, updates.shape)
        updates = T.window(updates, {a: (0, size, 1) for a, size in enumerate(common)})
    return T.scatter_elements(data, indices, updates, axis, reduction, include_self)


@converts("ScatterND")
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    return T.scatter_nd(data, indices, updates, 0, _reduction(reduction))


@converts("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = cache.axis(axis)
    if axis == 0:
        raise ValueError("axis cannot be 0, the batch axis")
    written = T.replaced(cache.shape, axis, *update.shape[axis : axis + 1])
    positions = T.along(T.arange(written[axis]), axis, cache.ndim)
    if starts is not None:
        starts = T.expect_shape(T.cast(starts, "int64"), cache.shape[:1], "write_indices")
        positions = T.add(positions, T.along(starts, 0, cache.ndim))
    if mode == "circular":
        positions = T.remainder(positions, sizes.maximum(cache.shape[axis], 1))
    return T.scatter_elements(cache, T.broadcast_to(positions, written), update, axis, wrap=False)


@converts("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    entries = [*data.shape[:batch_dims], *indices.shape[batch_dims:-1]]
    tuples = T.expect_shape(indices, [*entries, *indices.shape[-1:]], "indices of GatherND")
    batches = (T.along(T.arange(entries[a]), a, tuples.ndim) for a in range(batch_dims))
    columns = [T.full([*entries, 1], each, tuples.dtype) for each in batches]
    return T.gather_nd(data, T.concat([*columns, tuples], -1))


@converts("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return T.take(T.flatten(x) if axis is None else x, T.flat_nonzero(condition), axis or 0)


@converts("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    found = T.unique(x, axis)
    if sorted:
        return tuple(found)
    order = T.argsort(found.first, 0)
    inverse = T.pick(T.argsort(order, 0), found.inverse)
    return (
        T.pick(found.values, order, axis or 0),
        T.pick(found.first, order),
        inverse,
        T.pick(found.counts, order),
    )


table(
    {
        "Gather": lambda x, indices, *, axis=0: T.take(x, indices, axis),
        "GatherElements": lambda x, indices, *, axis=0: T.gather_elements(x, indices, axis),
        "NonZero": lambda x: T.nonzero(x, axis=0),
        # Any order is right without `sorted`.
        "TopK": lambda x, k, *, axis=-1, largest=1, sorted=1: tuple(
            T.top(x, axis, T.read_size(k), bool(largest))
        ),
    }
)
