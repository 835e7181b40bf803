"""PyTorch to ONNX, with scatters that mean what they mean in PyTorch.

`torch.onnx.export` writes a mean as an overwrite, seeds amax and amin with finite numbers, does not
crop a source that is larger than its index, and refuses several operators. The translations here
use opset 18 only, and only types for which onnxruntime has the kernels.
"""

import contextlib
import io
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.tensor_typing import TInt, TTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .pytorch.internals import onnx_dynamic_shapes

OPSET = 18

_NOISE = {  # by logger
    "torch.onnx._internal.exporter._registration": "torchvision is not installed",
    "onnx_ir._convenience": "Attribute type is ambiguous",
}

_ONNX_REDUCTIONS = {
    "update": "none",
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amin": "min",
    "amax": "max",
}


def export_onnx(
    module: torch.nn.Module,
    args: tuple[Any, ...] = (),
    path: str | os.PathLike[str] | None = None,
    **torch_onnx_options: Any,
) -> Any:
    """Call `torch.onnx.export` with `translation_table()`, and return its `ONNXProgram`."""
    options = {"opset_version": OPSET, "verbose": False, "dynamo": True, **torch_onnx_options}
    if not options["dynamo"]:
        raise ValueError("export_onnx needs dynamo=True: the older exporter takes no translations")
    if options["opset_version"] is not None and options["opset_version"] < OPSET:
        raise ValueError(f"export_onnx needs opset {OPSET} or later for min and max scatters")
    own_translations = options.get("custom_translation_table") or {}
    options["custom_translation_table"] = {**translation_table(), **own_translations}
    with _without_noise():
        return _export(module, args, path, options)


def _export(module: Any, args: tuple[Any, ...], path: Any, options: dict[str, Any]) -> Any:
    """Export, and if the exporter's trace stops at a test of a size, use torch.export's trace.

    The exporter supposes that a dynamic size may be 0, so it cannot decide the `numel() == 0` in
    layers such as GATConv. torch.export can.
    """
    diagnostics = io.StringIO()
    try:
        with contextlib.redirect_stderr(diagnostics):
            return torch.onnx.export(module, args, path, **options)
    except torch.onnx.OnnxExporterError as error:
        shapes = options.get("dynamic_shapes")
        if not (shapes and isinstance(error.__cause__, GuardOnDataDependentSymNode)):
            raise
        diagnostics.truncate(0)
    finally:
        sys.stderr.write(diagnostics.getvalue())
    shapes = onnx_dynamic_shapes(shapes)
    program = torch.export.export(module, args, options.get("kwargs"), dynamic_shapes=shapes)
    return torch.onnx.export(program, args, path, **options)


@contextlib.contextmanager
def _without_noise() -> Iterator[None]:
    """Hides what the exporter says about its own workings on every call."""

    def is_news(record: logging.LogRecord) -> bool:
        return _NOISE[record.name] not in record.getMessage()

    with contextlib.ExitStack() as restore, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        for logger in map(logging.getLogger, _NOISE):
            logger.addFilter(is_news)
            restore.callback(logger.removeFilter, is_news)
        yield


def translation_table() -> dict[Any, Callable[..., Any]]:
    """The `custom_translation_table` for those who call `torch.onnx.export` themselves."""
    aten = torch.ops.aten
    return {
        aten.scatter.src: _scatter_src,
        aten.scatter.reduce: _scatter_src,
        aten.scatter.value: _scatter_value,
        aten.scatter.value_reduce: _scatter_value,
        aten.scatter_add.default: _scatter_add,
        aten.scatter_reduce.two: _scatter_reduce,
        aten.index_reduce.default: _index_reduce,
        aten.put.default: _put,
        aten.diagonal_scatter.default: _diagonal_scatter,
        aten.as_strided_scatter.default: _as_strided_scatter,
        aten.sort.stable: _stable_sort,
        aten.roll.default: _roll,
    }


# The exporter matches arguments by these functions' annotations and PyTorch's parameter names.


def _scatter_src(
    self: TTensor, dim: int, index: TInt, src: TTensor, reduce: str = "update"
) -> TTensor:
    return _scatter_reduce(self, dim, index, src, reduce)


def _scatter_add(self: TTensor, dim: int, index: TInt, src: TTensor) -> TTensor:
    return _scatter_reduce(self, dim, index, src, "sum")


def _scatter_value(
    self: TTensor, dim: int, index: TInt, value: float, reduce: str = "update"
) -> TTensor:
    if _is_empty(index):
        return op.Identity(self)
    index = _at_least_1d(index)
    return _scatter(self, dim, index, _fill_like(index, value, self.dtype), reduce)


def _scatter_reduce(
    self: TTensor, dim: int, index: TInt, src: TTensor, reduce: str, include_self: bool = True
) -> TTensor:
    if _is_empty(index):
        return op.Identity(self)
    rank, needs_crop = len(index.shape), index.shape != src.shape
    index, src = _at_least_1d(index), _at_least_1d(src)
    if needs_crop:
        src = op.Slice(src, op.Constant(value_ints=[0] * max(rank, 1)), op.Shape(index))
    return _scatter(self, dim, index, src, reduce, include_self)


def _index_reduce(
    self: TTensor, dim: int, index: TInt, source: TTensor, reduce: str, include_self: bool = True
) -> TTensor:
    along_dim = [1] * max(len(self.shape), 1)
    along_dim[dim] = -1
    source = _at_least_1d(source)
    index = op.Expand(op.Reshape(index, op.Constant(value_ints=along_dim)), op.Shape(source))
    return _scatter(self, dim, index, source, reduce, include_self)


