"""PyTorch's tensors and its data-less stand-ins for them: types, elements and memory."""

import operator
from typing import Any

import numpy as np
import torch
from torch import fx

from ...topi.numbers import bits_type
from ..tensors.tensor import ARITHMETIC_TYPES, FLOAT8_TYPES
from .internals import is_surely_contiguous

DTYPES = {getattr(torch, name): name for name in (*ARITHMETIC_TYPES, *FLOAT8_TYPES)}

_NUMBER_TYPES = {
    "bool": (bool, torch.SymBool),
    "int64": (int, torch.SymInt),
    "float64": (float, torch.SymFloat),
}


def dtype_of(example: Any) -> str:
    """Of a tensor or a number."""
    if not isinstance(example, torch.Tensor):
        return next(dtype for dtype, types in _NUMBER_TYPES.items() if isinstance(example, types))
    if example.dtype not in DTYPES:
        raise NotImplementedError(f"tensors of type {example.dtype} are not supported")
    if example.layout != torch.strided:
        raise NotImplementedError(f"tensors of layout {example.layout} are not supported")
    return DTYPES[example.dtype]


def elements_of(tensor: torch.Tensor) -> np.ndarray:
    """In the tensor's own memory, if that is the host's."""
    dtype = dtype_of(tensor)
    bits = tensor.detach().resolve_neg().cpu().view(getattr(torch, bits_type(dtype)))
    return bits.numpy().view(dtype)


def memory_order(example: torch.Tensor) -> list[int]:
    """The dimensions from the outermost to the innermost in eager PyTorch's memory."""
    return list(range(example.ndim) if is_surely_contiguous(example) else example.dim_order())


def owner_of(node: fx.Node) -> fx.Node:
    """The node whose memory `node` is a view of in eager PyTorch; itself if it is no view."""
    while True:
        source = node.args[0] if node.target is operator.getitem else node
        if not getattr(source.target, "is_view", False):
            return node
        node = source.args[0]
