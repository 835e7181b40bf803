"""Matrix products, convolution, pooling and normalization."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from ... import tensors as T
from ...tensors import Slide, Tensor, sizes
from ..loading import element_type
from ..node import Node
from .reductions import lp_norm
from .registry import converts, table

Ints = Sequence[int] | None
AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

table(
    {
        "Einsum": lambda *operands, equation: T.einsum(equation, operands),
        "MatMul": lambda a, b: T.matmul(a, b),
    }
)


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = (T.move_axis(x, -1, -2) if flag else x for x, flag in ((a, transA), (b, transB)))
    result = T.matmul(left, right, wide=True)
    if not a.is_float and (alpha % 1 or (c is not None and beta % 1)):
        result = T.cast(result, "float64")
    result = T.scaled(result, alpha)
    if c is not None and beta:
        T.broadcast_steps(c.shape, result.shape)
        result = T.add(result, T.scaled(T.cast(c, result.dtype), beta))
    return T.cast(result, a.dtype)


def slides(
    image: T.Shape,
    kernel: T.Shape,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Slide]:
    rank = len(kernel)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    columns = kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    result = [Slide(*row) for row in zip(*columns, strict=True)]
    if auto_pad.startswith("SAME"):
        return [
            s.keeping_size(n, auto_pad == "SAME_LOWER") for s, n in zip(result, image, strict=True)
        ]
    return [replace(slide, overhangs=bool(ceil_mode) and auto_pad == "NOTSET") for slide in result]


def kernel_of(weight: Tensor, kernel_shape: Ints) -> T.Shape:
    T.require_shape(weight.shape[2:], kernel_shape or weight.shape[2:], "the kernel")
    return kernel_shape or weight.shape[2:]


def convolved(
    x: Tensor,
    weight: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    moves = slides(x.shape[2:], kernel_of(weight, kernel_shape), strides, pads, dilations, auto_pad)
    return T.convolve(x, weight, moves, group)


@converts("Conv", options=convolved)
def conv(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    return T.cast(T.with_bias(convolved(x, weight, **options), bias), x.dtype)


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    image = x.shape[2:]
    moves = slides(image, kernel_of(weight, kernel_shape), strides, pads, dilations)
    for axis, (slide, size) in enumerate(zip(moves, image, strict=True)):
        extra, before, after = (
            output_padding[axis] if output_padding else 0,
            slide.before,
            slide.after,
        )
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(image)] if output_shape else size * slide.stride
            excess = (size - 1) * slide.stride + slide.span + extra - wanted
            before = sizes.maximum((excess + (auto_pad != "SAME_UPPER")) // 2, 0)
            after = excess - before
        moves[axis] = replace(slide, before=before, after=after - extra)
    return T.cast(T.with_bias(T.convolve_transposed(x, weight, moves, group), bias), x.dtype)


def _pooling(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> list[Slide]:
    return slides(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)


@converts("AveragePool", options=_pooling)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **options: Any) -> Tensor:
    if count_include_pad and options.get("ceil_mode") and max(options.get("dilations", [1])) > 1:
        # The standard's tests count what a window overhangs, and onnxruntime does not.
        raise NotImplementedError("count_include_pad with ceil_mode and dilations is ambiguous")
    return T.average_pool(x, _pooling(x, **options), bool(count_include_pad))


@converts("LpPool", options=_pooling)
def lp_pool(x: Tensor, *, p: int = 2, **options: Any) -> Tensor:
    return lp_norm(x, p, lambda powers: T.sum_pool(powers, _pooling(x, **options)))


@converts("MaxPool", options=_pooling)
def max_pool(x: Tensor, *, storage_order: int = 0, node: Node, **options: Any) -> Any:
    image, moves = x.shape[2:], _pooling(x, **options)
    if not node.has_output(1):
        return T.max_pool(x, moves)
    cell, order = T.max_pool_coordinates(x, moves), -1 if storage_order else 1
    planes = T.arange(sizes.product(x.shape[:2]), 0, sizes.product(image))
    planes = T.reshape(planes, [*x.shape[:2], *[1] * len(image)])
    values = T.pooled_values(x, T.ravel(cell, image), len(image))
    return values, T.add(planes, T.ravel(cell[::order], image[::order]))


@converts("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    pairs = zip(x.shape[2:], slides((), kernel_shape, strides, pads, None), strict=True)
    image = [(size - 1) * s.stride + s.span - s.before - s.after for size, s in pairs]
    shape = T.read_sizes(output_shape) if output_shape else [*x.shape[:2], *image]
    canvas = T.full([sizes.product(shape)], 0, x.dtype)
    return T.reshape(T.scatter_slices(canvas, indices, T.flatten(x)), shape)


@converts("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    image = T.read_sizes(image_shape)
    return T.fold(x, image, slides(image, T.read_sizes(block_shape), strides, pads, dilations))


def standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` at mean 0 and variance 1, its mean, and the inverse of its deviation."""
    deviations, centre, variance = T.centred(x, axes)
    inverse = T.rsqrt(T.add(variance, epsilon))
    return T.multiply(deviations, inverse), centre, inverse


def affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    x = T.multiply(x, T.cast(scale, x.dtype))
    return x if bias is None else T.add(x, T.cast(bias, x.dtype))


@converts("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    """The standard's function body subtracts squared means, and loses the variance's digits."""
    result, *statistics = standardized(x, range(x.axis(axis), x.ndim), epsilon)
    stashed = (T.cast(each, element_type(stash_type)) for each in statistics)
    return T.cast(affine(result, scale, bias), x.dtype), *stashed


@converts("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    result = standardized(x, range(2, x.ndim), epsilon)[0]
    return T.cast(affine(result, *(T.along(each, 1, x.ndim) for each in (scale, bias))), x.dtype)


@converts("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
    is_test: Literal[1] = 1,
    spatial: Literal[1] = 1,
) -> Tensor:
    """`momentum` has no effect outside training."""
    wide = T.widen(x)
    scale, bias, mean, variance = (
        T.along(T.cast(each, wide.dtype), 1, max(x.ndim, 2))
        for each in (scale, bias, mean, variance)
    )
    factor = T.divide(scale, T.sqrt(T.add(variance, epsilon)))
    return T.cast(affine(T.subtract(wide, mean), factor, bias), x.dtype)


@converts("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    across = [Slide(size, before=(size - 1) // 2, after=size // 2), *[Slide(1)] * (x.ndim - 2)]
    energy = T.add(T.multiply(T.sum_pool(T.square(T.widen(x)), across), alpha / size), bias)
    return T.cast(T.divide(T.widen(x), T.power(energy, beta)), x.dtype)