def _put(self: TTensor, index: TInt, source: TTensor, accumulate: bool = False) -> TTensor:
    data, index, source = (_flatten(tensor) for tensor in (self, index, source))
    result = _reduce(data, self.dtype, 0, index, source, "sum" if accumulate else "update", True)
    return op.Reshape(result, op.Shape(self), allowzero=True)


def _diagonal_scatter(
    self: TTensor, src: TTensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> TTensor:
    rank = len(self.shape)
    plane = [dim1 % rank, dim2 % rank]
    order = [*plane, *(axis for axis in range(rank) if axis not in plane)]
    steps = op.Range(0, op.Squeeze(op.Shape(src, start=-1)), 1)
    corner = op.Constant(value_ints=[max(-offset, 0), max(offset, 0)])
    cells = op.Add(op.Unsqueeze(steps, [1]), corner)
    updates = op.Transpose(src, perm=[rank - 2, *range(rank - 2)])
    result = op.ScatterND(op.Transpose(self, perm=order), cells, updates)
    return op.Transpose(result, perm=[order.index(axis) for axis in range(rank)])


def _as_strided_scatter(
    self: TTensor,
    src: TTensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> TTensor:
    cells = op.Constant(value_int=storage_offset or 0)
    for count, step in zip(size, stride, strict=True):
        cells = op.Add(op.Unsqueeze(cells, [-1]), op.Mul(op.Range(0, count, 1), step))
    return _put(self, cells, src)


def _stable_sort(
    self: TTensor, stable: bool = True, dim: int = -1, descending: bool = False
) -> tuple[TTensor, TInt]:
    """Mixtures of experts order their tokens this way. TopK keeps equal elements in order."""
    length = _flatten(op.Gather(op.Shape(self), dim))
    return op.TopK(self, length, axis=dim, largest=descending)


def _roll(self: TTensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> TTensor:
    """The exporter's own divides by the size, which may be 0."""
    rolled = _at_least_1d(self) if dims else _flatten(self)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = op.Gather(op.Shape(rolled), dim)
        places = op.Mod(op.Sub(op.Range(0, size, 1), shift), op.Max(size, 1))
        rolled = op.Gather(rolled, places, axis=dim)
    return op.Reshape(rolled, op.Shape(self), allowzero=True)


def _scatter(
    data: Any, dim: int, index: Any, updates: Any, reduce: str, include_self: bool = True
) -> Any:
    """`_reduce`, for data that may have rank 0."""
    result = _reduce(_at_least_1d(data), data.dtype, dim, index, updates, reduce, include_self)
    return result if len(data.shape) else op.Squeeze(result)


def _reduce(
    data: Any, dtype: Any, dim: int, index: Any, updates: Any, reduce: str, include_self: bool
) -> Any:
    working = _working_type(dtype, reduce)
    if working != dtype:
        data, updates = op.Cast(data, to=working), op.Cast(updates, to=working)
    reduction = _ONNX_REDUCTIONS[reduce]
    if not include_self:
        seed = _fill_like(index, _identity(reduction, working), working)
        data = op.ScatterElements(data, index, seed, axis=dim)
    result = op.ScatterElements(data, index, updates, axis=dim, reduction=reduction)
    if reduce == "mean":
        result = _divide(result, _group_sizes(data, dim, index, include_self), working)
    return result if working == dtype else op.Cast(result, to=dtype)


def _working_type(dtype: Any, reduce: str) -> Any:
    if reduce == "update":
        return dtype
    if dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return ir.DataType.FLOAT
    if dtype == ir.DataType.BOOL or (reduce == "mean" and dtype.is_integer()):
        return ir.DataType.INT64
    return dtype


def _identity(reduction: str, dtype: Any) -> float:
    if reduction == "max":
        return dtype.min if dtype.is_integer() else -math.inf
    if reduction == "min":
        return dtype.max if dtype.is_integer() else math.inf
    return 1 if reduction == "mul" else 0


def _group_sizes(data: Any, dim: int, index: Any, include_self: bool) -> Any:
    """How many values each cell averages. Integers, because float32 stops counting at 2**24."""
    start = _fill_like(data, int(include_self), ir.DataType.INT64)
    ones = _fill_like(index, 1, ir.DataType.INT64)
    counts = op.ScatterElements(start, index, ones, axis=dim, reduction="add")
    return counts if include_self else op.Max(counts, op.Constant(value_int=1))


def _divide(sums: Any, counts: Any, dtype: Any) -> Any:
    if dtype.is_integer():  # Div truncates, and a mean rounds toward minus infinity
        return op.Div(op.Sub(sums, op.Mod(sums, counts)), counts)
    return op.Div(sums, op.Cast(counts, to=dtype))


def _fill_like(tensor: Any, value: float, dtype: Any) -> Any:
    return op.Expand(op.Constant(value=ir.tensor(value, dtype=dtype)), op.Shape(tensor))


def _flatten(tensor: Any) -> Any:
    return op.Reshape(tensor, op.Constant(value_ints=[-1]))


def _at_least_1d(tensor: Any) -> Any:
    return tensor if len(tensor.shape) else _flatten(tensor)


def _is_empty(index: Any) -> bool:
    """PyTorch lets an empty index have any rank, which ONNX does not."""
    return 0 in list(index.shape)
