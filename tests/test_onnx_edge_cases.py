"""ONNX graphs at the ends of their ranges: infinities, empty tensors, and sizes from data."""

import itertools

import numpy as np
import onnx
import onnx.reference
import pytest
from tvm import relax, te, tirx

import tvm_scatter as ts
from tests.onnx_graphs import assert_matches_onnxruntime, assert_outputs, build, floats, parse
from tvm_scatter.frontends import tensors as T

INF, NAN, LEAST = np.inf, np.nan, -(2**63)
f32, i64 = np.float32, np.int64


def run(nodes, *arrays, outputs="y", opset=21):
    """`nodes` on inputs a, b, c, ... of these arrays' types and shapes."""
    names = {"float32": "float", "float64": "double"}
    declared = [
        f"{names.get(x.dtype.name, x.dtype.name)}{list(x.shape) if x.ndim else ''} {name}"
        for x, name in zip(arrays, "abcde", strict=False)
    ]
    results = ", ".join(f"float[] {name}" for name in outputs)
    return build(parse(f"({', '.join(declared)}) => ({results}) {{ {nodes} }}", opset))(*arrays)


BOXES = f32([[[0, 0, 1, 1], [5, 5, 6, 6]]])
KNOWN_VALUES = [
    ("y = ArgMax(a)", [np.uint8([0, 0, 0])], i64([0])),
    ("y = ArgMax(a)", [f32([-INF, -INF])], i64([0])),
    ("y = ArgMin(a)", [np.uint64([2**64 - 1, 2**63, 2**63 + 1])], i64([1])),
    ("y = ReduceMax(a)", [f32([-INF, -INF])], f32([-INF])),
    ("y = ReduceMax(a)", [f32([])], f32([-INF])),
    ("y = ReduceMin(a)", [f32([1, NAN, 0])], f32([NAN])),
    ("y = Relu(a)", [f32([NAN, -1])], f32([NAN, 0])),
    ("t = Less(a, b) y = Not(t)", [f32([NAN]), f32([0])], np.array([True])),
    (
        "y = Max(a, b)",
        [np.array([x, 1], "bfloat16") for x in (NAN, 2)],
        np.array([NAN, 1], "bfloat16"),
    ),
    ("y = Sub(a, a)", [f32([INF, 1])], f32([NAN, 0])),
    ("y = Equal(a, a)", [f32([NAN, 1])], np.array([False, True])),
    ("y = IsInf <detect_negative = 0> (a)", [f32([INF, -INF])], np.array([True, False])),
    ("y = Neg(a)", [np.int32([5, -(2**31)])], np.int32([-5, -(2**31)])),
    ("y = Sub(a, b)", [np.uint32([1]), np.uint32([2])], np.uint32([2**32 - 1])),
    ("y = Div(a, b)", [i64([LEAST, -7]), i64([-1, 2])], i64([LEAST, -3])),
    ("y = Mod(a, b)", [i64([LEAST, -7]), i64([-1, 2])], i64([0, 1])),
    ("y = Pow(a, b)", [i64([3, -1, 2]), i64([39, -3, -1])], i64([3**39, -1, 0])),
    ("y = Gemm <alpha = 0.5> (a, a)", [np.int32([[3, 1], [0, 2]])], np.int32([[4, 2], [0, 2]])),
    (
        "y = NonMaxSuppression(a, b, c)",
        [BOXES, f32([[[2, 1]]]), i64([5])],
        i64([[0, 0, 0], [0, 0, 1]]),
    ),
    (
        "y = NonMaxSuppression(a, b, c)",
        [BOXES[:, :0], f32([[[]]]), i64([5])],
        np.zeros((0, 3), i64),
    ),
    ("y = NonZero(a)", [np.zeros((2, 0), f32)], np.zeros((2, 0), i64)),
    ("y = GatherND(a, b)", [f32([1, 2]), np.zeros((0, 1), i64)], f32([])),
    ("y = ScatterND(a, b, c)", [f32([1, 2]), np.zeros((0, 1), i64), f32([])], f32([1, 2])),
    ("y = Expand(a, b)", [f32([]), i64([2, 0])], np.zeros((2, 0), f32)),
    ("y = Softmax(a)", [np.zeros((2, 0), f32)], np.zeros((2, 0), f32)),
    ("y = MatMul(a, b)", [np.zeros((1, 0), f32), np.zeros((0, 2), f32)], f32([[0, 0]])),
    ("t = Range(a, b, c) y = Cast <to = 1> (t)", [i64(0), i64(3), i64(1)], f32([0, 1, 2])),
    ("y = Range(a, b, c)", [i64(4), i64(-1), i64(-2)], i64([4, 2, 0])),
    ("y = Slice(a, b, c)", [f32([1, 2]), i64([LEAST]), i64([2**63 - 1])], f32([1, 2])),
    ("y = Reshape(a, b)", [f32([[1, 2, 3, 4]]), i64([0, 2, -1])], f32([[[1, 2], [3, 4]]])),
    ("y = Pad(a, b)", [f32([1, 2, 3]), i64([-1, 2])], f32([2, 3, 0, 0])),
    ('y = Pad <mode = "reflect"> (a, b)', [f32([1, 2, 3]), i64([2, -1])], f32([1, 2, 1, 2])),
]


