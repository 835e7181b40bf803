"""Small ONNX models for the tests of the importer, the package file and the command."""

import functools
import random
import warnings

import numpy as np
import onnx
import onnx.backend.test.case.node
import onnx.parser
import onnxruntime

import tvm_scatter as ts
from tests.cases import FULL

ROWS_ADD = """(float[N, 3] data, int64[E, 3] index, float[E, 3] updates) => (float[N, 3] out) {
    out = ScatterElements <reduction = "add"> (data, index, updates)
}"""


def parse(graph, opset=18):
    """A model from a graph in ONNX's text syntax, without its name."""
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> main {graph}'
    )


def build(model, **options):
    module, params = ts.from_onnx(parse(model) if isinstance(model, str) else model, **options)
    return ts.compile(module, params=params)


def rows_add_inputs(rows=4, entries=6):
    generator = np.random.default_rng(rows)
    return {
        "data": generator.integers(9, size=(rows, 3)).astype("float32"),
        "index": generator.integers(rows, size=(entries, 3)),
        "updates": generator.integers(9, size=(entries, 3)).astype("float32"),
    }


def rows_add(data, index, updates):
    out = data.copy()
    np.add.at(out, (index, np.arange(3)), updates)
    return out


@functools.cache
def node_cases():
    """The node tests of the installed onnx package whose values are tensors of numbers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = onnx.backend.test.case.node.collect_testcases(None)
    refused = onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING
    return [
        case
        for case in cases
        if "_expanded" not in case.name
        and all(
            value.type.tensor_type.elem_type not in refused
            for value in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def check_case(case, model=None, **tolerances):
    """Run a node test, on `model` if that is a variant of its own with fewer inputs."""
    compiled = build(model or case.model)
    names = [value.name for value in case.model.graph.input]
    for inputs, expected in case.data_sets:
        given = dict(zip(names, map(as_array, inputs), strict=True))
        results = compiled(*(given[spec.name] for spec in compiled.signature.inputs))
        assert_outputs(
            results,
            [as_array(value) for value in expected],
            **{"rtol": case.rtol, "atol": case.atol, **tolerances},
        )


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def assert_matches_onnxruntime(proto, samples, **tolerances):
    """One compiled model, on each list of inputs."""
    proto = parse(proto) if isinstance(proto, str) else proto
    model, session = build(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    for arrays in samples:
        inputs = {value.name: x for value, x in zip(proto.graph.input, arrays, strict=True)}
        assert_outputs(model(*arrays), session.run(None, inputs), **tolerances)
    return model


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32")


def assert_outputs(results, expected, rtol=1e-5, atol=1e-6):
    results = results if isinstance(results, tuple) else (results,)
    for result, value in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (value.shape, value.dtype)
        if "float" in value.dtype.name:
            np.testing.assert_allclose(result.astype(float), value.astype(float), rtol, atol)
        else:
            np.testing.assert_array_equal(result, value)


def share(cases, count):
    """A seeded choice of slow cases, or all of them with TVM_SCATTER_FULL=1."""
    cases = list(cases)
    return cases if FULL else random.Random(0).sample(cases, count)
