"""Sequences and optionals within a graph, whose lengths are known at import."""

from typing import Any

from ... import tensors as T
from ...tensors import Tensor, sizes
from .registry import Setting, converts, only, table

table(
    {
        "ConcatFromSequence": lambda parts, *, axis, new_axis=0: (
            T.stack if new_axis else T.concat
        )(parts, axis),
        "Optional": lambda value, *, type=None: value,
        "OptionalHasElement": lambda value: T.constant(value is not None),
        "SequenceConstruct": lambda *parts: list(parts),
        "SequenceEmpty": lambda *, dtype=None: [],
        "SequenceLength": lambda parts: T.constant(len(parts), "int64"),
    }
)


@converts("OptionalGetElement")
def optional_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value


@converts("SequenceAt")
def sequence_at(parts: list[Tensor], position: Setting) -> Tensor:
    return parts[only(position)]


@converts("SequenceInsert")
def sequence_insert(parts: list[Tensor], part: Tensor, position: Setting) -> list[Tensor]:
    (place,) = position or [len(parts)]
    return [*parts[:place], part, *parts[place:]]


@converts("SequenceErase")
def sequence_erase(parts: list[Tensor], position: Setting) -> list[Tensor]:
    rest = list(parts)
    del rest[position[0] if position else -1]
    return rest


@converts("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is not None and split.ndim:
        return T.split(x, axis, T.read_sizes(split))
    size = sizes.static(x.shape[axis], "the length of a sequence")
    chunk = sizes.static(T.read_size(split or 1), "the length of a sequence")
    parts = T.split(x, axis, [min(chunk, size - first) for first in range(0, size, chunk)])
    return parts if split or keepdims else [T.squeeze(part, axis) for part in parts]
