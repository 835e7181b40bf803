"""Tensors made from numbers, shapes or chance."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from ... import tensors as T
from ...tensors import Tensor, sizes
from ..loading import element_type, read_tensor
from ..node import Node
from .registry import Setting, converts, table


@converts("Constant")
def constant(
    *,
    value: onnx.TensorProto | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Tensor:
    if value is not None:
        return T.constant(read_tensor(value))
    given = {"int64": (value_int, value_ints), "float32": (value_float, value_floats)}
    return next(
        T.constant(x, dtype) for dtype, pair in given.items() for x in pair if x is not None
    )


@converts("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: onnx.TensorProto | None = None) -> Tensor:
    fill = np.float32(0) if value is None else read_tensor(value).reshape(())
    return T.broadcast_to(T.constant(fill), T.read_sizes(shape))


@converts("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return T.from_sizes(x.shape[start:end])


converts("Size")(lambda x: T.as_tensor(x.size, "int64"))


@converts("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """The terms are computed in 64 bits, which is at least the `stash_type`."""
    first, stop, step = (T.reshape(x, []) for x in (start, limit, delta))
    T.require(T.not_equal(step, 0), "a step cannot be 0")
    if start.is_float:
        steps = T.ceil(T.divide(T.subtract(T.widen(stop), T.widen(first)), T.widen(step)))
        count = sizes.maximum(T.read_size(T.cast(steps, "int64")), 0)
        return T.arange(count, first, step, start.dtype)
    begin, end, stride = map(T.read_size, (first, stop, step))
    return T.arange(sizes.steps_between(begin, end, stride), begin, stride, start.dtype)


def _offsets(rows: T.Size, columns: T.Size) -> Tensor:
    """How far each cell of a matrix lies above its diagonal."""
    return T.subtract(T.arange(columns), T.unsqueeze(T.arange(rows), 1))


@converts("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    return T.cast(T.equal(_offsets(*x.shape), k), element_type(dtype) if dtype else x.dtype)


@converts("Trilu", "com.microsoft.Trilu")
def trilu(x: Tensor, k: Tensor | None, *, upper: int = 1) -> Tensor:
    compare = T.greater_equal if upper else T.less_equal
    return T.where(compare(_offsets(*x.shape[-2:]), T.reshape(k, []) if k else 0), x, 0)


@converts("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, node: Node
) -> Tensor:
    count, places = T.read_size(T.cast(depth, "int64")), T.cast(indices, "int64")
    if node.opset >= 11:
        places = T.where(T.less(places, 0), T.add(places, count), places)
    places = T.unsqueeze(places, axis)
    is_on = T.equal(places, T.along(T.arange(count), axis, places.ndim))
    return T.where(is_on, T.select(values, 0, 1), T.select(values, 0, 0))


def _normal(shape: T.Shape, dtype: str, seed: float | None, mean: float, scale: float) -> Tensor:
    return T.cast(T.add(T.scaled(T.normal(shape, T.widened(dtype), seed), scale), mean), dtype)


def _uniform(shape: T.Shape, dtype: str, seed: float | None, low: float, high: float) -> Tensor:
    values = T.add(T.scaled(T.uniform(shape, dtype, seed), high - low), low)
    return T.where(T.less(values, high), values, low)  # rounding may reach the open end


def _like(draw: Callable[..., Tensor], x: Tensor, dtype: int | None, *arguments: Any) -> Tensor:
    return draw(x.shape, element_type(dtype) if dtype else x.dtype, *arguments)


table(
    {
        "RandomNormal": lambda *, shape, dtype=1, seed=None, mean=0.0, scale=1.0: _normal(
            shape, element_type(dtype), seed, mean, scale
        ),
        "RandomUniform": lambda *, shape, dtype=1, seed=None, low=0.0, high=1.0: _uniform(
            shape, element_type(dtype), seed, low, high
        ),
        "RandomNormalLike": lambda x, *, dtype=None, seed=None, mean=0.0, scale=1.0: _like(
            _normal, x, dtype, seed, mean, scale
        ),
        "RandomUniformLike": lambda x, *, dtype=None, seed=None, low=0.0, high=1.0: _like(
            _uniform, x, dtype, seed, low, high
        ),
    }
)


@converts("Bernoulli")
def bernoulli(chance: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    """The standard's function body gives 1 with the opposite chance."""
    wide = T.widen(chance)
    drawn = T.less(T.uniform(chance.shape, wide.dtype, seed), wide)
    return T.cast(drawn, element_type(dtype) if dtype else chance.dtype)


@converts("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | None,
    training_mode: Setting,
    *,
    seed: int = 0,
    is_test: int = 1,
    node: Node,
) -> tuple[Tensor, Tensor]:
    """Outside training, which is refused, `ratio` and `seed` have no effect."""
    if (training_mode and training_mode[0]) or not is_test:
        raise NotImplementedError("training is not supported")
    return x, T.full(x.shape, 1, "bool" if node.opset >= 10 else x.dtype)
