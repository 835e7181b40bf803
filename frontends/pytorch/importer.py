"""Walks a functional ATen graph, and gives each node to its converter."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from .. import tensors as T
from ..tensors import Tensor, sizes
from .converters import CONVERTERS, Call, name_of
from .custom import convert_custom, custom_key
from .examples import dtype_of, elements_of
from .internals import schema_of, tree_leaves
from .numbers import SYMBOLIC, Numbers, divisors_in, formula_of

_ASSERT = torch.ops.aten._assert_scalar.default
_ITEM = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)
_CONTROL = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


def is_size_arithmetic(node: fx.Node) -> bool:
    """Whether the node's result is a number that PyTorch gives as a formula in other sizes."""
    is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
    return is_number and node.target not in _ITEM and name_of(node.target) not in CONVERTERS


def has_converter(node: fx.Node) -> bool:
    return (
        node.target in (operator.getitem, *_CONTROL)
        or is_size_arithmetic(node)
        or name_of(node.target) in CONVERTERS
    )


class Importer:
    """Converts one graph, inside `new_graph()`."""

    def __init__(self, custom_convert_map: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self._custom = custom_convert_map or {}
        self.env: dict[fx.Node, Any] = {}
        self.numbers = Numbers()
        self.refusals = T.Refusals("PyTorch")

    def declare_inputs(
        self, nodes: Sequence[fx.Node], shapes: Mapping[fx.Node, Sequence[int]] | None = None
    ) -> list[Tensor]:
        """A parameter for each placeholder; a number arrives as a tensor of rank 0.

        `shapes` fixes dynamic sizes, except where it says -1.
        """
        numbers, examples = self.numbers, {node: node.meta["val"] for node in nodes}
        for node, shape in (shapes or {}).items():
            for size, fixed in zip(examples[node].shape, shape, strict=True):
                if fixed >= 0 and numbers.unknown(size):
                    numbers.learn(size, fixed)
        # Plain symbols go first, so that a size such as n + 1 is checked against them.
        extents = [size for example in examples.values() for size in getattr(example, "shape", ())]
        given: dict[sympy.Basic, T.Size] = {}
        for size in sorted(extents, key=lambda size: not formula_of(size).is_Symbol):
            if formula_of(size) in given:
                continue
            own = None if numbers.unknown(size) else numbers.translate(size)
            given[formula_of(size)] = (
                own if isinstance(own, int) else sizes.symbol(str(formula_of(size)))
            )
            if own is None:
                numbers.learn(size, given[formula_of(size)])
        parameters = []
        for node, example in examples.items():
            own_shape = [given[formula_of(size)] for size in getattr(example, "shape", ())]
            try:
                parameters.append(T.current().parameter(own_shape, dtype_of(example)))
            except NotImplementedError as error:
                raise UnsupportedType(f"input {node.name!r}: {error}") from None
        for node, parameter in zip(nodes, parameters, strict=True):
            T.current().label = node.name
            self.env[node] = self._conform(parameter, examples[node])
        return parameters

    def run(
        self, module: fx.GraphModule, outputs: Sequence[Any], guards: Iterable[sympy.Basic] = ()
    ) -> list[Tensor]:
        """The values of `outputs`, once the model has checked `guards`."""
        for part in module.modules():
            for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
                if node.op == "call_function" and not self._is_known(node):
                    self.refusals.add(name_of(node.target), node.name)
        guards = [each for each in dict.fromkeys(guards) if not self.numbers.unknown(each)]
        divisors = divisors_in(guards)
        for guard in guards:
            self._require(guard, divisors)
        self._convert_nodes(module)
        self.refusals.check()
        return [*map(self._as_tensor, outputs)]

    def _is_known(self, node: fx.Node) -> bool:
        return has_converter(node) or custom_key(node.target, self._custom) is not None

    def _require(self, guard: sympy.Basic, divisors: Sequence[sympy.Basic]) -> None:
        symbols = sorted(guard.free_symbols, key=str)
        found = ", ".join(f"{symbol} is {{}}" for symbol in symbols)
        problem = f"the model was exported for input sizes with {guard}, but {found}"
        T.current().label = "inputs"
        T.require(
            self.numbers.holds(guard, divisors), problem, *map(self.numbers.translate, symbols)
        )

    def _convert_nodes(self, module: fx.GraphModule) -> None:
        for node in module.graph.nodes:
            if node.op not in ("get_attr", "call_function") or is_size_arithmetic(node):
                continue
            self.env.pop(node, None)  # the body of a loop is converted more than once
            with self.refusals.converting(name_of(node.target), node.name):
                if node.op == "get_attr":
                    value = operator.attrgetter(node.target)(module)
                    self.env[node] = (
                        T.constant(elements_of(value)) if torch.is_tensor(value) else value
                    )
                elif self._is_known(node):
                    self.env[node] = self._conform(self._convert(node), node.meta.get("val"))
            if node not in self.env:  # go on, to find what else is unsupported
                with self.refusals.converting(name_of(node.target), node.name):
                    self.env[node] = self._conform(
                        _stand_in(node.meta.get("val")), node.meta.get("val")
                    )

    def _as_tensor(self, output: Any) -> Tensor:
        if not isinstance(output, fx.Node):
            return T.constant(output, dtype_of(output))
        return T.as_tensor(self.value(output), dtype_of(output.meta["val"]))

    def value(self, node: fx.Node) -> Any:
        return self.env[node] if node in self.env else self.numbers.translate(node.meta["val"])

    def arguments(self, node: fx.Node) -> list[Any]:
        """Every argument in the operator's schema, in order, with defaults filled in."""
        schema, given = schema_of(node.target), list(node.args)
        for argument in schema.arguments[len(given) :] if schema else ():
            given.append(node.kwargs.get(argument.name, argument.default_value))
        return list(fx.node.map_arg(given, self.value))

    def _convert(self, node: fx.Node) -> Any:
        if key := custom_key(node.target, self._custom):
            return convert_custom(self._custom[key], key, node, self)
        if node.target is _ASSERT and self._is_moot(node.args[0]):
            return None
        arguments = self.arguments(node)
        if node.target is operator.getitem:
            return operator.getitem(*arguments)
        if node.target in _CONTROL:
            return (self._cond if node.target is _CONTROL[0] else self._while_loop)(*arguments)
        call = Call(node, self.numbers, self.value)
        if call.is_always_empty:
            return T.full(call.shape, 0, call.dtype)
        return CONVERTERS[name_of(node.target)](call, *arguments)

    def _is_moot(self, condition: Any) -> bool:
        """The only symbols that stay unknown are strides and offsets, which Relax lacks."""
        value = condition.meta["val"] if isinstance(condition, fx.Node) else condition
        misjudged = formula_of(value).free_symbols & self.numbers.misjudged
        return bool(self.numbers.unknown(value) or misjudged)

    def _call(self, module: fx.GraphModule, operands: Sequence[Any]) -> list[Tensor]:
        with self.numbers.local():
            for node, operand in zip(
                module.graph.find_nodes(op="placeholder"), operands, strict=True
            ):
                self.env[node] = (
                    self._conform(operand, node.meta["val"]) if "val" in node.meta else operand
                )
            self._convert_nodes(module)
            return [*map(self._as_tensor, tree_leaves(module.graph.output_node().args))]

    def _cond(
        self,
        predicate: Any,
        then: fx.GraphModule,
        otherwise: fx.GraphModule,
        operands: Sequence[Any],
    ) -> Any:
        return T.branch(
            predicate, lambda: self._call(then, operands), lambda: self._call(otherwise, operands)
        )

    def _while_loop(
        self,
        test: fx.GraphModule,
        body: fx.GraphModule,
        state: Sequence[Any],
        others: Sequence[Any],
    ) -> Any:
        def tested(*state: Tensor) -> list[Tensor]:
            return [T.reshape(T.cast(self._call(test, [*state, *others])[0], "bool"), []), *state]

        first = [x if isinstance(x, Tensor) else T.as_tensor(x, "int64") for x in state]
        return T.repeat(
            tested(*first), lambda _, *held: tested(*self._call(body, [*held, *others]))
        )[1:]

    def _conform(self, result: Any, example: Any) -> Any:
        """Give a converter's result the type that PyTorch inferred, and learn symbols from it."""
        if result is None or example is None:
            return None
        if isinstance(example, list | tuple):
            return [self._conform(result[i], field) for i, field in enumerate(example)]
        if isinstance(example, torch.Tensor):
            if result.ndim != example.ndim:  # as PyTorch does for unique_consecutive(dim=-1)
                raise NotImplementedError(
                    f"it has rank {result.ndim}, but was exported with {example.ndim}"
                )
            for size, actual in zip(example.shape, result.shape, strict=True):
                self.numbers.match_extent(size, actual)
            return T.stored_as(result, dtype_of(example))
        dtype = dtype_of(example)
        if isinstance(result, Tensor):
            result = T.reshape(T.convert(result, dtype), [])
            result = result if dtype == "float64" else T.read_size(result)
        if self.numbers.unknown(example):  # PyTorch writes a bool as `symbol == 1`
            self.numbers.learn(
                example if dtype == "int64" else self.numbers.unknown(example).pop(), result
            )
        if dtype == "int64":
            expected = self.numbers.translate(example)
            T.require(
                sizes.equal(result, expected), "expected a value of {}, got {}", expected, result
            )
        return result


class UnsupportedType(TypeError, NotImplementedError):
    """An input has a type that no model may have."""


def _stand_in(example: Any) -> Any:
    if isinstance(example, list | tuple):
        return [_stand_in(each) for each in example]
    if example is None:
        return None
    shape = [n if isinstance(n, int) else sizes.symbol("n") for n in getattr(example, "shape", ())]
    return T.current().parameter(shape, dtype_of(example))
