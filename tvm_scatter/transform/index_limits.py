"""How large the integers in each input may be, for filling inputs with valid random values."""

from collections.abc import Container
from typing import Any

import tvm
from tvm import relax, tirx

from .. import op
from ..topi.kernel import Expr, constant, find_all, index
from ..topi.numbers import INTEGER_TYPES
from .adopt import AdoptScatters, CheckGathers
from .formula import formula_of
from .graph import tensors_in

#: Operators whose results are elements of their first argument.
_MOVES = (
    *op.RESHAPES,
    *op.GATHERS,
    op.CHECK_INDEX,
    *(f"relax.{name}" for name in ("astype", "broadcast_to", "concat", "permute_dims", "repeat")),
    *(f"relax.{name}" for name in ("split", "stack", "strided_slice", "take", "tile")),
)


def index_limits(mod: tvm.IRModule, known_sizes: Container[Expr]) -> dict[relax.Var, Expr]:
    """For each variable that reaches an index: a constant or one of `known_sizes` to stay below.

    Where one size cannot say it, the limit is 1: all zeros.
    """
    mod = CheckGathers()(AdoptScatters()(mod))
    main = mod["main"]
    limits: dict[relax.Var, Expr] = {}

    def restrict(tensor: Any, size: tirx.Expr) -> None:
        size = size if constant(size) is not None or size in known_sizes else index(1)
        other = limits.get(tensor, size)
        known = constant(size), constant(other)
        if None not in known:
            size = index(min(each for each in known if each is not None))
        elif not size.same_as(other):
            size = index(1)
        limits[tensor] = size

    for binding in reversed([each for block in main.body.blocks for each in block.bindings]):
        value, name = binding.value, op.name_of(binding.value)
        if name == op.CHECK_INDEX:
            restrict(value.args[0], value.args[1].ty.values[0])
        elif name in (*op.SCATTERS, *op.GATHERS):
            shape, indices = map(op.extents, value.args[:2])
            for axis in op.geometry_of(value).indexed_axes(shape, indices):
                restrict(value.args[1], shape[axis])
        if binding.var in limits:
            moves = name is None or name in _MOVES or _only_selects(mod, value)
            for source in tensors_in(value.args[0] if name in _MOVES else value):
                # A mask or a float does not become an index by being copied.
                if (
                    not isinstance(source.ty, relax.TensorType)
                    or op.dtype_of(source) in INTEGER_TYPES
                ):
                    restrict(source, limits[binding.var] if moves else index(1))
    return limits


def _only_selects(mod: tvm.IRModule, call: relax.Expr) -> bool:
    """Whether `call` does no arithmetic on the elements that it loads."""
    formula = formula_of(mod, call)
    values = [] if formula is None else [stage.value for stage in formula.stages]
    arithmetic = find_all(values, (tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift))
    return formula is not None and not find_all(arithmetic, tvm.ir.TensorLoad)
