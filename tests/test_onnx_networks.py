"""Small graphs with the constructs of speech models, detectors and exported loops."""

import numpy as np
import onnx
import pytest

import tvm_scatter as ts
from tests.cases import FULL
from tests.onnx_graphs import assert_matches_onnxruntime, assert_outputs, build, floats, parse
from tvm_scatter.cli import main as tvmc

f32, i64 = np.float32, np.int64


def with_weights(text, opset=18, **shapes):
    proto = parse(text, opset)
    for name, shape in shapes.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(floats(*shape) / 2, name))
    return proto


# As in a VITS voice: a masked encoder with relative attention, a spline on the values inside an
# interval, durations that set the length of the result, noise, and an upsampling decoder.
SPEECH = """(int64[B, T] ids, int64[B] lengths, float[1] noise) => (float[] wave)
    <int64 i0 = {0}, int64 i1 = {1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},
     int64[2] both = {1, 2}, int64[1] end = {9223372036854775807}, float f1 = {1}> {
    embedded = Gather(table, ids)
    x = Transpose <perm = [0, 2, 1]> (embedded)
    batch = Shape <end = 1> (ids)
    t = Shape <start = 1> (ids)
    count = Squeeze(t, zero)
    places = Range(i0, count, i1)
    limits = Unsqueeze(lengths, both)
    inside = Less(places, limits)
    mask = Cast <to = 1> (inside)
    masked = Mul(x, mask)
    h = Conv <pads = [1, 1]> (masked, encoder)

    scores = MatMul(embedded, h)
    wider = Sub(t, one)
    pads = Concat <axis = 0> (zero, zero, zero, zero, zero, wider)
    padded = Pad(scores, pads)
    cells = Add(t, wider)
    skewed_shape = Concat <axis = 0> (batch, cells, t)
    skewed = Reshape(padded, skewed_shape)
    relative = Slice(skewed, wider, end, one)
    weights = Softmax(relative)
    mixed = MatMul(h, weights)

    magnitude = Abs(mixed)
    is_small = LessOrEqual(magnitude, f1)
    found = NonZero(is_small)
    at = Transpose(found)
    chosen = GatherND(mixed, at)
    bent = Softplus(chosen)
    flowed = ScatterND(mixed, at, bent)

    level = ReduceMean(flowed, one)
    raised = Exp(level)
    rounded = Ceil(raised)
    durations = Mul(rounded, mask)
    ends = CumSum(durations, two)
    longest = ReduceMax <keepdims = 0> (ends)
    total = Cast <to = 7> (longest)
    whole = Range(i0, total, i1)
    column = Unsqueeze(whole, one)
    frames = Cast <to = 1> (column)
    starts = Sub(ends, durations)
    begun = GreaterOrEqual(frames, starts)
    running = Less(frames, ends)
    on = And(begun, running)
    path = Cast <to = 1> (on)
    aligned = Einsum <equation = "bct,bft->bcf"> (flowed, path)
    drawn = RandomNormalLike(aligned)
    scaled = Mul(drawn, noise)
    z = Add(aligned, scaled)
    up = ConvTranspose <strides = [4], pads = [2, 2]> (z, decoder)
    wave = Tanh(up)
}"""


def test_a_speech_model_through_tvmc(tmp_path):
    proto = with_weights(SPEECH, table=(9, 4), encoder=(4, 4, 3), decoder=(4, 1, 8))
    rng = np.random.default_rng(0)
    lengths = [1], [7], [5, 2]
    samples = [[rng.integers(9, size=(len(n), max(n))), i64(n), f32([0])] for n in lengths]
    model = assert_matches_onnxruntime(proto, samples, atol=1e-5)
    ids, lengths, _ = samples[1]
    assert not np.allclose(*(model(ids, lengths, f32([1])) for _ in range(2)))

    source, package, inputs, outputs = (
        str(tmp_path / x) for x in ("m.onnx", "m.tar", "i.npz", "o.npz")
    )
    onnx.save(proto, source)
    np.savez(inputs, ids=ids, lengths=lengths, noise=f32([0]))
    assert tvmc(["compile", source, "-o", package]) == 0
    assert tvmc(["run", package, "--inputs", inputs, "--outputs", outputs]) == 0
    np.testing.assert_array_equal(np.load(outputs)["output_0"], model(*samples[1]))


@pytest.mark.skipif(not FULL, reason="downloads a model")
def test_a_published_voice():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    rng = np.random.default_rng(0)
    samples = [[rng.integers(1, 100, (1, n)), i64([n]), f32([0, 1, 0])] for n in (1, 4, 23, 90)]
    assert_matches_onnxruntime(onnx.load(path), samples, atol=1e-3)


