"""Tensors made from numbers, and the checks that PyTorch leaves in a graph."""

from typing import Any

from ... import tensors as T
from ...tensors import Operand, Tensor, sizes
from .registry import Call, converts, table


def _arange(g: Call, start: Operand, step: Operand) -> Tensor:
    count = g.numbers.translate(g.example.shape[0])
    T.require(sizes.at_most(0, count), "the range ends before it starts")
    return T.arange(count, start, step, g.dtype)


table(
    {
        "full": lambda g, _shape, value, *_: T.full(g.shape, value, g.dtype),
        "full_like fill.Scalar fill.Tensor": lambda g, x, value, *_: T.full(
            x.shape, value, g.dtype
        ),
        "scalar_tensor": lambda g, value, *_: T.as_tensor(value, g.dtype),
        "empty.memory_format empty_strided empty_permuted new_empty_strided": lambda g, *_: T.full(
            g.shape, 0, g.dtype
        ),
        "arange.start_step": lambda g, start, _end, step, *_: _arange(g, start, step),
        "prims.iota": lambda g, _length, start, step, *_: _arange(g, start, step),
    }
)


@converts("_assert_scalar", "_assert_async.msg")
def check(_g: Call, condition: Operand, message: str) -> None:
    truth = T.cast(condition, "bool") if isinstance(condition, Tensor) else condition
    T.require(truth, message.replace("{", "{{").replace("}", "}}"))


@converts("_assert_tensor_metadata", "sym_constrain_range_for_size", "sym_constrain_range")
def checked_by_export(*_: Any) -> None:
    """Types are static, and export states each range again as an `_assert_scalar`."""
