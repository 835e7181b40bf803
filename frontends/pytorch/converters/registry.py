"""The table of converters.

A converter takes the `Call` and then the operator's arguments in schema order, keyword-only ones
included. The importer casts what it returns to the type that PyTorch inferred.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from ... import tensors as T
from ..examples import dtype_of
from ..numbers import Numbers

Converter = Callable[..., Any]
Function = TypeVar("Function", bound=Converter)

CONVERTERS: dict[str, Converter] = {}


@dataclass(frozen=True)
class Call:
    """A node, and what PyTorch inferred about its (first) result."""

    node: fx.Node
    numbers: Numbers
    value_of: Callable[[fx.Node], Any]

    @property
    def example(self) -> Any:
        result = self.node.meta.get("val")
        return result[0] if isinstance(result, list | tuple) else result

    @property
    def shape(self) -> list[T.Size]:
        return [self.numbers.extent(size) for size in self.example.shape]

    @property
    def dtype(self) -> str:
        return dtype_of(self.example)

    @property
    def is_always_empty(self) -> bool:
        """PyTorch checks little about the arguments of an operator whose result is empty."""
        example = self.node.meta.get("val")
        shape = example.shape if isinstance(example, torch.Tensor) else ()
        is_empty = any(isinstance(size, int) and size == 0 for size in shape)
        return is_empty and not any(map(self.numbers.unknown, shape))

    def wide(self, x: T.Operand) -> T.Tensor:
        """An operand in the type in which PyTorch computes the result."""
        if isinstance(x, T.Tensor) and x.ndim and x.dtype != self.dtype:
            x = T.cast(x, self.dtype)
        return T.as_tensor(x, T.widened(self.dtype))


def name_of(target: Any) -> str:
    """For example "scatter.src", "index_add", or outside ATen "prims.iota"."""
    namespace = getattr(target, "namespace", "aten")
    name = getattr(target, "__name__", str(target)).removesuffix(".default")
    return name if namespace == "aten" else f"{namespace}.{name}"


def converts(*names: str) -> Callable[[Function], Function]:
    def register(converter: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def table(rows: Mapping[str, Any]) -> None:
    """A key may list several operators, with spaces between them."""
    for names, converter in rows.items():
        converts(*names.split())(converter)


def at_least_1d(x: T.Tensor) -> T.Tensor:
    """PyTorch lets a tensor of rank 0 have the dimension 0 or -1."""
    return T.reshape(x, x.shape or [1])
