"""The Relax module being built: its bindings, the symbols for its sizes, and its checks."""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from ... import op
from ...topi.kernel import Expr, index
from ...transform.requirements import emit_requirement
from ...tvm_internals import open_block
from . import sizes
from .sizes import Atom, Shape, Size
from .tensor import Tensor, check_type

#: A function of sizes that nests more atoms than this gets a symbol of its own.
MOST_NESTED_ATOMS = 6

_current: ContextVar[Graph] = ContextVar("graph")


def current() -> Graph:
    return _current.get()


@contextmanager
def new_graph() -> Iterator[Graph]:
    graph = Graph()
    token = _current.set(graph)
    try:
        with graph.scope() as graph.main_scope:
            yield graph
    finally:
        _current.reset(token)


@dataclass
class Scope:
    """The body of one function."""

    close: Callable[[], relax.BindingBlock]
    symbols: set[tirx.Var] = field(default_factory=set)


def _floor_division(a: Expr, b: Expr) -> Expr:
    # TVM computes every size as early as it can, so no check protects a division from a 0.
    return tirx.floordiv(tirx.Select(b < 0, -a, a), tirx.max(tirx.max(b, -b), 1))


def _fits(*extents: Expr) -> Expr:
    count = functools.reduce(operator.mul, (tirx.max(x, 1).astype("float64") for x in extents))
    return index(count <= float(sizes.LARGEST_EXTENT))


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "whole": lambda a: a,
    "min": tirx.min,
    "max": tirx.max,
    "floordiv": _floor_division,
    "mod": lambda a, b: tirx.Select(tirx.EQ(b, index(0)), b, a - _floor_division(a, b) * b),
    "select": lambda condition, a, b: tirx.Select(condition > 0, a, b),
    "not_negative": lambda a: index(a >= 0),
    "zero": lambda a: index(tirx.EQ(a, index(0))),
    "fits": _fits,
    "broadcast": lambda *all: functools.reduce(
        lambda a, b: tirx.Select(tirx.EQ(b, index(1)), a, b), all
    ),
}


