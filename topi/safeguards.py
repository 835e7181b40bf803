"""Rewrites that keep TVM from mistreating a formula, once constants and producers are in it.

Its simplifier takes `x - x` and `0 * x` for 0, `(x + y) - y` for `x`, `x == x` for true and
`not x < y` for `y <= x`, none of which holds for NaN or infinities.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from .kernel import Expr, constant, find_all, index
from .numbers import bits_of, dtype_of, from_bits, is_float, unfolded, wrapped_to

_COMPARISONS = tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE


def negated(condition: Expr) -> Expr:
    """`not condition`, true for a comparison with NaN."""
    return condition ^ tirx.const(True)


def equal(a: Expr, b: Expr) -> tirx.Expr:
    return (a <= b) & (b <= a) if is_float(a) else tirx.EQ(a, b)


def _compares_floats(condition: Expr) -> bool:
    return any(is_float(each.a) for each in find_all(condition, _COMPARISONS))


def _hiding_zero(factor: Expr) -> Expr:
    if isinstance(factor, tvm.ir.TensorLoad) or find_all(factor, tvm.ir.TensorLoad):
        return factor
    literal = tvm.sym.Analyzer().simplify(factor)
    return unfolded(literal) if getattr(literal, "value", None) == 0 else factor


def _scaling(node: tirx.Expr) -> Expr:
    if not is_float(node):
        return node
    factors = node.a, node.b
    if not find_all(node, tvm.ir.TensorLoad) and all(find_all(x, tirx.Var) for x in factors):
        # TVM would bound this product of positions and sizes as if in integers, and fail.
        return type(node)(*(from_bits(bits_of(x), dtype_of(x)) for x in factors))
    return type(node)(*map(_hiding_zero, factors))


def _difference(node: tirx.Expr) -> Expr:
    if not is_float(node):
        return node
    flip = tirx.const(-1, dtype_of(node))  # twice, which only the last compiler undoes
    return tirx.Sub(node.a, tirx.Mul(tirx.Mul(node.b, flip), flip))


def _reinterpretation(call: tirx.Expr) -> tirx.Expr:
    """CUDA cannot reinterpret a literal, such as a constant that was fused in."""
    if getattr(call.op, "name", "") != "tirx.reinterpret" or not is_float(call.args[0]):
        return call
    if find_all(call, (tvm.ir.TensorLoad, tirx.Var)):
        return call
    literal = tvm.sym.Analyzer().simplify(call.args[0])
    return (
        wrapped_to(bits_of(literal), dtype_of(call)) if isinstance(literal, tirx.FloatImm) else call
    )


def _signed(test: tirx.Expr) -> tirx.Expr:
    """The simplifier subtracts the sides of a test, and fails or aborts on an unsigned literal."""
    sides = test.a, test.b
    is_narrow = dtype_of(test.a) in ("uint8", "uint16", "uint32")
    has_literal = any(constant(side) is not None for side in sides)
    return type(test)(*map(index, sides)) if is_narrow and has_literal else test


_RULES = [
    ((tirx.LT, tirx.LE, tirx.GT, tirx.GE), _signed),
    (tvm.ir.Call, _reinterpretation),
    ((tirx.Mul, tirx.Div, tirx.Mod), _scaling),
    (tirx.Sub, _difference),
    (tirx.EQ, lambda x: equal(x.a, x.b) if is_float(x.a) else _signed(x)),
    (tirx.NE, lambda x: negated(equal(x.a, x.b)) if is_float(x.a) else _signed(x)),
    (tirx.Not, lambda x: negated(x.a) if _compares_floats(x.a) else x),
    (tirx.Or, lambda x: x.a | x.b if _compares_floats(x) else x),
]


def safeguarded(root: Any) -> Any:
    """An equal expression or statement, in forms that the simplifier leaves alone."""
    return tvm_ffi.structural_map(root, _RULES)
