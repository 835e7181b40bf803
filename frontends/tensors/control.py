"""Branches and loops. Their bodies are Python functions, and may use any tensor in scope."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tvm
from tvm import relax, tirx

from ...topi.kernel import find_all, index
from ...transform.storage import overwriting
from . import elementwise as ew
from . import sizes
from .compute import value_of
from .creation import arange, full
from .graph import current
from .indexing import pick, scatter_slices
from .layout import along, reshape, unsqueeze, window
from .padding import pad
from .sizes import Size
from .tensor import Operand, Tensor, constant

#: Room for the stacked outputs of a loop of unknown length, before it first doubles.
FIRST_CAPACITY = 16

Body = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class _Function:
    """A body as a Relax function. After its own arguments, it takes `captured`."""

    function: relax.Function
    captured: list[relax.Expr]
    arguments: list[Tensor]
    results: Sequence[Tensor]


def _erased(tensors: Sequence[Tensor]) -> list[relax.TensorType]:
    return [relax.TensorType(dtype=x.dtype, ndim=x.ndim) for x in tensors]


def _trace(body: Body, declared: Sequence[tuple[Sequence[Size | None], str]] = ()) -> _Function:
    """A size of None is whatever the function is called with."""
    graph, label = current(), current().label
    for size in (size for shape, _ in declared for size in shape if size is not None):
        graph.extent(size)
    with graph.scope() as scope:
        arguments = [
            graph.parameter([sizes.symbol("size") if n is None else n for n in shape], dtype)
            for shape, dtype in declared
        ]
        results = body(*arguments)
        result = graph.builder.emit(relax.Tuple([value_of(x) for x in results]))
        sequence = relax.SeqExpr([scope.close()], result)
    graph.label = label
    own = [value_of(x) for x in arguments]
    used = relax.analysis.free_vars(sequence)
    tensors = [x for x in used if not tvm.ir.is_prim_expr(x) and not any(map(x.same_as, own))]
    mentioned = find_all([sequence, *(x.ty for x in (*own, *tensors))], tirx.Var)
    symbols = [x for x in dict.fromkeys(mentioned) if any(x in s.symbols for s in graph.scopes)]
    shape = graph.builder.normalize(relax.ShapeExpr(symbols))
    parameters = [*own, relax.Var("sizes", shape.ty), *tensors]
    function = relax.Function(parameters, sequence, relax.TupleType(_erased(results)))
    return _Function(
        relax.utils.copy_with_new_vars(function), [shape, *tensors], arguments, results
    )


def _unpack(
    call: relax.Expr, like: Sequence[Tensor], shapes: Sequence[Sequence[Size | None]]
) -> list[Tensor]:
    graph = current()
    results = graph.named(call)
    return [
        graph.matched(
            relax.TupleGetItem(results, number),
            [sizes.symbol("size") if size is None else size for size in shape],
            x.dtype,
        )
        for number, (x, shape) in enumerate(zip(like, shapes, strict=True))
    ]


def _agreed(first: Tensor, second: Tensor, what: str) -> list[Size | None]:
    if (first.ndim, first.dtype) != (second.ndim, second.dtype):
        found = " and ".join(f"{x.dtype} of rank {x.ndim}" for x in (first, second))
        raise NotImplementedError(f"{what} must agree in type and rank; got {found}")
    return [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]


def branch(condition: Operand, then: Body, otherwise: Body) -> Sequence[Tensor]:
    """Only the body that `condition` chooses runs."""
    flag = reshape(ew.as_tensor(condition, "bool"), [])
    if flag.array is not None:
        return then() if flag.array else otherwise()
    builder, traced = current().builder, [_trace(then), _trace(otherwise)]
    pairs = zip(traced[0].results, traced[1].results, strict=True)
    shapes = [_agreed(a, b, "the results of two branches") for a, b in pairs]
    calls = [
        relax.Call(builder.add_func(each.function, "branch"), each.captured) for each in traced
    ]
    return _unpack(relax.If(value_of(flag), *calls), traced[0].results, shapes)


def repeat(state: Sequence[Tensor], body: Body) -> list[Tensor]:
    """While `state[0]` holds, replace `state` with `body(*state)`. Sizes may change on the way."""
    shapes: list[Sequence[Size | None]] = [x.shape for x in state]
    while True:
        step = _trace(body, [(shape, x.dtype) for shape, x in zip(shapes, state, strict=True)])
        pairs = zip(step.arguments, step.results, strict=True)
        kept = [_agreed(a, b, "a value before and after a step of a loop") for a, b in pairs]
        kept = [
            [None if old is None else new for old, new in zip(*both, strict=True)]
            for both in zip(shapes, kept, strict=True)
        ]
        if [list(shape) for shape in shapes] == kept:
            break
        shapes = list(kept)
    arguments = [*map(value_of, state), *step.captured, relax.ShapeExpr([index(0)])]
    return _unpack(relax.Call(_driver(step), arguments), state, shapes)


def _driver(step: _Function) -> tvm.ir.GlobalVar:
    """A function that calls `step` until its first result is false.

    Relax has recursion only, and its VM has no tail calls. So `rounds` runs 1, 2, 4, ... steps
    through `steps`, which halves its count: the stack grows with the logarithm of the total.
    """
    builder, count = current().builder, len(step.arguments)
    callee = builder.add_func(overwriting(step.function, count), "step")
    result_type = relax.TupleType(_erased(step.arguments))
    captured = [relax.ShapeType(ndim=step.captured[0].ty.ndim)]
    captured += [relax.TensorType(dtype=x.ty.dtype, ndim=x.ty.ndim) for x in step.captured[1:]]
    types = [*result_type.fields, *captured]

    def define(name: str, go_on: Callable[..., relax.Expr]) -> tvm.ir.GlobalVar:
        level = tirx.Var("level", "int64")
        parameters = [relax.Var("x", each) for each in (*types, relax.ShapeType([level]))]
        unchanged = relax.Tuple(parameters[:count])
        placeholder = builder.normalize(relax.Function(parameters, unchanged, result_type))
        name = builder.get_unique_name(name)
        itself = builder.add_func(placeholder.with_attr("name", name), name)

        def run(
            function: tvm.ir.GlobalVar, state: relax.Expr | None, *levels: tirx.Expr
        ) -> relax.Expr:
            fields = parameters[:count] if state is None else [state[i] for i in range(count)]
            shapes = [relax.ShapeExpr([each]) for each in levels]
            return relax.Call(function, [*fields, *parameters[count:-1], *shapes])

        body = relax.If(parameters[0], go_on(itself, run, level), unchanged)
        function = builder.normalize(relax.Function(parameters, body, result_type))
        builder.update_func(itself, overwriting(function, count, forwards=True))
        return itself

    def halves(
        itself: tvm.ir.GlobalVar, run: Callable[..., relax.Expr], level: tirx.Var
    ) -> relax.Expr:
        first = relax.Var("first", result_type)
        block = relax.BindingBlock([relax.VarBinding(first, run(itself, None, level - 1))])
        both = relax.SeqExpr([block], run(itself, first, level - 1))
        return relax.If(level > 0, both, run(callee, None))

    def doubles(
        itself: tvm.ir.GlobalVar, run: Callable[..., relax.Expr], level: tirx.Var
    ) -> relax.Expr:
        first = relax.Var("first", result_type)
        block = relax.BindingBlock([relax.VarBinding(first, run(steps, None, level))])
        return relax.SeqExpr([block], run(itself, first, level + 1))

    steps = define("steps", halves)
    return define("rounds", doubles)


#: From the number of the step and the state: whether to go on, the new state, and values to stack.
Step = Callable[[Tensor, list[Tensor]], tuple[Operand, Sequence[Tensor], Sequence[Tensor]]]


def loop(
    limit: Operand | None,
    condition: Operand | None,
    state: Sequence[Tensor],
    step: Step,
    stacks: bool = True,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step` up to `limit` times, and return the last state and the stacked values.

    With None for `condition`, the loop never ends early, and `limit` must be a size.
    """
    graph, count = current(), len(state)
    last = ew.as_tensor(sizes.LARGEST_EXTENT if limit is None else limit, "int64")

    def run_step(
        number: Tensor, state: Sequence[Tensor]
    ) -> tuple[Operand, Sequence[Tensor], Sequence[Tensor]]:
        graph.loop_steps.append(number)
        try:
            return step(number, list(state))
        finally:
            graph.loop_steps.pop()

    def may_run(flag: Operand | None, number: Tensor) -> Tensor:
        allowed = reshape(ew.less(number, last), [])
        if condition is None or flag is None:
            return allowed
        return ew.logical_and(reshape(ew.as_tensor(flag, "bool"), []), allowed)

    def advance(_: Tensor, number: Tensor, *held: Tensor) -> list[Tensor]:
        flag, new_state, values = run_step(number, held[:count])
        rows = [
            reshape(x, [1, *old.shape[1:]]) for x, old in zip(values, held[count:], strict=True)
        ]
        written = [
            scatter_slices(old, number, row) for old, row in zip(held[count:], rows, strict=True)
        ]
        number = ew.add(number, 1)
        return [may_run(flag, number), number, *new_state, *written]

    def probe(number: Tensor, *state: Tensor) -> Sequence[Tensor]:
        return run_step(number, state)[2]

    zero = constant(0, "int64")
    start = [may_run(condition, zero), zero, *state]
    examples = _trace(probe, [(x.shape, x.dtype) for x in start[1:]]).results if stacks else []

    if not all(graph.knows(size) for x in examples for size in x.shape):
        # Their sizes come from the data, and the first step shows them.
        nothing = [full([0] * x.ndim, 0, x.dtype) for x in examples]
        examples = branch(start[0], lambda: probe(*start[1:]), lambda: nothing)

    def room(rows: Size) -> list[Tensor]:
        return [full([rows, *x.shape], 0, x.dtype) for x in examples]

    if not examples or (condition is None and not isinstance(limit, Tensor | float | None)):
        rows = sizes.maximum(limit, 0) if examples and isinstance(limit, Size) else 0
        held = repeat([*start, *room(rows)], advance)[2:]
        return held[:count], held[count:]

    def fill_more(_: Tensor, flag: Tensor, number: Tensor, *held: Tensor) -> list[Tensor]:
        """Double the room, and run until it is full."""
        more = held[count].shape[0] + FIRST_CAPACITY
        grown = [
            pad(x, {0: (0, x.shape[0] + FIRST_CAPACITY)}, constant(0, x.dtype))
            for x in held[count:]
        ]

        def advance_within(_: Tensor, flag: Tensor, *rest: Tensor) -> list[Tensor]:
            flag, number, *rest_after = advance(flag, *rest)
            has_room = ew.less(number, held[count].shape[0] + more)
            return [ew.logical_and(flag, has_room), flag, number, *rest_after]

        _, flag, *rest = repeat([flag, flag, number, *held[:count], *grown], advance_within)
        return [flag, flag, *rest]

    _, _, steps, *held = repeat([start[0], *start, *room(1)], fill_more)
    (length,) = graph.read(value_of(unsqueeze(steps, 0)), 1, (0, sizes.LARGEST_EXTENT))
    return held[:count], [window(x, {0: (0, length, 1)}) for x in held[count:]]


def associative_scan(values: Sequence[Tensor], axis: int, combine: Body) -> list[Tensor]:
    """The running results of `combine(*earlier, *later)`, in a logarithmic number of passes."""
    size, rank = values[0].shape[axis], values[0].ndim

    def combine_at(_: Tensor, distance: Tensor, *later: Tensor) -> list[Tensor]:
        places = ew.subtract(arange(size), distance)
        earlier = [pick(x, ew.maximum(places, 0), axis) for x in later]
        is_first = along(ew.less(places, 0), axis, rank)
        merged = (
            ew.where(is_first, *pair) for pair in zip(later, combine(*earlier, *later), strict=True)
        )
        distance = ew.multiply(distance, 2)
        return [ew.less(distance, size), distance, *merged]

    one = constant(1, "int64")
    return repeat([ew.less(one, size), one, *values], combine_at)[2:]
