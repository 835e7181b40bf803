"""from_onnx: the scatter operators, its arguments, and files."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.reference
import pytest
import tvm
from tvm import relax

import tvm_scatter as ts
from tests.onnx_graphs import (
    ROWS_ADD,
    assert_outputs,
    build,
    check_case,
    node_cases,
    parse,
    rows_add,
    rows_add_inputs,
)

SCATTER_CASES = [case for case in node_cases() if "Scatter" in case.model.graph.node[0].op_type]
NAN = float("nan")


def scatter_model(op_type, *arrays, **attributes):
    inputs = [
        onnx.helper.make_tensor_value_info(
            f"x{number}", onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for number, array in enumerate(arrays)
    ]
    node = onnx.helper.make_node(op_type, [value.name for value in inputs], ["out"], **attributes)
    graph = onnx.helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name="out")])
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 29)])


def scatter(op_type, dtype, data, indices, updates, **attributes):
    arrays = np.array(data, dtype), np.array(indices), np.array(updates, dtype)
    return build(scatter_model(op_type, *arrays, **attributes))(*arrays)


def operators(module):
    bindings = [binding for block in module["main"].body.blocks for binding in block.bindings]
    return [b.value.op.name for b in bindings if isinstance(b.value, relax.Call)]


def test_the_installed_onnx_has_its_scatter_cases():
    assert len(SCATTER_CASES) >= 24


@pytest.mark.parametrize("case", SCATTER_CASES, ids=lambda case: case.name)
def test_onnx_node_case(case):
    check_case(case)


@pytest.mark.parametrize(
    ("reduction", "dtype", "data", "indices", "updates", "expected"),
    [
        ("mean", "float32", [0], [0, 0, 0], [4, 8, 12], [6]),
        ("mean", "int32", [1], [0, 0], [-4, -5], [-3]),
        ("mean", "int8", [120], [0], [110], [115]),
        ("max", "float32", [1], [0, 0], [NAN, 2], [NAN]),
        ("add", "float16", [0], [0] * 3000, [1] * 3000, [3000]),
        ("add", "bfloat16", [0], [0] * 1024, [1] * 1024, [1024]),
        ("add", "bool", [False, True], [0, 1], [True, True], [True, True]),
        ("none", "float32", [0, 0], [1, -1], [1, 2], [0, 2]),
        ("add", "float32", [1, 2], np.zeros(0, "int64"), [], [1, 2]),
    ],
)
def test_reduction_rules(reduction, dtype, data, indices, updates, expected):
    result = scatter("ScatterElements", dtype, data, indices, updates, reduction=reduction)
    assert_outputs(result, [np.array(expected, dtype)], rtol=0, atol=0)


def test_indices_smaller_than_data():
    data, indices = np.zeros((2, 2, 3)), np.zeros((1, 2, 2), "int64")
    result = scatter("ScatterElements", "float32", data, indices, indices + 1, reduction="add")
    assert result.tolist() == [[[1, 1, 0], [1, 1, 0]], [[0, 0, 0], [0, 0, 0]]]


def test_negative_coordinate():
    result = scatter("ScatterND", "float32", np.zeros((2, 3)), [[1, -1]], [5])
    assert result.tolist() == [[0, 0, 0], [0, 0, 5]]


@pytest.mark.parametrize(
    ("shape", "indices", "axis"), [((2, 3), [[4], [0]], 1), ((4,), [2**40], 0), ((4,), [-5], 0)]
)
def test_index_out_of_range(shape, indices, axis):
    with pytest.raises(IndexError, match=str(np.ravel(indices)[0])):
        scatter("ScatterElements", "float32", np.zeros(shape), indices, indices, axis=axis)


@pytest.mark.parametrize("unnamed", ["?", '"?"', '"None"'])
def test_unnamed_sizes_are_independent(unnamed):
    model = build(ROWS_ADD.replace("N,", f"{unnamed},").replace("E,", f"{unnamed},"))
    for rows, entries in [(4, 6), (9, 2), (1, 0)]:
        inputs = rows_add_inputs(rows, entries)
        assert_outputs(model(*inputs.values()), [rows_add(**inputs)])
    data, index, updates = rows_add_inputs().values()
    with pytest.raises(ValueError, match=r"updates of .*expected shape \(6, 3\), got \(5, 3\)"):
        model(data, index, updates[:-1])


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter_with_dynamic_sizes(mode):
    proto = parse(
        f"""(float[B, 2, L, 3] cache, float[B, 2, S, 3] new, int64[B] at) => (float[] out) {{
            out = TensorScatter <mode = "{mode}"> (cache, new, at)
        }}""",
        opset=24,
    )
    model, reference = build(proto), onnx.reference.ReferenceEvaluator(proto)
    generator = np.random.default_rng(0)
    cache, new = generator.random((2, 2, 5, 3), "f"), generator.random((2, 2, 2, 3), "f")

    def check(at):
        inputs = {"cache": cache, "new": new, "at": np.array(at)}
        assert_outputs(model(*inputs.values()), reference.run(None, inputs))

    check([0, 3])
    if mode == "circular":
        check([4, 13])
    else:
        with pytest.raises(IndexError):
            model(cache, new, np.array([4, 0]))


@pytest.mark.parametrize(
    ("order", "depth"), [([2, 0, 1, 3], 1), ([2, 1, 0, 3], 1), ([1, 2, 3, 0], 2), ([0, 2, 1, 3], 2)]
)
def test_scatter_between_transposes(order, depth):
    generator = np.random.default_rng(0)
    data = generator.random((2, 3, 4, 5), "f")
    updates = generator.random((2, *data.transpose(order).shape[depth:]), "f")
    proto = parse(f"""(float[2, 3, 4, 5] data, int64[2, {depth}] at, float{[*updates.shape]} new)
        => (float[] out) {{
        front = Transpose <perm = {order}> (data)
        written = ScatterND(front, at, new)
        out = Transpose <perm = {np.argsort(order).tolist()}> (written)
    }}""")
    inputs = {"data": data, "at": np.array([[1, 0], [0, 1]])[:, :depth], "new": updates}
    expected = onnx.reference.ReferenceEvaluator(proto).run(None, inputs)
    assert_outputs(build(proto)(*inputs.values()), expected)
    if order != [0, 2, 1, 3]:  # only the updates are transposed, never the data
        simplified = ts.transform.SimplifyScatters()(ts.from_onnx(proto)[0])
        assert operators(simplified).count("relax.permute_dims") == 1


@pytest.mark.parametrize(("seed", "scatters", "expected"), [(0, 1, [5, 7]), (1, 2, [6, 7])])
def test_an_identity_seed_becomes_include_self_false(seed, scatters, expected):
    proto = parse(f"""(float[2] data, int64[2] at, float[2] new) => (float[2] out)
        <float[2] seed = {{{seed}, {seed}}}> {{
        seeded = ScatterElements(data, at, seed)
        out = ScatterElements <reduction = "add"> (seeded, at, new)
    }}""")
    assert len(build(proto).report) == scatters
    result = build(proto)(np.float32([NAN, 7]), np.int64([0, 0]), np.float32([2, 3]))
    assert result.tolist() == expected


def test_shape_and_dtype_arguments():
    types = {"index": "int32"}
    model = build(ROWS_ADD, shape={"data": [4, 3], "index": (6, -1)}, dtype=types)
    data, index, updates = model.signature.inputs
    assert (tuple(data.shape), tuple(updates.shape), index.dtype) == ((4, 3), (6, 3), "int32")
    inputs = rows_add_inputs()
    inputs["index"] = inputs["index"].astype("int32")
    assert_outputs(model(*inputs.values()), [rows_add(**inputs)])


WEIGHTED = """(float[2] x) => (float[] out) <float[2] "w.1" = {3, 4}, int64[2] shape = {2, 1}> {
    product = Mul(x, "w.1")
    out = Reshape(product, shape)
}"""


def test_unfrozen_weights_can_be_replaced():
    assert ts.from_onnx(parse(WEIGHTED))[1] == {}
    module, params = ts.from_onnx(parse(WEIGHTED), freeze_params=False)
    assert {name: array.tolist() for name, array in params.items()} == {"w.1": [3, 4]}
    model = ts.compile(module, params={"w.1": np.float32([5, 6])})
    assert model(np.float32([1, 2])).tolist() == [[5], [12]]


def test_external_data(tmp_path):
    path = tmp_path / "modèle à poids.onnx"
    proto = parse(WEIGHTED)
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([3, 4]), "w.1"))
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert build(path)(np.float32([1, 2])).tolist() == [[3], [8]]
    with pytest.raises(ValueError, match=r"external data of 'w\.1' is not loaded"):
        ts.from_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "weights").write_bytes(b"1234")
    with pytest.raises(ValueError, match="external data"):
        ts.from_onnx(path)
    (tmp_path / "weights").unlink()
    with pytest.raises(ValueError, match=r"external data.*weights"):
        ts.from_onnx(path)


def test_external_data_in_a_cache_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    proto = parse(WEIGHTED)
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([3, 4]), "w.1"))
    onnx.save(proto, blobs / "a1", save_as_external_data=True, location="weights", size_threshold=0)
    (snapshot / "model.onnx").symlink_to("../blobs/a1")
    (snapshot / "weights").symlink_to((blobs / "weights").rename(blobs / "b2"))
    assert build(snapshot / "model.onnx")(np.float32([1, 2])).tolist() == [[3], [8]]
    (snapshot / "weights").unlink()
    (snapshot / "weights").symlink_to((blobs / "b2").rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="external data"):
        ts.from_onnx(snapshot / "model.onnx")


def test_local_functions_are_inlined():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "local": 1]>
        main (float[2] x) => (float[2] out) { out = local.Twice(x) }
        <domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }""")
    assert build(proto)(np.float32([1, 2])).tolist() == [2, 4]


