"""Adding and cropping elements at the ends of axes."""

import functools
from collections.abc import Callable, Mapping

from tvm import tirx

from ...topi.kernel import Expr, all_of, index
from . import sizes
from .compute import At, Elements, compute
from .graph import current
from .layout import reshape, window
from .sizes import Size
from .tensor import Tensor


def _reflected(i: Expr, size: Expr) -> Expr:
    period = tirx.max(2 * size - 2, 1)
    return tirx.min(i % period, period - i % period)


_BORDERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "edge": lambda i, size: tirx.max(tirx.min(i, size - 1), 0),
    "reflect": _reflected,
    "wrap": lambda i, size: i % tirx.max(size, 1),
}


def pad(x: Tensor, widths: Mapping[int, tuple[Size, Size]], fill: Tensor | str) -> Tensor:
    """Add elements before and after each given axis; a negative width crops.

    `fill` is a value, or the name of a border: "edge", "reflect" or "wrap".
    """
    widths = {x.axis(axis): pair for axis, pair in widths.items() if pair != (0, 0)}
    if not widths:
        return x
    shape = [size + sizes.total(widths.get(axis, ())) for axis, size in enumerate(x.shape)]
    if isinstance(fill, Tensor):
        befores = [before for before, _ in widths.values()]
        formula = functools.partial(_filled, list(widths))
        return compute("pad", shape, x.dtype, formula, x, befores, reshape(fill, []))
    kept = {}
    for axis, (before, after) in widths.items():  # a border repeats what the cropping leaves
        cut = sizes.maximum(-before, 0)
        kept[axis] = cut, x.shape[axis] - cut - sizes.maximum(-after, 0), 1
        has_source = sizes.either(sizes.less(0, kept[axis][1]), sizes.equal(shape[axis], 0))
        current().require(has_source, f"cannot pad an empty axis in mode {fill}")

    def element(at: At, x: Elements, befores: list[Expr]) -> Expr:
        source = list(at)
        for axis, before in zip(widths, befores, strict=True):
            source[axis] = _BORDERS[str(fill)](at[axis] - before, x.shape[axis])
        return x(*source)

    befores = [sizes.maximum(before, 0) for before, _ in widths.values()]
    return compute("pad", shape, x.dtype, element, window(x, kept), befores)


def _filled(axes: list[int], at: At, x: Elements, befores: list[Expr], fill: Elements) -> Expr:
    source = list(at)
    for axis, before in zip(axes, befores, strict=True):
        source[axis] = at[axis] - before
    inside = (all_of(source[axis] >= index(0), source[axis] < x.shape[axis]) for axis in axes)
    return tirx.if_then_else(all_of(*inside), x(*source), fill())
