"""Reading a Relax call as a formula for one element of its result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, te, tirx

from .. import op
from ..topi.kernel import Array, Expr, constant, index
from ..topi.operand import Operand, Position
from ..topi.stages import Stage, nests_of, stage_of
from ..tvm_internals import open_block
from .graph import is_constant

INJECTIVE = 2  # TVM's operator pattern for one output element from one of each input


def _full(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's own `full` fails on an infinity, which is how a maximum starts."""
    fill, shape, dtype = call.args[1], op.shape_of(call), op.dtype_of(call)
    number = fill.value.numpy().item() if is_constant(fill) else 0
    if shape is None or math.isfinite(number):
        return call.op.get_attr("FLegalize")(builder, call)

    def full(extents: list[Expr]) -> te.Tensor:
        return te.compute(extents, lambda *_: tirx.const(number, dtype), name="full")

    return builder.call_te(full, relax.ShapeExpr(shape))


def _matmul(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """One row reads the matrix once, so a CPU does better to fuse a transposition than store it."""
    lowered = call.op.get_attr("FLegalize")(builder, call)
    target, shape = tvm.target.Target.current(allow_none=True), op.shape_of(call.args[0]) or []
    on_cpu = target is not None and target.kind.name == "llvm"
    if (
        not on_cpu
        or op.name_of(lowered) != "relax.call_tir"
        or [*map(constant, shape[-2:-1])] != [1]
    ):
        return lowered
    function = builder.get()[lowered.args[0]].with_attr("op_pattern", INJECTIVE)
    return relax.call_tir(
        builder.add_func(function, "matrix_by_vector"), lowered.args[1], lowered.ty_args[0]
    )


LEGALIZATIONS = {
    "relax.matmul": _matmul,
    "relax.full": _full,
    "relax.full_like": _full,
}


@dataclass(frozen=True, eq=False)
class Formula:
    """A kernel in which every element is one expression of its coordinates."""

    #: The Relax tensor behind each input buffer.
    inputs: Mapping[Any, relax.Expr]
    #: What defines each other buffer.
    stages: Sequence[Stage]
    #: The Relax value of each symbolic size and scalar argument.
    scalars: Mapping[Any, Expr]
    output: Any

    @property
    def is_view(self) -> bool:
        return all(each.is_view for each in self.stages)

    @property
    def is_move(self) -> bool:
        return all(each.is_move for each in self.stages)

    def loads_of(self, tensor: relax.Expr) -> list[tirx.Expr]:
        """Each mention of an input in the formula."""
        buffers = [buffer for buffer, each in self.inputs.items() if each.same_as(tensor)]
        loads = (load for stage in self.stages for load in stage.loads)
        return [load for load in loads if any(map(load.source.same_as, buffers))]

    def reads_once(self, tensor: relax.Expr) -> bool:
        """Whether each element reads an element of `tensor` that no other does."""
        stage = self.stages[-1]
        moving = [a for a, n in zip(stage.axes, stage.shape, strict=True) if constant(n) != 1]
        return len(self.stages) == 1 and all(
            any(map(axis.same_as, x.indices)) for x in self.loads_of(tensor) for axis in moving
        )

    def operand(self, operand_of: Callable[[relax.Expr], Operand]) -> Operand:
        operands = {buffer: operand_of(tensor) for buffer, tensor in self.inputs.items()}

        def evaluate(expression: Expr, values: Mapping[Any, tirx.Expr], position: Position) -> Expr:
            def load(node: tirx.Expr, mutator: Any) -> Expr:
                source = operands[node.source]
                at = position.moved([mutator.mutate(i) for i in node.indices], source.shape)
                return source.read(at)

            def variable(node: tirx.Expr, _: Any) -> Expr:
                return values[node].astype(node.ty.dtype) if node in values else node

            return tvm_ffi.structural_mutate(
                expression, [(tvm.ir.TensorLoad, load), (tirx.Var, variable)]
            )

        def computed(stage: Stage) -> Operand:
            def read(position: Position) -> Expr:
                values = dict(zip(stage.axes, position.coordinates, strict=True))
                return evaluate(stage.value, {**self.scalars, **values}, position)

            shape = [index(evaluate(extent, self.scalars, Position())) for extent in stage.shape]
            return Operand(shape, Array(stage.buffer).dtype, read)

        operands.update({stage.buffer: computed(stage) for stage in self.stages})
        return operands[self.output]


def kernel_of(
    mod: tvm.IRModule, call: relax.Expr, ours: bool = False
) -> tuple[tirx.PrimFunc, list[Any]] | None:
    """The one TIR function that computes `call`, and its arguments.

    Our own operators take long to lower, and count only with `ours`.
    """
    name = op.name_of(call)
    if name is None or not (op.shape_of(call) is not None if name.startswith("relax.") else ours):
        return None
    if name != "relax.call_tir":
        legalize = LEGALIZATIONS.get(name) or call.op.get_attr("FLegalize")
        tensors = [each for each in call.args if isinstance(each.ty, relax.TensorType)]
        if legalize is None or any(op.shape_of(each) is None for each in tensors):
            return None
        builder = relax.BlockBuilder()
        with open_block(builder) as close:
            call = legalize(builder, call)
            emitted, mod = close().bindings, builder.get()
        if emitted or op.name_of(call) != "relax.call_tir":
            return None
    return mod[call.args[0]], list(call.args[1].fields)


def formula_of(mod: tvm.IRModule, call: relax.Expr) -> Formula | None:
    """`call` as a formula, or None if it reduces, scans or otherwise has loops of its own."""
    kernel = kernel_of(mod, call)
    if kernel is None:
        return None
    function, arguments = kernel
    nests = nests_of(function) or []
    stages = [stage for stage in map(stage_of, nests) if stage is not None and not stage.reduced]
    written = {stage.buffer for stage in stages}
    if len(written) != len(nests) or len(function.params) != len(arguments) + 1:
        return None
    inputs, scalars = {}, {}
    for parameter, argument in zip(function.params, [*arguments, call], strict=True):
        if not tirx.is_buffer_var(parameter):
            scalars[parameter] = argument
            continue
        shape = op.shape_of(argument)
        if shape is None:
            return None
        inputs[parameter] = argument
        pairs = zip(parameter.ty.shape, shape, strict=True)
        scalars.update((own, actual) for own, actual in pairs if isinstance(own, tirx.Var))
    output = function.params[-1]
    del inputs[output]
    return Formula(inputs, stages, scalars, output) if output in written else None