def test_unsupported_operators_are_listed_together():
    proto = parse("""(float[2] x) => (float[2] out) {
        a = Det(x)
        b = mine.Relu(a)
        out = If(b) <
            then_branch = t () => (float[2] y) { y = Multinomial(x) },
            else_branch = e () => (float[2] y) { y = Det(x) }
        >
    }""")
    with pytest.raises(NotImplementedError, match=r"operators: Det, Multinomial, mine\.Relu$"):
        ts.from_onnx(proto)


@pytest.mark.parametrize(
    ("old", "new", "options", "error", "message"),
    [
        ("float", "string", {}, TypeError, "string"),
        ("float", "complex64", {}, TypeError, "complex64"),
        ('"add"', '"median"', {}, ValueError, "ScatterElements.*median"),
        ("float[E, 3]", "float[E, 2]", {}, ValueError, r"updates.*: expected.*3\), got .*2\)"),
        (", updates)", ")", {}, ValueError, "at least 3 inputs"),
        (", updates)", ", typo)", {}, ValueError, "'typo' is used before"),
        ("float[N, 3] data", "float[] data", {}, ValueError, "'data' has no declared rank"),
        ("", "", {"shape": {"dat": [1, 3]}}, ValueError, "no input 'dat'.*'data'"),
        ("", "", {"shape": {"data": [3]}}, ValueError, "'data' has rank 2"),
    ],
)
def test_errors_name_their_cause(old, new, options, error, message, capfd):
    with pytest.raises(error, match=message):
        ts.from_onnx(parse(ROWS_ADD.replace(old, new)), **options)
    assert capfd.readouterr() == ("", "")


def test_builds_with_plain_tvm():
    module, _ = ts.from_onnx(parse(ROWS_ADD))
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    inputs = rows_add_inputs()
    result = machine["main"](*map(tvm.runtime.tensor, inputs.values()))
    assert_outputs(result.numpy(), [rows_add(**inputs)])


def test_needs_no_pytorch_and_prints_nothing(tmp_path):
    onnx.save(parse(ROWS_ADD), tmp_path / "model.onnx")
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["onnxscript"] = None
        from tvm_scatter.cli import main
        shapes = "data:[4,3] index:[6,3]"
        assert main(["compile", sys.argv[1], "-o", sys.argv[2], "--input-shapes", shapes]) == 0
        assert main(["run", sys.argv[2]]) == 0
    """
    command = [sys.executable, "-c", script, tmp_path / "model.onnx", tmp_path / "module.tar"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
