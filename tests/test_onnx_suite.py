"""ONNX's own node tests: each is right, or is refused for a known reason.

A seeded share runs by default, and every test with TVM_SCATTER_FULL=1.
"""

import re

import onnx
import pytest

import tvm_scatter as ts
from tests.onnx_graphs import as_array, check_case, node_cases, share
from tvm_scatter.frontends.onnx.operators import CONVERTERS

KNOWN_REFUSALS = re.compile(
    r"tensors of type (u?int[24]|float[46]|float8_e8m0)|quantizing to (u?int[24]|float[46])"
    r"|training|ai\.onnx\.(ml|preview)|DequantizePacked|Det|ImageDecoder|MelWeightMatrix|TfIdf"
    r"|opset 8|is ambiguous|AffineGrid"
)
#: Their expected values carry more of NumPy's rounding than their own tolerance allows.
TOLERANCES = {"test_dft": {"atol": 1e-4}, "test_attention": {"rtol": 2e-3}}
CASES = [case for case in node_cases() if "bernoulli" not in case.name]


def variant(case, dynamic):
    """With the inputs constant that must be; if `dynamic`, with the floats' first size unknown."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    node = model.graph.node[0]
    settings = CONVERTERS[node.op_type].settings if node.op_type in CONVERTERS else {}
    constants = [name for at, name in enumerate(node.input) if at in settings]
    for value, given in zip(model.graph.input, case.data_sets[0][0], strict=True):
        array = as_array(given)
        if value.name in constants:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        elif dynamic and array.dtype.kind == "f" and array.ndim > 1 and node.op_type != "Unique":
            value.type.tensor_type.shape.dim[0].Clear()
    return model


@pytest.mark.parametrize(
    ("case", "dynamic"),
    share([(case, dynamic) for case in CASES for dynamic in (False, True)], 200),
    ids=lambda value: getattr(value, "name", "dynamic" if value else "static"),
)
def test_node_case(case, dynamic):
    tolerances = TOLERANCES.get("_".join(case.name.split("_")[:2]), {})
    if case.name.endswith("_bf16"):
        tolerances = {"rtol": 2**-6}
    try:
        check_case(case, variant(case, dynamic), **tolerances)
    except NotImplementedError as refusal:
        assert KNOWN_REFUSALS.search(str(refusal))


def test_nine_in_ten_cases_convert():
    refused = 0
    for case in CASES:
        try:
            ts.from_onnx(variant(case, dynamic=False))
        except NotImplementedError:
            refused += 1
    assert len(CASES) > 1290 and refused < len(CASES) / 10
