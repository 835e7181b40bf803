"""Turn TVM's own scatters and gathers into ours, which check their indices."""

from collections.abc import Callable
from functools import reduce

import tvm
from tvm import relax, te, tirx

from .. import op
from ..topi.geometry import INDEX_TYPES, Nd
from ..topi.kernel import Expr, constant, index
from .graph import Graph, Rule, rewriting_pass


def AdoptScatters() -> tvm.transform.Pass:
    """Replace `relax.scatter_elements`, `relax.scatter_nd` and `relax.index_put`."""

    def rule_for(graph: Graph, builder: relax.BlockBuilder) -> Rule:
        def adopt(_: relax.Var, call: relax.Call) -> relax.Expr | None:
            name, attrs = op.name_of(call), call.attrs
            if name == "relax.index_put":
                return _index_put(builder, call)
            if name not in ("relax.scatter_elements", "relax.scatter_nd"):
                return None
            data, indices, updates = call.args
            arguments = data, _as_index(indices), updates
            if name == "relax.scatter_nd":
                return op.scatter_nd(*arguments, attrs.reduction)
            return op.scatter_elements(*arguments, attrs.axis, attrs.reduction)

        return adopt

    return rewriting_pass(
        "AdoptScatters", rule_for, "relax.index_put", "relax.scatter_elements", "relax.scatter_nd"
    )


def _as_index(indices: relax.Expr) -> relax.Expr:
    return indices if op.dtype_of(indices) in INDEX_TYPES else relax.op.astype(indices, "int64")


def _fields(value: relax.Expr) -> list[relax.Expr]:
    if not isinstance(value.ty, relax.TupleType):
        return [value]
    if isinstance(value, relax.Tuple):
        return list(value.fields)
    return [relax.TupleGetItem(value, i) for i in range(len(value.ty.fields))]


def _broadcast_shape(left: list[Expr], right: list[Expr]) -> list[Expr]:
    left, right = sorted((left, right), key=len)
    extra = len(right) - len(left)
    pairs = zip(left, right[extra:], strict=True)
    return [*right[:extra], *(b if constant(a) == 1 else a for a, b in pairs)]


def _tuples(builder: relax.BlockBuilder, indices: relax.Expr) -> relax.Expr:
    """One index tensor for each leading axis, broadcast and stacked."""
    parts = [builder.emit(each) for each in _fields(indices)]
    shape = reduce(_broadcast_shape, map(op.extents, parts))
    columns = [relax.op.broadcast_to(relax.op.astype(each, "int64"), shape) for each in parts]
    return builder.emit(relax.op.stack(columns, axis=len(shape)))


def _index_put(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, indices, values = call.args
    tuples = _tuples(builder, indices)
    updates = relax.op.broadcast_to(values, Nd().addressed(op.extents(data), op.extents(tuples)))
    return op.scatter_nd(data, tuples, updates, "add" if call.attrs.accumulate else "update")


def _take(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    data, indices = call.args
    if call.attrs.mode != "fast":  # the other modes say what a bad index means
        return None
    if tvm.ir.is_prim_expr(indices):
        indices = builder.emit_te(lambda i: te.compute([], lambda: index(i)), indices)
    tuples = relax.op.expand_dims(_as_index(indices), -1)
    return op.gather_nd(data, tuples, axis=int(call.attrs.axis or 0))


def _gather_nd(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, indices = call.args
    batch = int(call.attrs.batch_dims)

    def with_batch(tuples: te.Tensor) -> te.Tensor:
        def element(*at: Expr) -> Expr:
            value = index(tuples(*at[:-1], tirx.max(at[-1] - batch, 0)))
            for axis in range(batch):
                value = tirx.Select(tirx.EQ(index(at[-1]), index(axis)), index(at[axis]), value)
            return value

        return te.compute([*tuples.shape[:-1], tuples.shape[-1] + batch], element, "tuples")

    return op.gather_nd(data, builder.emit_te(with_batch, indices) if batch else _as_index(indices))


_GATHERS: dict[str, Callable[[relax.BlockBuilder, relax.Call], relax.Expr | None]] = {
    "relax.take": _take,
    "relax.gather_nd": _gather_nd,
    "relax.gather_elements": lambda _, call: op.gather_elements(
        call.args[0], _as_index(call.args[1]), call.attrs.axis
    ),
    "relax.index_tensor": lambda builder, call: op.gather_nd(
        call.args[0], _tuples(builder, call.args[1])
    ),
}


def CheckGathers() -> tvm.transform.Pass:
    """Replace `take`, `gather_elements`, `gather_nd` and `index_tensor`, which trust an index."""

    def rule_for(_: Graph, builder: relax.BlockBuilder) -> Rule:
        def adopt(_: relax.Var, call: relax.Call) -> relax.Expr | None:
            rule = _GATHERS.get(op.name_of(call) or "")
            tensors = (each for each in call.args if isinstance(each.ty, relax.TensorType))
            known = rule is not None and None not in map(op.shape_of, tensors)
            return rule(builder, call) if rule and known else None

        return adopt

    return rewriting_pass("CheckGathers", rule_for, *_GATHERS)
