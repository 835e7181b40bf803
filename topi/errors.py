"""Errors that kernels raise at run time.

A TIR assertion cannot print a value, so kernels call back into Python. Saved packages
refer to these functions by name: their names and arguments are part of the format.
"""

import tvm_ffi
from tvm import tirx

from .kernel import Expr, index


@tvm_ffi.register_global_func("tvm_scatter.raise_index_error", override=True)
def _raise_index_error(value: int, low: int, high: int) -> None:
    raise IndexError(f"index {value} is out of range [{low}, {high})")


@tvm_ffi.register_global_func("tvm_scatter.raise_value_error", override=True)
def _raise_value_error(template: str, *values: int) -> None:
    raise ValueError(template.format(*values))


@tvm_ffi.register_error
class DivisionByZero(ZeroDivisionError, ValueError):
    """An integer divisor is 0. Like every failed check of a model's values, it is a ValueError."""


@tvm_ffi.register_global_func("tvm_scatter.raise_division_error", override=True)
def _raise_division_error(problem: str) -> None:
    raise DivisionByZero(problem.format())


def division_error(problem: str) -> Expr:
    return tirx.call_packed("tvm_scatter.raise_division_error", problem)


def index_error(value: Expr, low: Expr, high: Expr) -> Expr:
    """A host call that raises IndexError. Free scratch memory first, and call it serially."""
    return tirx.call_packed("tvm_scatter.raise_index_error", index(value), index(low), index(high))


def value_error(template: str, *values: Expr) -> Expr:
    return tirx.call_packed("tvm_scatter.raise_value_error", template, *map(index, values))
