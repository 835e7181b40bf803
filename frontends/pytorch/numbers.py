"""PyTorch's symbolic numbers, which are SymPy expressions, as the builder's.

Integers and conditions become sizes. Floats become tensors of rank 0.
"""

import contextlib
import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch

from .. import tensors as T
from ..tensors import Operand, Size, Tensor, sizes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _is_whole(*numbers: Operand) -> bool:
    return not any(isinstance(each, Tensor | float) for each in numbers)


def _on_floats(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *numbers: function(*(T.as_tensor(each, "float64") for each in numbers))


def _either(
    on_sizes: Callable[..., Size], on_floats: Callable[..., Tensor]
) -> Callable[..., Operand]:
    def pair(a: Any, b: Any) -> Operand:
        result = on_sizes(a, b) if _is_whole(a, b) else _on_floats(on_floats)(a, b)
        return T.read_size(result, (0, 1)) if getattr(result, "dtype", "") == "bool" else result

    return lambda *terms: functools.reduce(pair, terms)


def _to_integer(rounding: Callable[[Tensor], Tensor]) -> Callable[[Operand], Size]:
    return lambda x: T.read_size(T.cast(_on_floats(rounding)(x), "int64"))


def _power(base: Any, exponent: Any) -> Operand:
    if _is_whole(base) and isinstance(exponent, int) and exponent > 0:
        return sizes.product([base] * exponent)
    return _on_floats(T.power)(base, exponent)


_equal, _less = _either(sizes.equal, T.equal), _either(sizes.less, T.less)
_at_most = _either(sizes.at_most, T.less_equal)

# Keyed by class name, since PyTorch defines its own Min, Max and Mod beside SymPy's.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _either(operator.add, T.add),
    "Mul": _either(operator.mul, T.multiply),
    "Min": _either(sizes.minimum, T.minimum),
    "Max": _either(sizes.maximum, T.maximum),
    "Abs": lambda x: sizes.maximum(x, -x) if _is_whole(x) else T.absolute(x),
    "Identity": lambda x: x,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _either(sizes.floordiv, T.floor_divide)),
    **dict.fromkeys(("Mod", "PythonMod"), _either(sizes.mod, T.remainder)),
    **dict.fromkeys(("Pow", "FloatPow"), _power),
    "PowByNatural": lambda a, b: (
        T.read_size(T.power(a, b)) if isinstance(b, T.Symbolic) else _power(a, b)
    ),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _on_floats(T.divide)),
    **{
        f"OpaqueUnaryFn_{name}": _on_floats(each)
        for name, each in {**T.MATH, "sqrt": T.sqrt}.items()
    },
    "ToFloat": _on_floats(lambda x: x),
    "TruncToFloat": _on_floats(T.trunc),
    "TruncToInt": _to_integer(T.trunc),
    "FloorToInt": _to_integer(T.floor),
    "CeilToInt": _to_integer(T.ceil),
    "RoundToInt": _to_integer(T.rint),
    "Equality": _equal,
    "Unequality": lambda a, b: 1 - T.read_size(_equal(a, b)),
    "LessThan": _at_most,
    "StrictLessThan": _less,
    "GreaterThan": lambda a, b: _at_most(b, a),
    "StrictGreaterThan": lambda a, b: _less(b, a),
    "And": lambda *terms: sizes.product(terms),
    "Or": lambda *terms: functools.reduce(sizes.either, terms),
    "Not": lambda x: 1 - x,
}
_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod")


def formula_of(value: Any) -> sympy.Basic:
    """The SymPy form of a Python or symbolic number."""
    return sympy.sympify(value.node.expr if isinstance(value, SYMBOLIC) else value)


def divisors_in(guards: Iterable[sympy.Basic]) -> list[sympy.Basic]:
    """The computed sizes that `guards` divide by, such as the length of a chunk."""
    parts = (part for guard in guards for part in sympy.preorder_traversal(guard))
    divisors = (part.args[1] for part in parts if type(part).__name__ in _DIVISIONS)
    return list(dict.fromkeys(each for each in divisors if not each.is_Atom))


class Numbers:
    """What each of PyTorch's symbols stands for in the function being built."""

    def __init__(self) -> None:
        self._values: ChainMap[Any, Any] = ChainMap()
        #: Symbols about which export asserts what need not hold.
        self.misjudged: set[sympy.Symbol] = set()

    def unknown(self, value: Any) -> set[sympy.Symbol]:
        return {symbol for symbol in formula_of(value).free_symbols if symbol not in self._values}

    @contextlib.contextmanager
    def local(self) -> Iterator[None]:
        """Forget, on leaving, the symbols learned inside."""
        outer, self._values = self._values, self._values.new_child()
        try:
            yield
        finally:
            self._values = outer

    def translate(self, value: Any) -> Any:
        return (
            self._translate(formula_of(value))
            if isinstance(value, (*SYMBOLIC, sympy.Basic))
            else value
        )

    def extent(self, size: Any) -> Size:
        """PyTorch's formula for a size may be negative where an input has fewer than 2 elements."""
        if isinstance(size, int):
            return size
        key = "extent", formula_of(size)
        return self._values[key] if key in self._values else sizes.maximum(self.translate(size), 0)

    def match_extent(self, size: Any, actual: Size) -> None:
        """Check that a tensor has the size that PyTorch expects, or learn what that is."""
        if self.unknown(size):
            self.learn(size, actual)
        expected = self.extent(size)
        T.require(sizes.equal(actual, expected), "expected a size of {}, got {}", expected, actual)
        if not isinstance(size, int) and not formula_of(size).is_Symbol:
            self._values["extent", formula_of(size)] = actual

    def learn(self, value: Any, actual: Any) -> None:
        """Solve `value == actual` for the one unknown symbol in `value`."""
        formula, unknown = formula_of(value), self.unknown(value)
        symbol = next(iter(unknown))
        if formula.is_Symbol:
            self._values[symbol] = actual
            return
        offset, slope = formula.subs(symbol, 0), formula.coeff(symbol)
        if len(unknown) > 1 or sympy.expand(offset + slope * symbol - formula) != 0:
            raise NotImplementedError(f"cannot recover {unknown} from the size {formula}")
        self._values[symbol] = (actual - self._translate(offset)) // self._translate(slope)

    def holds(self, guard: sympy.Basic, divisors: Iterable[sympy.Basic]) -> Size:
        """A guard on a size that some guard divides by says nothing where that size is 0."""
        named = [self._translate(each) for each in divisors if guard.has(each)]
        if 0 in named:
            return 1
        is_moot = (sizes.equal(each, 0) for each in named if _is_whole(each))
        return functools.reduce(sizes.either, is_moot, self._translate(guard))

    def _translate(self, formula: sympy.Basic) -> Any:
        if formula in self._values:
            return self._values[formula]
        if formula in (sympy.true, sympy.false):
            return bool(formula)
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        if isinstance(formula, sympy.Piecewise):
            *cases, (result, _) = ([*map(self._translate, case)] for case in formula.args)
            for value, condition in reversed(cases):
                result = sizes.select(condition, value, result)
            return result
        function = _FUNCTIONS.get(type(formula).__name__)
        if function is None:
            raise NotImplementedError(f"cannot compute the symbolic number {formula}")
        return function(*map(self._translate, formula.args))
