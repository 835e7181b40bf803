"""Reads at run-time indices."""

from typing import Any

from ... import tensors as T
from ...tensors import Tensor
from . import addressing
from .registry import Call, at_least_1d, converts, table

table(
    {
        "embedding": lambda g, weight, index, *_: T.take(weight, index, wrap=False),
        "take": lambda g, x, index: T.take(T.flatten(x), index),
        "index_select": lambda g, x, dim, index: T.reshape(
            T.take(at_least_1d(x), T.flatten(index), dim, wrap=False), g.shape
        ),
        "gather": lambda g, x, dim, index, *_: T.reshape(
            T.gather_elements(at_least_1d(x), at_least_1d(index), dim, wrap=False), index.shape
        ),
        "index.Tensor _unsafe_index.Tensor": lambda g, x, indices: addressing.coordinates(
            x, indices
        ).gather(),
    }
)


@converts("as_strided", "as_strided_copy")
def as_strided(g: Call, _x: Tensor, *layout: Any) -> Tensor:
    storage = addressing.Storage(g)
    return T.take(storage.elements, storage.positions(*layout), wrap=False)
