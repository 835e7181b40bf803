"""Tensors as functions from a position to a TIR expression, so that producers can be fused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx

from .kernel import Array, Expr, constant, index, product, same

Shape = Sequence[Expr]


@dataclass(frozen=True, eq=False)
class Run:
    """A flat position within some neighbouring axes."""

    flat: Expr
    extents: Shape

    @cached_property
    def coordinates(self) -> list[tirx.Expr]:
        result = []
        for axis, extent in enumerate(self.extents):
            coordinate = _divided(index(self.flat), product(self.extents[axis + 1 :]))[0]
            if constant(extent) == 1:
                coordinate = index(0)
            elif constant(product(self.extents[:axis])) != 1:
                coordinate = _divided(coordinate, _nonzero(extent))[1]
            result.append(coordinate)
        return result


def _divided(position: Expr, extent: Expr) -> tuple[Expr, Expr]:
    if constant(extent) is not None:
        return position // extent, position % extent
    # TVM may hoist a division out of the loop that an extent of 0 would have skipped.
    extent = tirx.max(extent, 1)
    return tirx.truncdiv(position, extent), tirx.truncmod(position, extent)


def _nonzero(extent: Expr) -> Expr:
    return index(1 if constant(extent) == 0 else extent)


class Position:
    """A place in a tensor. Axes stay merged in runs, so a contiguous read never divides."""

    def __init__(self, *runs: Run) -> None:
        # Nothing reads an empty tensor, but building the read must not divide by zero.
        self.runs = [Run(run.flat, [_nonzero(e) for e in run.extents]) for run in runs]

    @property
    def flat(self) -> Expr:
        result = index(0)
        for run in self.runs:
            result = result * product(run.extents) + run.flat
        return result

    @property
    def coordinates(self) -> list[Expr]:
        return [coordinate for run in self.runs for coordinate in run.coordinates]

    def moved(self, coordinates: Sequence[Expr], shape: Shape) -> "Position":
        """The position at `coordinates` of another tensor, keeping the runs that survive."""
        runs: list[Run] = []
        axis = 0
        while axis < len(shape):
            survivors = (run for run in self.runs if _leads(run, coordinates[axis:], shape[axis:]))
            runs.append(next(survivors, Run(index(coordinates[axis]), [shape[axis]])))
            axis += len(runs[-1].extents)
        return Position(*runs)

    def reshaped(self, shape: Shape) -> "Position":
        """The same element, in a tensor of another shape with as many elements."""
        runs: list[Run] = []
        pending: list[Run] = []
        remaining = list(shape)
        for run in self.runs:
            pending.append(run)
            size = product([extent for each in pending for extent in each.extents])
            for taken in range(len(remaining) + 1):
                if same(product(remaining[:taken]), size):
                    runs.append(Run(Position(*pending).flat, remaining[:taken]))
                    pending, remaining = [], remaining[taken:]
                    break
        return Position(*runs, Run(Position(*pending).flat, remaining))


def _leads(run: Run, coordinates: Sequence[Expr], shape: Shape) -> bool:
    return 1 < len(run.extents) <= len(shape) and all(
        own.same_as(other) and same(extent, other_extent)
        for own, other, extent, other_extent in zip(
            run.coordinates, coordinates, run.extents, shape, strict=False
        )
    )


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that a kernel can read, whether it is stored or computed on the way."""

    shape: Shape
    dtype: str
    read: Callable[[Position], Expr]

    @staticmethod
    def stored(array: Array) -> "Operand":
        shape = [index(extent) for extent in array.buffer.ty.shape]
        return Operand(shape, array.dtype, lambda position: array[position.flat])

    def read_flat(self, flat: Expr) -> Expr:
        return self.read(Position(Run(flat, self.shape)))

    def broadcast_to(self, shape: Shape) -> "Operand":
        """Repeat along the axes whose extent is the constant 1."""

        def read(position: Position) -> Expr:
            coordinates = [
                index(0) if constant(extent) == 1 else coordinate
                for coordinate, extent in zip(position.coordinates, self.shape, strict=True)
            ]
            return self.read(position.moved(coordinates, self.shape))

        return Operand(shape, self.dtype, read)

    def reshaped(self, shape: Shape) -> "Operand":
        return Operand(shape, self.dtype, lambda at: self.read(at.reshaped(self.shape)))
