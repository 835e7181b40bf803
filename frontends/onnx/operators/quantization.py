"""Operators on quantized tensors."""

from typing import Any

import numpy as np

from ... import tensors as T
from ...tensors import Tensor
from ..loading import element_type
from .layers import convolved
from .registry import converts


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point for the whole of `x`, for each slice, or for each block."""
    if block_size:
        return T.pick(parameter, T.floor_divide(T.arange(x.shape[axis]), block_size), axis)
    return (
        T.reshape(parameter, [])
        if parameter.size == 1
        else T.along(parameter, x.axis(axis), x.ndim)
    )


def _saturated(x: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    if dtype not in ("int8", "uint8", "int16", "uint16", "int32"):
        raise NotImplementedError(f"quantizing to {dtype} is not supported")
    whole = T.rint(T.cast(x, "float64" if dtype == "int32" else T.widened(x.dtype)))
    whole = T.add(whole, T.cast(zero, whole.dtype)) if zero else whole
    return T.cast(T.clamp(whole, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero else element_type(output_dtype) if output_dtype else "uint8"
    working = element_type(precision) if precision else scale.dtype
    working = working if "float" in working else "float64"
    steps = T.divide(T.cast(x, working), _spread(T.cast(scale, working), x, axis, block_size))
    if dtype in T.FLOAT8_TYPES:
        offset = zero and _spread(T.convert(zero, working), x, axis, block_size)
        return T.convert(T.add(steps, offset) if offset else steps, dtype, bool(saturate))
    return _saturated(steps, zero and _spread(zero, x, axis, block_size), dtype)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    def spread(parameter: Tensor) -> Tensor:
        return _spread(T.convert(parameter, "float32"), x, axis, block_size)

    steps = T.convert(x, "float32")
    steps = T.subtract(steps, spread(zero)) if zero else steps
    return T.cast(
        T.multiply(steps, spread(scale)),
        element_type(output_dtype) if output_dtype else scale.dtype,
    )


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """`x` less its zero point, in int32. A vector of zero points runs along `axis`."""
    if x.is_float:
        raise NotImplementedError(f"products of {x.dtype} are not supported")
    wide = T.cast(x, "int32")
    return wide if zero is None else T.subtract(wide, _aligned(T.cast(zero, "int32"), axis, x.ndim))


def _aligned(parameter: Tensor, axis: int, rank: int) -> Tensor:
    if parameter.size == 1:
        return T.reshape(parameter, [])
    return T.along(parameter, axis, rank) if parameter.ndim == 1 else parameter


@converts("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    return T.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


def _rescaled(totals: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    factor = T.divide(T.multiply(first, second), T.reshape(scale, []))
    steps = T.multiply(T.cast(totals, "float64"), T.cast(factor, "float64"))
    return _saturated(steps, T.reshape(zero, []), zero.dtype)


@converts("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    *output: Any,
) -> Tensor:
    totals = matmul_integer(a, b, a_zero, b_zero)
    return _rescaled(totals, _aligned(a_scale, -2, 2), _aligned(b_scale, -1, 2), *output)


@converts("ConvInteger", options=convolved)
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None, weight_zero: Tensor | None, **options: Any
) -> Tensor:
    return convolved(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **options)


@converts("QLinearConv", options=convolved)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    totals = T.with_bias(conv_integer(x, weight, x_zero, weight_zero, **options), bias)
    return _rescaled(totals, T.reshape(x_scale, []), _aligned(weight_scale, 1, x.ndim), scale, zero)