@pytest.mark.parametrize(
    ("nodes", "inputs", "expected"), KNOWN_VALUES, ids=[x[0] for x in KNOWN_VALUES]
)
def test_known_values(nodes, inputs, expected, capfd):
    assert_outputs(run(nodes, *inputs), [expected], rtol=0, atol=0)
    assert capfd.readouterr() == ("", "")


ERRORS = [
    ("y = Div(a, b)", [i64([1, 2]), i64([1, 0])], ZeroDivisionError, "y: integer division"),
    ("y = Mod(a, b)", [np.uint8([1]), np.uint8([0])], ZeroDivisionError, "by zero"),
    ("y = Range(a, b, c)", [i64(0), i64(3), i64(0)], ValueError, "step cannot be 0"),
    ("y = ConstantOfShape(a)", [i64([2**62, 4])], ValueError, "too large"),
    ("y = ConstantOfShape(a)", [i64([2**46])], MemoryError, "more memory"),
    ("y = Pad(a, b)", [f32([1]), i64([-2, 0])], ValueError, "negative size -1"),
    ("y = Gather(a, b)", [f32([]), i64([0])], IndexError, r"\[0, 0\)"),
    ("y = ScatterND(a, b, c)", [f32([]), i64([[3]]), f32([1])], IndexError, "index 3"),
    ("y = TopK(a, b)", [f32([1]), i64([2])], ValueError, "cannot take 2 of 1"),
    ("y = TensorScatter(a, b, c)", [floats(1, 4, 2), floats(1, 1, 2), i64([-1])], IndexError, "-1"),
]


@pytest.mark.parametrize(
    ("nodes", "inputs", "error", "message"), ERRORS, ids=[x[0] for x in ERRORS]
)
def test_errors(nodes, inputs, error, message):
    with pytest.raises(error, match=message):
        run(nodes, *inputs, opset=24)


def test_layer_normalization_gives_its_statistics():
    x = f32([[1, 3], [10_001, 10_003]])
    _, mean, inverse = run("y, m, s = LayerNormalization(a, b)", x, f32([1, 1]), outputs="yms")
    assert_outputs((mean, inverse), [f32([[2], [10_002]]), f32([[1], [1]])])


def test_a_computed_size_is_not_planned_at_its_bound():
    model = build("""(int64[1] a, int64[1] b) => (float[] y) <int64[1] one = {1}, int64[1] end = {999}> {
        area = Mul(a, b) count = Sub(area, one) first = Sub(a, one)
        zeros = ConstantOfShape(count) rest = Slice(zeros, first, end) y = Softplus(rest)
    }""")
    assert_outputs(model(i64([2]), i64([3])), [np.full(4, np.log(2), f32)])


def masked(layers):
    steps = (f"t{n} = Mul(x{n}, mask) x{n + 1} = Add(t{n}, x{n})" for n in range(layers))
    return parse(f"(float[N] x0, float[M] mask) => (float[] x{layers}) {{ {' '.join(steps)} }}")


def shrinking(layers):
    steps = (
        f"t{n} = Slice(x{n}, one, cut) x{n + 1} = Concat <axis = 0> (t{n}, t{n})"
        for n in range(layers)
    )
    return parse(
        f"(float[N] x0, int64[1] cut) => (float[] x{layers}) <int64[1] one = {{1}}> {{ {' '.join(steps)} }}"
    )


@pytest.mark.parametrize(
    ("graph", "samples"),
    [
        (masked, [[floats(a), floats(b) / 4] for a, b in [(3, 3), (1, 2), (2, 1), (0, 1)]]),
        (shrinking, [[floats(5), i64([cut])] for cut in (4, -3, 0)]),
    ],
)
def test_sizes_do_not_nest(graph, samples):
    """The module grows in proportion to the graph."""
    short, long = (len(ts.from_onnx(graph(layers))[0]["main"].script()) for layers in (20, 80))
    assert long < 4.6 * short
    assert_matches_onnxruntime(graph(10), samples)


