"""Reductions, scans and what is made of them."""

from collections.abc import Callable
from typing import Any, Literal

from ... import tensors as T
from ...tensors import Tensor
from ..node import Node
from .arithmetic import of_floats
from .registry import Setting, converts, only, table


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(
        x: Tensor, axes: Setting, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        return T.cast(
            reduce(x, axes or ([] if noop_with_empty_axes else None), bool(keepdims)), x.dtype
        )

    return convert


def _sum_of_squares(x: Tensor, *where: Any) -> Tensor:
    return T.total(T.square(T.widen(x)), *where)


def lp_norm(x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    return T.cast(T.power(total(T.power(T.absolute(T.widen(x)), p)), 1 / p), x.dtype)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": T.total,
    "Prod": T.product,
    "Mean": T.mean,
    "Max": lambda x, *where: T.extreme(x, True, *where),
    "Min": lambda x, *where: T.extreme(x, False, *where),
    "L1": lambda x, *where: T.total(T.absolute(x), *where),
    "L2": lambda x, *where: of_floats(T.sqrt)(_sum_of_squares(x, *where)),
    "SumSquare": _sum_of_squares,
    "LogSum": lambda x, *where: of_floats(T.log)(T.total(T.widen(x), *where)),
    "LogSumExp": T.log_sum_exp,
}
table({f"Reduce{name}": _reduction(each) for name, each in _REDUCTIONS.items()})


def _arg_extreme(largest: bool) -> Callable[..., Tensor]:
    return lambda x, *, axis=0, keepdims=1, select_last_index=0: T.arg_extreme(
        x, largest, axis, bool(keepdims), bool(select_last_index)
    )


def _cumulative(multiply: bool) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: Setting, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = only(axis)
        flipped = [along] * reverse
        return T.flip(T.cumulative(T.flip(x, *flipped), along, multiply, bool(exclusive)), *flipped)

    return convert


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = T.along(T.arange(x.shape[axis]), axis, x.ndim)
    return T.cast(T.equal(places, T.arg_extreme(x, True, axis, keep=True)), x.dtype)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
        if node.opset >= 13:
            return function(x, -1 if axis is None else axis)
        rows = T.flatten(x, x.axis(1 if axis is None else axis))  # all axes from `axis` on
        return T.reshape(function(rows, -1), x.shape)

    return convert


table(
    {
        "ArgMax": _arg_extreme(True),
        "ArgMin": _arg_extreme(False),
        "CumProd": _cumulative(True),
        "CumSum": _cumulative(False),
        "Hardmax": _along_axis(_hardmax),
        "LogSoftmax": _along_axis(T.log_softmax),
        "Softmax": _along_axis(T.softmax),
        "GlobalAveragePool": lambda x: T.mean(x, range(2, x.ndim), True),
        "GlobalMaxPool": lambda x: T.extreme(x, True, range(2, x.ndim), True),
        "GlobalLpPool": lambda x, *, p=2: lp_norm(
            x, p, lambda y: T.total(y, range(2, x.ndim), True)
        ),
    }
)


@converts("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = lp_norm(T.widen(x), p, lambda y: T.total(y, [axis], True))
    return T.cast(T.where(T.equal(norm, 0), 0, T.divide(T.widen(x), norm)), x.dtype)
