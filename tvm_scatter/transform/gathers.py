"""How a gather is lowered: a check of each coordinate, and then a formula that can be fused."""

from typing import Any

import tvm
from tvm import relax, te

from .. import op
from ..topi.geometry import Nd, undecided
from ..topi.kernel import Expr, constant, same
from .formula import INJECTIVE
from .graph import Graph, Rule, reshaped, rewriting_pass
from .requirements import emit_requirement


def SplitGathers() -> tvm.transform.Pass:
    """The checks are operators of their own, so that gathers by one index share them."""

    def rule_for(graph: Graph, builder: relax.BlockBuilder) -> Rule:
        return lambda _, call: (
            split(builder, call, graph) if op.name_of(call) in op.GATHERS else None
        )

    return rewriting_pass("SplitGathers", rule_for, *op.GATHERS)


def split(builder: relax.BlockBuilder, call: relax.Call, graph: Graph | None = None) -> relax.Expr:
    graph = graph or Graph.empty()
    geometry, (data, indices) = op.geometry_of(call), call.args
    shape, index_shape, result = map(op.extents, (data, indices, call))
    for each in undecided(geometry.requirements(shape, index_shape, result)):
        emit_requirement(builder, each.holds, each.template, each.values)
    axes = geometry.indexed_axes(shape, index_shape)
    if not axes:
        lifted = [*shape[: axes.start], *[1] * (len(index_shape) - 1), *shape[axes.start :]]
        return relax.op.broadcast_to(reshaped(data, lifted), result)

    def column(number: int) -> relax.Expr:
        size, wraps = shape[axes[number]], geometry.wrap_negative
        if len(axes) > 1:
            return builder.emit(
                op.check_index(builder.emit_te(_column, indices, number), size, wrap_negative=wraps)
            )
        checked = _checked(builder, graph, indices, size, wraps)
        if isinstance(geometry, Nd):
            checked = builder.emit(reshaped(checked, index_shape[:-1]))
        return checked

    def gather(extents: list[Expr], data: te.Tensor, *columns: te.Tensor) -> te.Tensor:
        def element(*at: Expr) -> Expr:
            return data(*geometry.source(at, axes.start, columns))

        return te.compute(extents, element, name="take")

    columns = map(column, range(len(axes)))
    options: dict[str, Any] = {
        "primfunc_name_hint": "take",
        "primfunc_attrs": {"op_pattern": INJECTIVE},
    }
    return builder.call_te(gather, relax.ShapeExpr(result), data, *columns, **options)


def _column(tuples: te.Tensor, number: int) -> te.Tensor:
    return te.compute(tuples.shape[:-1], lambda *at: tuples(*at, number), name="column")


def _checked(
    builder: relax.BlockBuilder, graph: Graph, indices: relax.Expr, size: Expr, wraps: bool
) -> relax.Expr:
    """An index is checked before it is broadcast, so that it is never stored at its full size."""
    base, views = graph.before_repeats(indices)
    if 0 in map(constant, op.extents(indices)):
        return indices
    earlier = graph.producer(base, op.CHECK_INDEX)
    if earlier is not None and same(earlier.args[1].ty.values[0], size):
        return indices
    checked = builder.emit(op.check_index(base, size, wrap_negative=wraps))
    for view in views:
        checked = builder.emit(relax.Call(view.op, [checked, *view.args[1:]], view.attrs))
    return checked
