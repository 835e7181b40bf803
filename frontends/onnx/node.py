"""One node of the graph, as a converter sees it."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from ..tensors import Tensor

#: A sequence is a list, and an empty optional or an absent input is None.
Value = Tensor | list[Tensor] | None


@dataclass(frozen=True)
class Scope:
    """What has been converted so far, by name."""

    opset: int
    #: Converts a graph in a scope, given its inputs.
    run: Callable[[onnx.GraphProto, "Scope", Sequence[Value]], list[Any]]
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    producers: ChainMap[str, "Node"] = field(default_factory=ChainMap)
    #: Inside the body of an operator's function: the node that calls it.
    caller: str | None = None

    def value(self, name: str) -> Any:
        if name and name not in self.values:
            raise ValueError(f"{name!r} is used before any node or input defines it")
        return self.values[name] if name else None


class Node:
    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.proto, self.scope = proto, scope
        self.inputs = [scope.value(name) for name in proto.input]
        self.attributes = attributes_of(proto)

    @property
    def opset(self) -> int:
        return self.scope.opset

    def has_output(self, position: int) -> bool:
        return position < len(self.proto.output) and bool(self.proto.output[position])

    def producer(self, position: int, op_type: str) -> "Node | None":
        """The node that computes an input, if it is of this type."""
        node = self.scope.producers.get(self.proto.input[position])
        return node if node and node.proto.op_type == op_type else None

    def call(self, graph: onnx.GraphProto, *inputs: Value) -> list[Any]:
        """The outputs of a subgraph, which sees this node's scope."""
        return self.scope.run(graph, self.scope, inputs)


def attributes_of(proto: onnx.NodeProto) -> dict[str, Any]:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return [decoded(each) for each in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {each.name: decoded(onnx.helper.get_attribute_value(each)) for each in proto.attribute}


def name_of(proto: onnx.NodeProto) -> str:
    return proto.name or next(filter(None, proto.output), "")