def test_a_detector_that_decodes_by_slice_assignment():
    torch = pytest.importorskip("torch")

    class Detector(torch.nn.Module):
        def forward(self, raw, anchors):
            boxes = torch.zeros_like(raw[..., :4])
            boxes[..., :2] = anchors + raw[..., :2] - raw[..., 2:4].exp()
            boxes[..., 2:] = anchors + raw[..., :2] + raw[..., 2:4].exp()
            return boxes, raw[..., 4:].sigmoid().transpose(1, 2)

    example = torch.zeros(2, 5, 7), torch.zeros(5, 2)
    options = {"dynamic_shapes": ({1: "n"}, {0: "n"}), "output_names": ["boxes", "scores"]}
    proto = ts.export_onnx(Detector().eval(), example, **options).model_proto
    tail = parse("""() => (int64[] kept) <int64[1] most = {20}, float[1] iou = {0.4}, float[1] least = {0.6}> {
        kept = NonMaxSuppression(boxes, scores, most, iou, least)
    }""").graph
    for field in ("node", "initializer", "output"):
        getattr(proto.graph, field).extend(getattr(tail, field))
    assert_matches_onnxruntime(proto, [[floats(2, n, 7), floats(n, 2) * 3] for n in (1, 30, 400)])


ROW_LOOP = """(float[N, 3] x, int64[E] at, float[E, 3] rows) => (float[] out) <int64[2] both = {0, 1}, int64[1] first = {0}> {
    length = Size(at)
    out = Loop(length, "", x) <body = step (int64 i, bool go, float[N, 3] held) => (bool go_on, float[] next) {
        go_on = Identity(go)
        place = Gather(at, i)
        new = Gather(rows, i)
        old = Gather(held, place)
        sum = Add(old, new)
        tuple = Unsqueeze(place, both)
        row = Unsqueeze(sum, first)
        next = ScatterND(held, tuple, row)
    }>
}"""


def test_a_loop_updates_in_place():
    model = build(ROW_LOOP)
    assert "in place" in model.report[0]
    for rows, count in [(2, 0), (1, 1), (5, 9), (200_000, 100_000)]:  # too deep for plain recursion
        x, updates = floats(rows, 3), floats(count, 3)
        at, expected = np.random.default_rng(0).integers(rows, size=count), x.copy()
        np.add.at(expected, at, updates)
        assert_outputs(model(x, at, updates), [expected])
        np.testing.assert_array_equal(x, floats(rows, 3))


LOOPS = {
    "ends by its data, grows a value and stacks another": (
        """(float[2] x, float limit) => (float[] last, float[] grown, float[] all) {
            start = ReduceSum <keepdims = 0> (x)
            begin = Less(start, limit)
            last, grown, all = Loop("", begin, x, x) <body = step (int64 i, bool go, float[2] a, float[?] b)
                => (bool go_on, float[2] next, float[?] longer, float[2] each) <float one = {1}> {
                next = Add(a, one)
                longer = Concat <axis = 0> (b, next)
                each = Mul(a, x)
                sum = ReduceSum <keepdims = 0> (next)
                go_on = Less(sum, limit)
            }>
        }""",
        [[f32([1, 2]), np.array(limit, f32)] for limit in (0, 4, 40, 300)],
    ),
    "swaps values that start as one constant": (
        """(int64 n) => (float[] a, float[] b) <float[3] zeros = {0, 0, 0}, int64[1] at = {1}, float[1] one = {1}> {
            a, b = Loop(n, "", zeros, zeros) <body = step (int64 i, bool go, float[3] p, float[3] q)
                => (bool go_on, float[3] r, float[3] s) {
                go_on = Identity(go)
                r = ScatterElements <reduction = "add"> (q, at, one)
                s = Identity(p)
            }>
        }""",
        [[np.array(n)] for n in (3, 0, 1, 3)],
    ),
    "nests a branch and a scan": (
        """(int64 n, float[N, 2] x) => (float[] out) <int64 two = {2}, int64 none = {0}, float[2] zeros = {0, 0}> {
            out = Loop(n, "", x) <body = step (int64 i, bool go, float[N, 2] a) => (bool go_on, float[N, 2] next) {
                go_on = Identity(go)
                rest = Mod(i, two)
                even = Equal(rest, none)
                next = If(even) <
                    then_branch = t () => (float[N, 2] sums) {
                        total, sums = Scan <num_scan_inputs = 1, scan_input_directions = [1], body = s (float[2] u, float[2] v)
                            => (float[2] w, float[2] z) { w = Add(u, v) z = Identity(w) }> (zeros, a)
                    },
                    else_branch = e () => (float[N, 2] same) { same = Identity(x) }
                >
            }>
        }""",
        [[np.array(n), floats(rows, 2)] for n, rows in [(1, 3), (2, 1), (5, 4)]],
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name):
    assert_matches_onnxruntime(*LOOPS[name])


def test_each_step_of_a_loop_draws_anew():
    drawn = build("""(int64 n) => (float[] all) {
        all = Loop(n, "") <body = step (int64 i, bool go) => (bool go_on, float[2] each) {
            go_on = Identity(go)
            each = RandomUniform <shape = [2], seed = 1.0> ()
        }>
    }""")(np.array(20))
    assert len(np.unique(drawn)) == 40


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("LSTM", 4, "clip = 0.9"),
        ("GRU", 3, "linear_before_reset = 1"),
        ("RNN", 1, 'activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3]'),
    ],
)
def test_recurrent_layers_with_lengths(kind, gates, attributes):
    proto = with_weights(
        f"""(float[T, B, 2] x, int32[B] lengths) => (float[] all, float[] last) {{
            all, last = {kind} <hidden_size = 3, direction = "bidirectional", {attributes}> (x, w, r, b, lengths)
        }}""",
        w=(2, 3 * gates, 2),
        r=(2, 3 * gates, 3),
        b=(2, 6 * gates),
    )
    samples = [[floats(max(n), len(n), 2), np.int32(n)] for n in ([1], [5, 2, 4])]
    assert_matches_onnxruntime(proto, samples, atol=1e-5)


