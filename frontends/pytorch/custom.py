"""Converters of the user's, which see Relax where ours see the builder's tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import fx
from tvm import relax

from .. import tensors as T
from .converters import name_of
from .internals import schema_of


class _Values(Protocol):
    def value(self, node: fx.Node) -> Any: ...

    def arguments(self, node: fx.Node) -> list[Any]: ...


def custom_key(target: Any, custom_convert_map: Mapping[str, Callable[..., Any]]) -> str | None:
    """The user's key for an operator: Relax's "name.overload" or Relay's "namespace::name"."""
    keys = [
        target.__name__,
        name_of(target),
        *([schema.name] if (schema := schema_of(target)) else []),
    ]
    return next((key for key in keys if key in custom_convert_map), None)


def _to_relax(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_to_relax(each) for each in value]
    if isinstance(value, T.Symbolic):
        return T.current().symbol(value)
    return T.value_of(value) if isinstance(value, T.Tensor) else value


def _from_relax(value: Any) -> Any:
    if isinstance(value, relax.Expr) and not isinstance(value, relax.Tuple):
        value = T.current().named(value)
        if not isinstance(value.ty, relax.TupleType):
            return T.current().adopt(value)
        value = [value[i] for i in range(len(value.ty.fields))]
    value = value.fields if isinstance(value, relax.Tuple) else value
    return [_from_relax(each) for each in value] if isinstance(value, Sequence) else value


class RelaxImporter:
    """What a converter written for Relax's own importer expects of it."""

    def __init__(self, values: _Values) -> None:
        self._values, self.env = values, self
        self.block_builder = T.current().builder

    def __getitem__(self, node: fx.Node) -> Any:
        return _to_relax(self._values.value(node))

    def retrieve_args(self, node: fx.Node) -> Sequence[Any]:
        return fx.node.map_arg(node.args, self.__getitem__)


def convert_custom(function: Callable[..., Any], key: str, node: fx.Node, values: _Values) -> Any:
    if "::" not in key:
        return _from_relax(function(node, RelaxImporter(values)))
    inputs = values.arguments(node)
    types = [x.dtype if isinstance(x, T.Tensor) else None for x in inputs]
    return _from_relax(function(_to_relax(inputs), types))
