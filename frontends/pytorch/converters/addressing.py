"""Which elements an index list or a strided view names; shared by reads and writes."""

from collections.abc import Sequence

from tvm import tirx

from ... import tensors as T
from ...tensors import Shape, Size, Tensor
from ..examples import memory_order, owner_of
from .registry import Call


def is_mask(index: Tensor) -> bool:
    return index.dtype in ("bool", "uint8")


def coordinates(x: Tensor, indices: Sequence[Tensor | None]) -> T.Coordinates:
    by_axis: dict[int, Tensor] = {}
    axis = 0
    for index in indices:
        if index is not None and is_mask(index):
            covered = x.shape[axis : axis + index.ndim]
            T.require_shape(index.shape, covered, "a mask")
            by_axis.update(enumerate(T.unravel(T.flat_nonzero(index), covered), axis))
            axis += len(covered)
        else:
            by_axis.update({} if index is None else {axis: index})
            axis += 1
    return T.Coordinates(x, by_axis)


class Storage:
    """The memory in which eager PyTorch holds a call's first argument, for operators on strides."""

    def __init__(self, g: Call) -> None:
        self._translate, self._view = g.numbers.translate, g.node.args[0].meta["val"]
        node = owner_of(g.node.args[0])
        owner = node.meta["val"]
        order = memory_order(owner)
        if not owner.permute(order).is_contiguous():
            raise NotImplementedError("a tensor with gaps in its storage is not supported")
        self._origin = self._translate(owner.storage_offset())
        self.elements = T.flatten(T.permute(g.value_of(node), order))

    def positions(self, shape: Shape, strides: Shape, offset: Size | None = None) -> Tensor:
        """The place in `elements` of each element of a strided view."""

        def position(at: T.At, first: tirx.Expr, strides: list[tirx.Expr]) -> tirx.Expr:
            return sum((i * stride for i, stride in zip(at, strides, strict=True)), first)

        if offset is None:
            offset = self._translate(self._view.storage_offset())
        return T.compute("strided", shape, "int64", position, offset - self._origin, strides)

    def own_positions(self) -> Tensor:
        shape, strides = (
            [*map(self._translate, x)] for x in (self._view.shape, self._view.stride())
        )
        return self.positions(shape, strides)