class Graph:
    """In the Relax that this emits, every extent is a constant times a product of symbols."""

    main_scope: Scope

    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        #: The model's node that is being converted. It names variables, and so later errors.
        self.label = "model"
        #: Where this code may run many times in one call: the step numbers of the loops around it.
        self.loop_steps: list[Tensor] = []
        #: What the model keeps between calls for the builder's own use: its first and next value.
        self.own_state: dict[str, tuple[Tensor, np.ndarray, Callable[[], Tensor]]] = {}
        self.draws = itertools.count()
        self.scopes: list[Scope] = []
        self._memory: ChainMap[Any, Any] = ChainMap()
        self._sizes: dict[tirx.Var, Size] = {}

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        """What is emitted, named and assumed in here belongs to a function of its own."""
        outer, self._memory = self._memory, self._memory.new_child()
        with open_block(self.builder) as close, sizes.facts():
            self.scopes.append(Scope(close))
            try:
                yield self.scopes[-1]
            finally:
                self._memory = outer
                self.scopes.pop()

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """`make()`, or what it gave for an equal key earlier in this scope."""
        if key not in self._memory:
            self._memory[key] = make()
        return self._memory[key]

    def bind(self, value: relax.Expr) -> relax.Var:
        """A variable for `value`. Repeated work gets the same one, and so the same sizes."""
        value = self.builder.normalize(value)  # which gives it the type that the key includes
        return self.once(tvm_ffi.StructuralKey(value), lambda: self.named(value))

    def named(self, value: relax.Expr) -> relax.Var:
        """Unlike `builder.emit`, this keeps the label as it is."""
        value = self.builder.normalize(value)
        variable = relax.Var(self.label, value.ty)
        self.builder.emit_normalized(relax.VarBinding(variable, value))
        return variable

    def emit(self, value: relax.Expr, shape: Shape, dtype: str) -> Tensor:
        return Tensor(tuple(shape), dtype, value=self.bind(value))

    # Sizes.

    def tensor_type(self, shape: Shape, dtype: str) -> relax.TensorType:
        return relax.TensorType(self.extents(shape), dtype)

    def extents(self, shape: Shape) -> list[Expr]:
        for size in shape:
            self.require(sizes.at_most(0, size), "a computed shape has the negative size {}", size)
        problem = f"a tensor of shape {sizes.blanks(shape)} is too large"
        self.require(sizes.fits_in_memory(shape), problem, *shape)
        return [self.extent(size) for size in shape]

    def extent(self, size: Size) -> Expr:
        """Common factors stay visible, so that passes see what a reshape keeps."""

        def factored() -> Expr:
            atoms, number = sizes.common_factor(size)
            factors: list[Size] = [*map(sizes.of_atom, atoms)]
            factors.append(size // (sizes.product(factors) * number))
            if not all(map(sizes.never_negative, factors)):
                return self.symbol(size)
            return functools.reduce(operator.mul, map(self.symbol, factors)) * number

        return index(size) if isinstance(size, int) else self.once(("extent", size), factored)

    def symbol(self, size: Size) -> Expr:
        """A constant, or a variable that holds `size`."""

        def define() -> tirx.Var:
            # Behind a call, or TVM would put the formula back in the symbol's place.
            shape = relax.ShapeExpr([self._formula(size)])
            return self._name_sizes(_as_shape("vm.builtin.copy", shape), [size])[0]

        return index(size) if isinstance(size, int) else self.once(("symbol", size), define)

    def knows(self, size: Size) -> bool:
        """Whether `size` can be computed in this scope."""
        return ("symbol", size) in self._memory or all(
            ("symbol", sizes.of_atom(atom)) in self._memory
            or (atom.kind != "symbol" and all(map(self.knows, atom.operands)))
            for atoms, _ in sizes.terms_of(size)
            for atom in atoms
        )

    def _formula(self, size: Size) -> Expr:
        def term(atoms: Sequence[Atom], factor: int) -> Expr:
            return functools.reduce(operator.mul, map(self._atom, atoms), index(factor))

        if ("symbol", size) in self._memory:
            return self.symbol(size)
        return functools.reduce(operator.add, (term(*each) for each in sizes.terms_of(size)))

    def _atom(self, atom: Atom) -> Expr:
        if ("symbol", sizes.of_atom(atom)) in self._memory:
            return self.symbol(sizes.of_atom(atom))
        if atom.kind == "symbol":
            raise NotImplementedError(f"the size {atom} is used outside the branch that finds it")
        is_short = _nested_atoms(atom, MOST_NESTED_ATOMS) <= MOST_NESTED_ATOMS
        operands = [(self._formula if is_short else self.symbol)(x) for x in atom.operands]
        if atom.kind in ("floordiv", "mod") and sizes.is_static(atom.operands[1]):
            return (tirx.floordiv if atom.kind == "floordiv" else tirx.floormod)(*operands)
        return _FUNCTIONS[atom.kind](*operands)

    def _variable(self, size: Size, name: str) -> tirx.Var:
        # The name reaches generated source.
        identifier = re.sub(r"\W", "_", name, flags=re.ASCII)
        variable = tirx.Var(self.builder.get_unique_name(identifier), "int64")
        self._memory["symbol", size], self._sizes[variable] = variable, size
        self.scopes[-1].symbols.add(variable)
        return variable

    def _name_sizes(self, shape: relax.Expr, named: Sequence[Size]) -> list[tirx.Var]:
        variables = [self._variable(size, "size") for size in named]
        self.builder.match_cast(self.bind(shape), relax.ShapeType(variables))
        return variables

    def read(self, vector: relax.Expr, count: int, limits: sizes.Bounds) -> list[Size]:
        """Symbols for the elements of an int64 vector. On a GPU, this waits for them."""

        def define() -> list[Size]:
            found: list[Size] = [sizes.symbol(self.label, limits) for _ in range(count)]
            # Not the operator `tensor_to_shape`, to which TVM's passes give symbols of their own.
            self._name_sizes(_as_shape("vm.builtin.tensor_to_shape", vector, count), found)
            return found

        return self.once(("read", vector), define)

    def require(
        self, condition: Size, problem: str, *values: Size, error: Any = ValueError
    ) -> None:
        """Raise `error` unless `condition` holds: now if that is visible, or else at run time.

        `problem` has a `{}` for each of `values`.
        """
        if sizes.bounds(condition)[0] >= 1:
            return
        if condition == 0:
            raise error(problem.format(*values))
        label = ascii(self.label)[1:-1].replace("{", "{{").replace("}", "}}")
        holds, *shown = map(self._formula, (condition, *values))
        emit_requirement(self.builder, holds, f"{label}: {problem}", shown, error)
        sizes.assume(condition)

    # Tensors that come from outside the builder.

    def _declared(self, shape: Shape, dtype: str) -> relax.TensorType:
        """A type in which the symbols that are new get their variables."""
        for size in shape:
            atom = sizes.atom_of(size)
            if atom and atom.kind == "symbol" and ("symbol", size) not in self._memory:
                self._variable(size, atom.name)
        return relax.TensorType([self.extent(size) for size in shape], dtype)

    def parameter(self, shape: Shape, dtype: str) -> Tensor:
        check_type(dtype)
        variable = relax.Var(self.builder.get_unique_name("input"), self._declared(shape, dtype))
        return Tensor(tuple(shape), dtype, value=variable)

    def matched(self, value: relax.Expr, shape: Shape, dtype: str) -> Tensor:
        """`value`, of which Relax knows only the rank. New symbols take its sizes."""
        variable = self.builder.match_cast(value, self._declared(shape, dtype), self.label)
        return Tensor(tuple(shape), dtype, value=variable)

    def adopt(self, value: relax.Expr) -> Tensor:
        """What a converter of the user's has built."""
        variable = self.named(value)
        dtype, extents = op.dtype_of(variable), op.shape_of(variable)
        if variable.ty.ndim < 0:
            raise NotImplementedError("the rank of the result depends on the data")
        if extents is None:
            return self.matched(
                variable, [sizes.symbol("size") for _ in range(variable.ty.ndim)], dtype
            )
        shape = [self.size_of(extent) for extent in extents]
        if all(
            tvm_ffi.structural_equal(self.extent(a), b) for a, b in zip(shape, extents, strict=True)
        ):
            return Tensor(tuple(shape), dtype, value=variable)
        return self.emit(
            relax.op.reshape(variable, relax.ShapeExpr(self.extents(shape))), shape, dtype
        )

    def size_of(self, extent: Expr) -> Size:
        if isinstance(extent, tirx.IntImm):
            return int(extent.value)
        if extent not in self._sizes:
            size = sizes.symbol("size")
            self._name_sizes(_as_shape("vm.builtin.copy", relax.ShapeExpr([extent])), [size])
            return size
        return self._sizes[extent]

    def finish(
        self,
        parameters: Sequence[relax.Var],
        results: Sequence[relax.Expr],
        attrs: Mapping[str, Any] | None = None,
    ) -> tvm.IRModule:
        result = results[0] if len(results) == 1 else relax.Tuple(results)
        result = result if isinstance(result, relax.Var) else self.builder.emit(result)
        body = relax.SeqExpr([self.main_scope.close()], result)
        main = relax.Function(list(parameters), body, result.ty)
        self.builder.add_func(main.with_attrs({"global_symbol": "main", **(attrs or {})}), "main")
        # Dataflow blocks are formed afterwards, because none may contain a branch.
        tidy = [relax.transform.ConvertToDataflow(1), relax.transform.DeadCodeElimination()]
        return tvm.transform.Sequential(tidy)(self.builder.finalize())


def _as_shape(builtin: str, argument: relax.Expr, length: int = 1) -> relax.Expr:
    return relax.call_pure_packed(builtin, argument, ty_args=relax.ShapeType(ndim=length))


def _nested_atoms(atom: Atom, most: int) -> int:
    """The atoms in the formula of `atom`, counted no further than just past `most`."""
    count = 1
    for operand in atom.operands:
        for inner in (each for atoms, _ in sizes.terms_of(operand) for each in atoms):
            if count <= most and inner.operands:
                count += _nested_atoms(inner, most - count)
    return count
