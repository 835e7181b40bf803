"""What `torch.onnx.export` lost of a scatter, recovered from the call that it recorded.

ONNX has no `include_self=False`, so the exporter first writes a seed into the cells that the index
reaches. It seeds amax and amin with finite numbers, writes a mean as an overwrite, and does not
crop a source that is larger than its index.
"""

import logging
import re

from ..tensors import Tensor
from .node import Node, name_of

logger = logging.getLogger("tvm_scatter")

_CALL_METADATA = "pkg.torch.onnx.fx_node"
# For example: ...target=torch.ops.aten.scatter_reduce.two](args = (%x, 0, %i, %v, mean), ...
_SCATTER_REDUCE = re.compile(r"target=torch\.ops\.aten\.scatter_reduce\.two\].*, '?(\w+)'?\), kw")
_WITHOUT_SELF = re.compile(r"include_self'?: False")


def _recorded_call(node: Node) -> str:
    return next((e.value for e in node.proto.metadata_props if e.key == _CALL_METADATA), "")


def is_from_torch(node: Node) -> bool:
    return "torch.ops.aten.scatter" in _recorded_call(node)


def recover_scatter(node: Node, reduction: str) -> tuple[Tensor, str, bool]:
    """The data, the reduction and `include_self` of the scatter that ends in this node."""
    call = _recorded_call(node)
    recorded = match[1] if (match := _SCATTER_REDUCE.search(call)) else None
    without_self = bool(recorded and _WITHOUT_SELF.search(call))
    seed = _seed_before(node) if without_self else None
    if recorded == "mean" and reduction == "update" and not (without_self and _writes_zeros(node)):
        name = name_of(node.proto)
        logger.warning("%s: restored a mean that torch.onnx.export wrote as an overwrite", name)
        return (seed or node).inputs[0], "mean", not without_self
    if seed and (recorded, reduction) in (("amax", "max"), ("amin", "min")):
        return seed.inputs[0], reduction, False
    return node.inputs[0], reduction, True


def _seed_before(node: Node) -> Node | None:
    """The scatter that made this one's data, if it reaches exactly the same cells."""
    seed = node.producer(0, "ScatterElements")
    if seed is None or seed.inputs[1] is not node.inputs[1]:
        return None
    axes = {node.inputs[0].axis(each.attributes.get("axis", 0)) for each in (seed, node)}
    return seed if len(axes) == 1 else None


def _writes_zeros(node: Node) -> bool:
    if node.producer(2, "ConstantOfShape"):
        return True
    expand = node.producer(2, "Expand")
    array = (expand.inputs[0] if expand else node.inputs[2]).array
    return array is not None and not array.any()
