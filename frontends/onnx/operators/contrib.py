"""The fused operators that onnxruntime's optimizers write into transformers."""

import math
from collections.abc import Sequence
from typing import Literal

from ... import tensors as T
from ...tensors import Tensor
from .layers import affine, standardized
from .registry import converts


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    for other in filter(None, others):
        x = T.add(x, other)
    return x


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    return T.multiply(T.multiply(x, 0.5), T.add(gate, 1))


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    x = _plus(x, bias)
    return _gated(x, T.MATH["erf"](T.multiply(x, math.sqrt(0.5))))


@converts("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    x = _plus(x, bias)
    cubic = T.add(x, T.multiply(T.power(x, 3), 0.044715))
    return _gated(x, T.tanh(T.multiply(cubic, math.sqrt(2 / math.pi))))


@converts("com.microsoft.MatMulInteger16")
def matmul_integer16(a: Tensor, b: Tensor) -> Tensor:
    dtype = "uint32" if a.dtype == b.dtype == "uint16" else "int32"
    return T.matmul(T.cast(a, dtype), T.cast(b, dtype))


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _plus(x, skip, bias)
    result, centre, inverse = standardized(total, [-1], epsilon)
    return T.cast(affine(result, gamma, beta), x.dtype), centre, inverse, total


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, ...]:
    total = _plus(
        T.take(words, ids),
        T.take(positions, position_ids or T.arange(ids.shape[1])),
        segments and segment_ids and T.take(segments, segment_ids),
    )
    result = T.cast(affine(standardized(total, [-1], epsilon)[0], gamma, beta), total.dtype)
    lengths = T.total(mask, [1]) if mask and mask_index_type else T.full(ids.shape[:1], 0, "int32")
    return result, lengths, total


@converts("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    if past is not None or (mask is not None and mask.ndim > 3):
        raise NotImplementedError("a past state and a mask of rank 4 are not supported")
    (batch, length, _), projected = x.shape, _plus(T.matmul(x, weights), bias)
    query, key, value = (
        T.permute(
            T.reshape(part, [batch, length, num_heads, part.shape[2] // num_heads]), [0, 2, 1, 3]
        )
        for part in T.split(projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    )
    factor = scale or T.rsqrt(T.as_tensor(query.shape[3], x.dtype))
    scores = _plus(T.multiply(T.matmul(query, T.move_axis(key, 3, 2)), factor), attention_bias)
    places = T.arange(length)
    if mask is not None:
        if mask.ndim == 1:  # the length of each sequence
            mask = T.less(places, T.along(T.cast(T.expect_shape(mask, [batch]), "int64"), 0, 2))
        mask = T.unsqueeze(mask, *range(1, 5 - mask.ndim))
        scores = T.where(mask, scores, T.add(scores, mask_filter_value))
    if unidirectional:
        scores = T.where(T.less_equal(places, T.unsqueeze(places, 1)), scores, -math.inf)
    return T.flatten(T.permute(T.matmul(T.softmax(scores, -1), value), [0, 2, 1, 3]), 2)
