"""Operators that the standard defines in terms of others."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from ..tensors import Tensor
from .node import Node


def defining_schema(op_type: str, opset: int) -> Any:
    """The operator's schema, if it has a function body."""
    if not onnx.defs.has(op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(op_type, opset)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def expanded(node: Node, schema: Any) -> tuple[onnx.GraphProto, int]:
    """The body of `schema` for this node, and the opset in which it is written."""
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= node.opset), default=min(versions))
    if version in schema.function_opset_versions:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(value).SerializeToString() for value in node.inputs]
        call = node.proto.SerializeToString()
        text = schema.get_context_dependent_function_with_opset_version(version, call, types)
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise NotImplementedError("the standard does not define this form in other operators")
    defaults = {name: each.default_value for name, each in schema.attributes.items()}
    _fill_in(function.node, defaults | {each.name: each for each in node.proto.attribute})
    wanted = zip(function.output, node.proto.output, strict=False)
    graph = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input],
        output=[onnx.ValueInfoProto(name=own if name else "") for own, name in wanted],
    )
    return graph, next((each.version for each in function.opset_import if not each.domain), version)


def _type_of(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(code, shape)


def _fill_in(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    """Replace references to the caller's attributes with their values."""
    for node in nodes:
        for attribute in list(node.attribute):
            _fill_in(attribute.g.node, given)
            if reference := attribute.ref_attr_name:
                name = attribute.name
                attribute.CopyFrom(given[reference])
                attribute.name = name
                if not attribute.type:  # it is not given, and has no default
                    node.attribute.remove(attribute)
