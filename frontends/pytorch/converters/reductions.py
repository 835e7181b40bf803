"""Reductions and scans."""

from collections.abc import Callable, Sequence
from typing import Any

from ... import tensors as T
from ...tensors import Operand, Tensor
from .registry import Call, Converter, at_least_1d, converts, table

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dims: Dims) -> Sequence[int] | None:
    """PyTorch reads no dimensions as all of them."""
    return None if not x.ndim else [dims] if isinstance(dims, int) else dims or None


def _accumulating(reduce: Callable[..., Tensor]) -> Converter:
    """The overloads without dimensions have only a type after `x`."""

    def convert(
        g: Call, x: Tensor, dims: Any = None, keep: bool = False, _dtype: Any = None
    ) -> Tensor:
        dims = dims if isinstance(dims, int | Sequence) else None
        return reduce(g.wide(T.cast(x, g.dtype)), _axes(x, dims), keep)

    return convert


def _truth(reduce: Callable[..., Tensor]) -> Converter:
    return lambda g, x, dims=None, keep=False: reduce(x, [] if dims == [] else _axes(x, dims), keep)


def _extreme(largest: bool) -> Converter:
    def convert(g: Call, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
        T.require_elements(x, _axes(x, dims))
        return T.extreme(x, largest, _axes(x, dims), keep)

    return convert


def _arg_extreme(largest: bool) -> Converter:
    return lambda g, x, dim, _keep: T.reshape(
        T.arg_extreme(T.flatten(x) if dim is None else at_least_1d(x), largest, dim or 0), g.shape
    )


def chosen(g: Call, x: Tensor, index: Tensor, dim: int) -> list[Tensor]:
    """The values at `index` along `dim`, and that index, in the shape of the result."""
    return [
        T.reshape(each, g.shape) for each in (T.pick_elements(at_least_1d(x), index, dim), index)
    ]


def _extreme_with_index(largest: bool) -> Converter:
    return lambda g, x, dim, _keep: chosen(
        g, x, T.arg_extreme(at_least_1d(x), largest, dim, True), dim
    )


def _cumulative(multiply: bool) -> Converter:
    return lambda g, x, dim, _dtype: T.reshape(
        T.cumulative(at_least_1d(T.cast(x, g.dtype)), dim, multiply), x.shape
    )


def _running_extreme(largest: bool) -> Converter:
    def keep_best(best: Tensor, best_at: Tensor, key: Tensor, at: Tensor) -> list[Tensor]:
        wins = (T.greater_equal if largest else T.less_equal)(key, best)  # the later of equals
        return [T.where(wins, key, best), T.where(wins, at, best_at)]

    def convert(g: Call, x: Tensor, dim: int) -> list[Tensor]:
        keys = T.ordered_keys(at_least_1d(x), largest)
        places = T.broadcast_to(T.along(T.arange(keys.shape[dim]), dim, keys.ndim), keys.shape)
        return chosen(g, x, T.associative_scan([keys, places], dim, keep_best)[1], dim)

    return convert


table(
    {
        "sum sum.dim_IntList": _accumulating(T.total),
        "prod prod.dim_int": _accumulating(T.product),
        "mean mean.dim": _accumulating(T.mean),
        "logsumexp": _accumulating(T.log_sum_exp),
        "any any.dim any.dims": _truth(T.any_of),
        "all all.dim all.dims": _truth(T.all_of),
        "max amax": _extreme(True),
        "min amin": _extreme(False),
        "argmax": _arg_extreme(True),
        "argmin": _arg_extreme(False),
        "max.dim": _extreme_with_index(True),
        "min.dim": _extreme_with_index(False),
        "cumsum": _cumulative(False),
        "cumprod": _cumulative(True),
        "cummax": _running_extreme(True),
        "cummin": _running_extreme(False),
    }
)


@converts("var_mean.correction")
def var_mean(
    g: Call, x: Tensor, dims: Dims, correction: Operand | None, _keep: bool
) -> list[Tensor]:
    _, centre, spread = T.centred(x, _axes(x, dims), 1 if correction is None else correction)
    return [T.reshape(spread, g.shape), T.reshape(centre, g.shape)]


converts("var.correction")(lambda g, *arguments: var_mean(g, *arguments)[0])


@converts("logcumsumexp", "_logcumsumexp")
def log_cumulative_sum_exp(g: Call, x: Tensor, dim: int) -> Tensor:
    (totals,) = T.associative_scan(
        [at_least_1d(g.wide(x))], dim, lambda a, b: [T.log_add_exp(a, b)]
    )
    return T.reshape(totals, x.shape)
