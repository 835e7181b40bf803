"""Operators that find elements: masks, distinct values and sorted order."""

from typing import Any

from ... import tensors as T
from ...tensors import Size, Tensor, sizes
from .pointwise import common_dtype
from .reductions import chosen
from .registry import Call, Converter, at_least_1d, converts, table


def _unique(
    x: Tensor, inverse: bool, counts: bool, dim: int | None, consecutive: bool
) -> list[Tensor | None]:
    found = T.unique(x, dim, consecutive)
    places = T.reshape(found.inverse, x.shape) if dim is None else found.inverse
    return [found.values, places if inverse else None, found.counts if counts else None]


def _sort(g: Call, x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return chosen(g, x, T.argsort(at_least_1d(x), dim, descending), dim)


table(
    {
        "nonzero": lambda g, x: T.nonzero(x),
        "_unique2": lambda g, x, _sorted, inverse, counts: _unique(x, inverse, counts, None, False),
        "unique_dim": lambda g, x, dim, _sorted, inverse, counts: _unique(
            x, inverse, counts, dim, False
        ),
        "unique_consecutive": lambda g, x, inverse, counts, dim: _unique(
            x, inverse, counts, dim, True
        ),
        "sort": _sort,
        "sort.stable": lambda g, x, _stable, dim, descending: _sort(g, x, dim, descending),
        "topk": lambda g, x, k, dim, largest, _sorted: [
            T.reshape(each, g.shape) for each in T.top(at_least_1d(x), dim, k, largest)
        ],
    }
)


@converts("nonzero_static")
def nonzero_static(g: Call, x: Tensor, size: Size, fill_value: int) -> Tensor:
    found = T.nonzero(x)
    return T.pad(found, {0: (0, size - found.shape[0])}, T.constant(fill_value, "int64"))


@converts("masked_select")
def masked_select(g: Call, x: Tensor, mask: Tensor) -> Tensor:
    shape = T.broadcast_shape(x.shape, mask.shape)
    if x.shape != tuple(shape):  # export bounds the count by the size of `x` before it broadcasts
        g.numbers.misjudged |= g.numbers.unknown(g.example.shape[0])
    return T.pick(T.flatten(T.broadcast_to(x, shape)), T.flat_nonzero(T.broadcast_to(mask, shape)))


@converts("kthvalue")
def kth_value(g: Call, x: Tensor, k: Size, dim: int, _keep: bool) -> list[Tensor]:
    return chosen(g, x, T.narrow(T.argsort(at_least_1d(x), dim), dim, k - 1, 1), dim)


def _median(skips_nan: bool) -> Converter:
    def along(g: Call, x: Tensor, dim: int, _keep: bool = False) -> list[Tensor]:
        """The lower of two middle values. NaN sorts last."""
        x = at_least_1d(x)
        T.require_elements(x, [dim])
        numbers = T.total(T.cast(T.logical_not(T.is_nan(x)), "int64"), [dim], keep=True)
        middle = T.shift_right(T.maximum(T.subtract(numbers, 1), 0), 1)
        place = middle if skips_nan else T.where(T.less(numbers, x.shape[dim]), numbers, middle)
        return chosen(g, x, T.pick_elements(T.argsort(x, dim), place, dim), dim)

    def convert(g: Call, x: Tensor, *where: Any) -> Any:
        if where:
            return along(g, x, *where)
        nothing = T.full([sizes.equal(x.size, 0)], float("nan") if x.is_float else 0, x.dtype)
        return along(g, T.concat([T.flatten(x), nothing], 0), 0)[0]

    return convert


table({"median median.dim": _median(False), "nanmedian nanmedian.dim": _median(True)})


@converts("mode")
def mode(g: Call, x: Tensor, dim: int, _keep: bool) -> list[Tensor]:
    """The least of the most frequent values, at its last position."""
    values = at_least_1d(x)
    axis, size = values.axis(dim), values.shape[dim]
    ordered, order = T.top(values, axis, size, largest=False)
    places = T.along(T.arange(size), axis, values.ndim)
    repeats = T.equal(ordered, T.roll(ordered, axis, 1))
    (starts,) = T.associative_scan(
        [T.where(repeats, 0, places)], axis, lambda a, b: [T.maximum(a, b)]
    )
    longest = T.arg_extreme(T.subtract(places, starts), True, axis, keep=True)
    return chosen(g, x, T.pick_elements(order, longest, axis), dim)


@converts("bucketize.Tensor", "bucketize.Scalar")
def bucketize(g: Call, x: T.Operand, boundaries: Tensor, _int32: bool, right: bool) -> Tensor:
    dtype = common_dtype(g)
    return T.search_sorted(T.cast(boundaries, dtype), T.as_tensor(x, dtype), right)


@converts("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(g: Call, boundaries: Tensor, x: T.Operand, int32: bool, *options: Any) -> Tensor:
    right, side, sorter = options
    if sorter is not None:
        boundaries = T.gather_elements(boundaries, sorter, -1, wrap=False)
    return bucketize(g, x, boundaries, int32, right or side == "right")
