"""Matrix products, softmax, convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ... import tensors as T
from ...tensors import Operand, Size, Slide, Tensor, sizes
from .pointwise import scaled
from .registry import Call, Converter, at_least_1d, converts, table

Numbers = Sequence[int] | int

table(
    {
        "mm bmm": lambda g, a, b: T.matmul(a, b),
        "_softmax": lambda g, x, dim, _half: T.reshape(
            T.softmax(at_least_1d(g.wide(x)), dim), x.shape
        ),
        "_log_softmax": lambda g, x, dim, _half: T.reshape(
            T.log_softmax(at_least_1d(g.wide(x)), dim), x.shape
        ),
    }
)


@converts("addmm")
def addmm(g: Call, bias: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    product = T.matmul(a, b, wide=True)
    product = T.scaled(product, alpha)
    return product if beta == 0 else T.add(product, scaled(g, bias, beta))


@converts("addbmm")
def addbmm(g: Call, bias: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    rows, columns = (
        T.flatten(T.move_axis(a, 0, 1), 1),
        T.reshape(b, [b.shape[0] * b.shape[1], b.shape[2]]),
    )
    return addmm(g, bias, rows, columns, beta, alpha)


@converts("_trilinear")
def trilinear(g: Call, *arguments: Any) -> Tensor:
    """Three tensors, the axes that each lacks, and those to sum."""
    operands, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = operands[0].ndim + len(lacking[0])

    def letters(without: Sequence[int]) -> str:
        return "".join(
            chr(ord("a") + a) for a in range(rank) if a not in [n % rank for n in without]
        )

    return T.einsum(f"{','.join(map(letters, lacking))}->{letters(summed)}", operands)


@converts("_cdist_forward")
def distances(g: Call, a: Tensor, b: Tensor, p: float, _mode: Any = None) -> Tensor:
    gaps = T.absolute(T.subtract(T.unsqueeze(g.wide(a), -2), T.unsqueeze(g.wide(b), -3)))
    if p == math.inf:
        return T.maximum(T.extreme(gaps, True, [-1]), 0)
    if p == 0:
        return T.total(T.minimum(T.ceil(gaps), 1), [-1])
    return T.power(T.total(T.power(gaps, p), [-1]), 1 / p)


@converts("_pdist_forward")
def pairwise_distances(g: Call, x: Tensor, p: float) -> Tensor:
    places = T.arange(x.shape[0])
    return T.pick(
        T.flatten(distances(g, x, x, p)), T.flat_nonzero(T.less(T.unsqueeze(places, 1), places))
    )


def _slides(
    rank: int,
    kernel: Any,
    strides: Numbers,
    padding: Numbers,
    dilation: Numbers = 1,
    ceil: bool = False,
) -> list[Slide]:
    def per_axis(numbers: Any) -> list[Any]:
        """PyTorch lets one number stand for every spatial dimension."""
        listed = [numbers] if isinstance(numbers, int) else list(numbers)
        return listed * (rank // len(listed))

    columns = map(per_axis, (kernel, strides or kernel, dilation, padding, padding))
    return [replace(Slide(*row), overhangs=ceil) for row in zip(*columns, strict=True)]


@converts("convolution")
def convolution(g: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    strides, padding, dilation, transposed, output_padding, groups = options
    slides = _slides(x.ndim - 2, weight.shape[2:], strides, padding, dilation)
    if transposed:
        extras = list(output_padding) * (len(slides) // len(output_padding))
        slides = [replace(s, after=s.after - n) for s, n in zip(slides, extras, strict=True)]
    convolve = T.convolve_transposed if transposed else T.convolve
    return T.with_bias(convolve(x, weight, slides, groups), bias)


@converts("col2im")
def col2im(
    g: Call,
    x: Tensor,
    image: Sequence[Size],
    kernel: Numbers,
    dilation: Numbers,
    padding: Numbers,
    strides: Numbers,
) -> Tensor:
    batch = T.reshape(x, [1, *x.shape][-3:])
    return T.reshape(T.fold(batch, image, _slides(2, kernel, strides, padding, dilation)), g.shape)


def _max_pool(rank: int) -> Converter:
    def convert(g: Call, x: Tensor, *window: Any) -> list[Tensor]:
        slides = _slides(rank, *window)
        return [T.max_pool(x, slides), T.ravel(T.max_pool_coordinates(x, slides), x.shape[-rank:])]

    return convert


def _average_pool(rank: int) -> Converter:
    def convert(g: Call, x: Tensor, kernel: Numbers, strides: Numbers, *options: Any) -> Tensor:
        padding, ceil_mode, count_padding, divisor = options
        slides = _slides(rank, kernel, strides, padding, ceil=ceil_mode)
        if divisor is None:
            return T.average_pool(x, slides, count_padding)
        return T.divide(T.sum_pool(g.wide(x), slides), divisor)

    return convert


def _adaptive_windows(
    x: Tensor, counts: Sequence[Size]
) -> list[tuple[int, Tensor, Tensor, Tensor]]:
    """Each pooled axis, the positions in its windows, whether they belong, and how many do."""
    windows = []
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        size, parts = x.shape[axis], sizes.maximum(count, 1)
        T.require_elements(x, [axis])
        firsts = T.floor_divide(T.arange(count, 0, size), parts)
        ends = T.floor_divide(T.arange(count, size + parts - 1, size), parts)
        longest = sizes.minimum(size // parts + 2 * sizes.less(0, size % parts), size)
        cells = T.add(T.unsqueeze(firsts, 1), T.arange(longest))
        last = T.unsqueeze(T.subtract(ends, 1), 1)
        windows.append(
            (axis, T.minimum(cells, last), T.less_equal(cells, last), T.subtract(ends, firsts))
        )
    return windows


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(g: Call, x: Tensor, counts: Sequence[Size]) -> Tensor:
    x = g.wide(x)
    for axis, cells, belongs, lengths in _adaptive_windows(x, counts):
        belongs = T.reshape(belongs, [*belongs.shape, *[1] * (x.ndim - 1 - axis)])
        sums = T.total(T.where(belongs, T.pick(x, cells, axis), 0), [axis + 1])
        x = T.divide(sums, T.along(T.cast(lengths, x.dtype), axis, x.ndim))
    return x


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(g: Call, x: Tensor, counts: Sequence[Size]) -> list[Tensor]:
    image = x.shape[-len(counts) :]
    places = T.broadcast_to(T.reshape(T.arange(sizes.product(image)), image), x.shape)
    for axis, cells, _, _ in reversed(_adaptive_windows(x, counts)):
        best = T.arg_extreme(T.pick(x, cells, axis), True, axis + 1, keep=True)
        x, places = (
            T.squeeze(T.pick_elements(T.pick(y, cells, axis), best, axis + 1), axis + 1)
            for y in (x, places)
        )
    return [x, places]


for _rank in (2, 3):
    table(
        {
            f"max_pool{_rank}d_with_indices": _max_pool(_rank),
            f"avg_pool{_rank}d": _average_pool(_rank),
        }
    )
