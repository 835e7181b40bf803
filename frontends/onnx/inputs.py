"""The graph's inputs, with the caller's shapes and types applied."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ..tensors.sizes import Shape, Size, symbol
from .loading import declared_shape, element_type

Dim = int | str | None
ShapeOverrides = Mapping[str, Sequence[Dim]]


def declare_inputs(
    graph: onnx.GraphProto, shapes: ShapeOverrides, dtype: str | Mapping[str, str]
) -> dict[str, tuple[Shape, str]]:
    """The shape and type of each input that has no initializer, by its name in the graph."""
    initialized = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in initialized}
    dtypes, default_dtype = (dtype, "float32") if isinstance(dtype, Mapping) else ({}, dtype)
    for name in (*shapes, *dtypes):
        if name not in inputs:
            raise ValueError(f"the model has no input {name!r}; its inputs are {list(inputs)}")

    dims = _input_dims(inputs, shapes)
    symbols: dict[str | tuple[str, int], Size] = {}

    def size(name: str, axis: int, dim: Dim) -> Size:
        if isinstance(dim, int):
            return dim
        key = dim or (name, axis)
        if key not in symbols:
            # The name reaches generated source; the prefix keeps it from being a keyword there.
            symbols[key] = symbol(f"n_{dim or f'{name}_{axis}'}")
        return symbols[key]

    declared: dict[str, tuple[Shape, str]] = {}
    for name, value in inputs.items():
        code = value.type.tensor_type.elem_type
        element = dtypes.get(name) or (element_type(code) if code else default_dtype)
        shape = [size(name, axis, dim) for axis, dim in enumerate(dims[name])]
        declared[name] = shape, np.dtype(element).name
    return declared


def _input_dims(
    inputs: Mapping[str, onnx.ValueInfoProto], overrides: ShapeOverrides
) -> dict[str, list[Dim]]:
    declared = {}
    for name, value in inputs.items():
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            raise TypeError(f"input {name!r} is a {value.type.WhichOneof('value')}, not a tensor")
        declared[name] = declared_shape(value)

    dims = {name: _override(name, declared[name], shape) for name, shape in overrides.items()}
    # Fixing or renaming a named size in one input does so in the others.
    renamed = {
        old: new
        for name, shape in dims.items()
        for old, new in zip(declared[name] or [], shape, strict=False)
        if isinstance(old, str)
    }
    for name, shape in declared.items():
        if name in dims:
            continue
        if shape is None:
            raise ValueError(f"input {name!r} has no declared rank: give its shape")
        dims[name] = [renamed.get(dim, dim) if isinstance(dim, str) else dim for dim in shape]
    return dims


def _override(name: str, declared: list[Dim] | None, shape: Sequence[Dim]) -> list[Dim]:
    if declared is not None and len(declared) != len(shape):
        raise ValueError(f"input {name!r} has rank {len(declared)}, but was given {list(shape)}")
    dims: list[Dim] = []
    for old, new in zip(declared or [None] * len(shape), shape, strict=True):
        if new is None or new == -1:
            dims.append(old if isinstance(old, str) else None)
        elif isinstance(new, str):
            dims.append(new)
        elif new < 0:
            raise ValueError(f"input {name!r} was given the negative size {new}")
        else:
            dims.append(int(new))
    return dims
