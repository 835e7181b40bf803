"""The operators around a scatter, in graphs with symbolic sizes."""

import numpy as np
import pytest

import tvm_scatter as ts
from tests.onnx_graphs import (
    assert_matches_onnxruntime,
    build,
    floats,
    parse,
)

# Each graph, with the inputs to try on it.
GRAPHS = {
    "shape values as outputs and operands": (
        """(float[N, M] x) => (int64[] shape, float[] scaled) {
            shape = Shape(x)
            count = ReduceProd <keepdims = 0> (shape)
            divisor = Cast <to = 1> (count)
            scaled = Div(x, divisor)
        }""",
        [[floats(2, 3)], [floats(5, 1)]],
    ),
    "either side broadcasts at run time": (
        "(float[?, 2] a, float[?, 2] b) => (float[] out) { out = Sub(a, b) }",
        [[floats(a, 2), floats(b, 2) + 1] for a, b in [(3, 3), (1, 4), (4, 1), (1, 0)]],
    ),
    "expand as the TorchScript exporter writes it": (
        """(float[N, 1] x, float[N, M] like) => (float[] out) <int64 no = {-1}, int64 one = {1}> {
            shape = Shape(like)
            kept = Equal(shape, no)
            target = Where(kept, one, shape)
            out = Expand(x, target)
        }""",
        [[floats(3, 1), floats(3, 4)], [floats(1, 1), floats(1, 2)]],
    ),
    "a size from the data": (
        """(int64[N] at, float[N, 2] rows) => (float[] out) <int64[1] one = {1}, int64[1] w = {2}> {
            last = ReduceMax(at)
            count = Add(last, one)
            shape = Concat <axis = 0> (count, w)
            zeros = ConstantOfShape(shape)
            column = Unsqueeze(at, one)
            out = ScatterND <reduction = "add"> (zeros, column, rows)
        }""",
        [[np.array(at), floats(len(at), 2)] for at in ([0, 2, 2], [6])],
    ),
    "slices clamp to symbolic sizes": (
        """(float[N] x) => (float[] a, float[] b, float[] c)
            <int64[1] zero = {0}, int64[1] two = {2}, int64[1] back = {-2},
             int64[1] end = {9223372036854775807}, int64[1] start = {-9223372036854775807}> {
            a = Slice(x, two, end)
            b = Slice(x, back, start, zero, back)
            c = Slice(x, zero, back, zero, two)
        }""",
        [[floats(size)] for size in (2, 3, 7, 8)],
    ),
    "a sort of a dynamic axis": (
        """(float[N] x) => (float[] sums, int64[] order) <int64 axis = {0}> {
            k = Shape(x)
            values, order = TopK(x, k)
            sums = CumSum(values, axis)
        }""",
        [[floats(5)], [floats(1)]],
    ),
    "a scatter after NonZero": (
        """(float[N, 3] x, float[M] values) => (float[] out) <float z = {0}, int64[1] o = {0}> {
            mask = Less(x, z)
            found = NonZero(mask)
            at = Transpose(found)
            count = Shape <end = 1> (at)
            used = Slice(values, o, count)
            out = ScatterND(x, at, used)
        }""",
        [[floats(4, 3), floats(12)], [abs(floats(2, 3)), floats(1)]],
    ),
    "only the branch taken runs": (
        """(bool flag, float[N] x, int64[2] at) => (float[] out) {
            out = If(flag) <
                then_branch = t () => (float[] y) { y = Gather(x, at) },
                else_branch = e () => (float[] y) { y = Neg(x) }
            >
        }""",
        [
            [np.array(True), floats(3), np.array([2, -3])],
            [np.array(False), floats(3), np.array([9, 9])],
        ],
    ),
    "pooling indices with padding": (
        """(float[N, 2, H, 7] x) => (float[] values, int64[] at) {
            values, at = MaxPool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1],
                                  dilations = [1, 2], ceil_mode = 1> (x)
        }""",
        [[floats(2, 2, 6, 7)], [floats(1, 2, 5, 7)]],
    ),
    "fills of infinity": (
        """(float[N] x) => (float[] y) {
            shape = Shape(x)
            y = ConstantOfShape <value = float[1] {-inf}> (shape)
        }""",
        [[floats(3)]],
    ),
    "renamed sizes keep their memory": (
        """(float[?, 2] a, float[?, 2] b) => (float[] out) {
            x = Softmax(a)
            y = Softmax(b)
            first = Concat <axis = 1> (x, y)
            z = Softmax <axis = 0> (b)
            out = Concat <axis = 1> (first, y, z)
        }""",
        [[floats(3, 2), floats(3, 2) * 2]],
    ),
    "extremes keep infinities": (
        "(float[3] a, float[3] b) => (float[] x, float[] y) { x = Max(a, b) y = Min(a, b) }",
        [[np.float32([-np.inf, np.inf, np.nan]), np.float32([-np.inf, np.inf, 1])]],
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_matches_onnxruntime(name):
    assert_matches_onnxruntime(*GRAPHS[name])


def test_a_size_stays_the_same_symbol():
    module, _ = ts.from_onnx(
        parse("""(float[N, 6] x, float[M, 6] y) => (float[] out) <int64[2] rest = {-1, 2}> {
            both = Concat <axis = 0> (x, y)
            rows = Shape <end = 1> (both)
            shape = Concat <axis = 0> (rows, rest)
            out = Reshape(both, shape)
        }""")
    )
    main = module["main"]
    rows, *rest = main.body.body.ty.shape.values
    values = {each.var: each.value for each in main.body.blocks[0].bindings}
    (both,) = (var for var in values if var.name == "both" and "concat" in str(values[var]))
    assert rows.same_as(both.ty.shape[0])
    assert [int(size) for size in rest] == [3, 2]


def test_large_fills_are_not_computed_at_import():
    module, _ = ts.from_onnx(
        parse("() => (float[] out) <int64[1] n = {1000000000000}> { out = ConstantOfShape(n) }")
    )
    assert int(module["main"].body.body.ty.shape[0]) == 10**12


@pytest.mark.parametrize(
    ("operator", "index_shape"), [("Gather", [1]), ("GatherElements", [1, 1]), ("GatherND", [1, 2])]
)
def test_gathers_check_their_indices(operator, index_shape):
    model = build(
        f"(float[N, 3] x, int64{index_shape} i) => (float[] y) {{ y = {operator}(x, i) }}"
    )
    for bad in (3, -4, 2**40):
        with pytest.raises(IndexError, match=str(bad)):
            model(floats(3, 3), np.full(index_shape, bad))


@pytest.mark.parametrize(
    ("node", "second"),
    [
        ("Add(a, b)", floats(4, 3)),
        ("MatMul(a, b)", floats(2, 3)),
        ("Concat <axis = 1> (a, b)", floats(1, 3)),
        ("Reshape(a, b)", np.array([4, 2])),
        ("Expand(a, b)", np.array([-2, 3])),
        ("GatherElements(a, b)", np.zeros((1, 4), "int64")),
    ],
)
def test_sizes_that_do_not_fit_are_errors(node, second):
    kind = "float" if second.dtype == "float32" else "int64"
    shape = "[?, ?]" if second.ndim == 2 else "[2]"
    model = build(f"(float[?, ?] a, {kind}{shape} b) => (float[] out) {{ out = {node} }}")
    with pytest.raises(ValueError, match=r"expected shape|negative size -2"):
        model(floats(2, 3), second)