@pytest.mark.parametrize("length", [400, 67 * 2])
def test_long_fourier_transforms(length):
    x = floats(2, length, 2)
    expected = np.fft.fft(x[..., 0] + 1j * x[..., 1])
    result = build(parse(f"(float[B, {length}, 2] x) => (float[] y) {{ y = DFT(x) }}", 20))(x)
    assert_outputs(result, [np.stack([expected.real, expected.imag], -1)], atol=1e-4)


# Each node, and the shapes of its inputs; an array is given as it is.
MASK, IDS = np.int32([[1, 1, 1], [1, 1, 0]]), np.int32([[0, 1, 2], [2, 2, 0]])
NODES = {
    "y = com.microsoft.BiasGelu(a, b)": [(2, 3, 4), (4,)],
    "y = com.microsoft.FastGelu(a, b)": [(2, 3, 4), (4,)],
    "y = com.microsoft.SkipLayerNormalization(a, b, c, d, e)": [
        (2, 3, 4),
        (2, 3, 4),
        (4,),
        (4,),
        (4,),
    ],
    "y = com.microsoft.Attention <num_heads = 2> (a, b, c, d)": [(2, 3, 4), (4, 12), (12,), MASK],
    "y = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (a, b, c, d)": [
        (2, 3, 4),
        (4, 12),
        (12,),
        MASK.sum(1, "int32"),
    ],
    'y, z = com.microsoft.EmbedLayerNormalization(a, "", b, c, "", d, e)': [
        IDS,
        (3, 4),
        (5, 4),
        (4,),
        (4,),
    ],
    "y = com.microsoft.MatMulInteger16(a, a)": [np.int16([[300, -2], [5, 900]])],
    "y = MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (a, b)": [
        (2, 2, 6, 7),
        f32([[1, 1, 2, 9, 11], [0, 20, 0, 30, 3]]),
    ],
    "y = ConvTranspose <group = 2, strides = [3, 2], dilations = [2, 1], output_padding = [1, 0], pads = [1, 0, 0, 2]> (a, b, c)": [
        (1, 4, 3, 4),
        (4, 3, 2, 3),
        (6,),
    ],
    "y = AveragePool <kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1> (a)": [
        (1, 2, 6)
    ],
    'y = GridSample <padding_mode = "reflection", mode = "bicubic"> (a, b)': [
        (1, 2, 3, 4),
        (1, 5, 2, 2),
    ],
    'y = GridSample <padding_mode = "border", mode = "bicubic"> (a, b)': [
        (1, 2, 3, 4),
        (1, 5, 2, 2),
    ],
    "s = SplitToSequence <keepdims = 0> (a) t = SequenceErase(s) u = SequenceInsert(t, b) y = ConcatFromSequence <axis = 1, new_axis = 1> (u)": [
        (3, 2),
        (2,),
    ],
}


@pytest.mark.parametrize("nodes", NODES)
def test_operators_without_node_tests(nodes):
    arrays = [floats(*x) if isinstance(x, tuple) else x for x in NODES[nodes]]
    proto = parse(f"() => (float[] y) {{ {nodes} }}")
    proto.graph.output[0].ClearField("type")
    for name, x in zip("abcde", arrays, strict=False):
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
    assert_matches_onnxruntime(proto, [arrays], atol=1e-5)