@pytest.mark.parametrize("operator", ["RandomUniform", "RandomNormal"])
def test_random_numbers(operator, tmp_path):
    bounds = "low = 1.0, high = 3.0" if "Uniform" in operator else "mean = 2.0, scale = 0.57735"
    proto = parse(f"""(float[N] x) => (float[] seeded, float[] a, float[] b) {{
        seeded = {operator} <shape = [20000], seed = 5.0, {bounds}> ()
        a = {operator}Like <{bounds}> (x)
        b = {operator}Like <{bounds}> (x)
    }}""")
    build(proto).save(tmp_path / "noise.tar")
    one, other = (ts.load(tmp_path / "noise.tar") for _ in range(2))
    x = np.zeros(20_000, f32)
    first, second, (again, *elsewhere) = one(x), one(x), other(x)
    np.testing.assert_array_equal(again, first[0])
    draws = np.array([*first, *second, *elsewhere, np.roll(first[0], 1)])
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(len(draws)), atol=0.05)
    np.testing.assert_allclose([draws.mean(1) - 2, draws.var(1) - 1 / 3], 0, atol=0.03)
    if "Uniform" in operator:
        assert draws.min() >= 1 and draws.max() < 3
    else:
        assert 0.04 < np.mean(np.abs(draws - 2) > 2 * 0.57735) < 0.05


def test_bernoulli():
    chances = np.tile(f32([0, 0.25, 1]), (10_000, 1))
    np.testing.assert_allclose(run("y = Bernoulli(a)", chances).mean(0), chances[0], atol=0.03)


@pytest.mark.parametrize("kind", ["FLOAT8E4M3FN", "FLOAT8E5M2"])
def test_a_float8_cache_keeps_its_bits(kind):
    code = getattr(onnx.TensorProto, kind)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    proto = parse(
        f"""({kind.lower()}[1, 128, 2] cache, float[1, S, 2] new, int64[1] at) => (float[] y, float[] z) {{
        narrow = Cast <to = {code}> (new) y = TensorScatter(cache, narrow, at)
        z = Transpose(y)
    }}""",
        opset=24,
    )
    cache, new = np.arange(256, dtype="uint8").view(dtype).reshape(1, 128, 2), floats(1, 3, 2)
    expected = cache.copy()
    expected[:, 5:8] = new.astype(dtype)
    written, moved = build(proto)(cache, new, i64([5]))
    assert (written.tobytes(), moved.tobytes()) == (expected.tobytes(), expected.T.tobytes())


def test_one_refusal_tells_all():
    proto = parse("""(float[2, 2] x, int64[1] axes) => (float[] out) {
        [first] a = Det(x)
        [second] b = ReduceSum(x, axes)
        [third] c = Relu <slope = 2> (b)
        [fourth] d = Pad <mode = "mirror"> (c, axes)
        [fifth] e = Cast <to = 22> (a)
        [sixth] out = Elu <beta = 1.0> (e)
    }""")
    with pytest.raises(NotImplementedError) as refusal:
        ts.from_onnx(proto)
    assert [line.strip() for line in str(refusal.value).splitlines()[1:-1]] == [
        "Det (node 'first')",
        "Cast: tensors of type int4 are not supported (node 'fifth')",
        "Elu: the attribute beta is not supported (node 'sixth')",
        "Pad: mode='mirror' is not supported (node 'fourth')",
        "ReduceSum: axes must be constant (node 'second')",
        "Relu: the attribute slope is not supported (node 'third')",
    ]


def test_custom_converters():
    converters = {
        "mine.Twice": lambda inputs, attributes: relax.op.concat(
            [inputs[0]] * 2, attributes["axis"]
        ),
        "Relu": lambda inputs, _: [relax.op.negative(inputs[0])],
    }
    graph = (
        "(float[N] x) => (float[] y) { a = mine.Twice <axis = 0> (x) b = Relu(a) y = Add(b, b) }"
    )
    assert build(graph, custom_convert_map=converters)(f32([1, 2])).tolist() == [-2, -4, -2, -4]


def test_a_failure_inside_tvm_names_its_node():
    def unbuildable(inputs, _):
        def stage(x):
            return te.compute(
                x.shape, lambda i: tirx.call_intrin("float32", "tirx.tvm_warp_activemask") + x[i]
            )

        return T.current().builder.call_te(stage, inputs[0])

    graph = '(float[2] x) => (float[] y) { ["/net/odd.1"] y = mine.Odd(x) }'
    with pytest.raises(RuntimeError, match=r"cannot build node '/net/odd\.1'"):
        build(graph, custom_convert_map={"mine.Odd": unbuildable})


def test_names_stay_text():
    graph = r'(int64["a b{}"] x) => (int64[] y) { ["{0}%s\"é"] y = Div(x, x) }'
    with pytest.raises(ZeroDivisionError, match=r'\{0\}%s"'):
        build(graph)(i64([0]))


def test_slices_match_numpy():
    model = build("""(float[N] x, int64[1] a, int64[1] b, int64[1] c) => (float[] y) <int64[1] axis = {0}> {
        y = Slice(x, a, b, axis, c)
    }""")
    ends = -4, -1, 0, 1, 3, 9
    for size, start, stop, step in itertools.product((0, 1, 4), ends, ends, (-2, -1, 1, 3)):
        x = floats(size)
        first = max(start, -size) if size else start  # unlike NumPy, ONNX starts at 0 at the least
        assert (
            model(x, i64([start]), i64([stop]), i64([step])).tolist() == x[first:stop:step].tolist()
        )
