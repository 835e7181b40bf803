"""`from_pytorch`: what it accepts, and PyTorch's rules for indexing and mutation."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.export import Dim
from torch.utils import _pytree as pytree
from tvm import relax

import tvm_scatter as ts
from tests.models import module_of

NAN, INF = math.nan, math.inf


def compiled(function, *inputs, dynamic_shapes=None):
    module = function if isinstance(function, nn.Module) else module_of(function)()
    program = torch.export.export(module, copies(inputs), dynamic_shapes=dynamic_shapes)
    return ts.compile(ts.from_pytorch(program)[0])


def copies(inputs):
    return tuple(x.clone() if torch.is_tensor(x) else x for x in inputs)


def assert_same(model, function, *inputs):
    """The same outputs, and the same changes to the inputs."""
    ours, theirs = copies(inputs), copies(inputs)
    actual, expected = pytree.tree_leaves(model(*ours)), pytree.tree_leaves(function(*theirs))
    torch.testing.assert_close([*actual, *ours], [*expected, *theirs], equal_nan=True)


def check(function, *inputs):
    assert_same(compiled(function, *inputs), function, *inputs)


def numbered(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).view(shape)


# Indexing

ALL = slice(None)
I3, J3 = tensor([2, 0, -2]), tensor([1, 1, 0], dtype=torch.int32)
MASK3, MASK33 = tensor([True, False, True]), numbered(3, 3) % 4 == 0
INDEXINGS = {
    "last axis": ((ALL, ALL, I3), (3, 3, 3)),
    "one value": ((I3, J3, I3), (1,)),
    "slice between": ((I3, ALL, J3), (3, 3)),
    "broadcast indices": ((ALL, I3[:, None], tensor([4, 0])), (3, 2)),
    "surplus dimensions": ((I3,), (1, 1, 3, 1, 5)),
    "strided slice and integer": ((slice(0, 3, 2), 1, I3), (2, 3)),
    "mask and row": ((ALL, MASK3), (5,)),
    "mask and rows": ((MASK33,), (3, 5)),
    "mask and index": ((MASK3, ALL, tensor([4])), (2, 3)),
}


@pytest.mark.parametrize(("key", "shape"), INDEXINGS.values(), ids=INDEXINGS)
def test_indexing(key, shape):
    def read_write_add(x, values, *indices):
        given = iter(indices)
        at = tuple(next(given) if torch.is_tensor(part) else part for part in key)
        read = x[at]
        x[at] = values
        if values.ndim <= read.ndim and all(torch.is_tensor(part) or part == ALL for part in at):
            listed = [part if torch.is_tensor(part) else None for part in at]
            return read, torch.ops.aten.index_put(x, listed, values, True)
        return read

    check(read_write_add, numbered(3, 3, 5), -numbered(*shape) - 1, *filter(torch.is_tensor, key))


def test_slices_before_and_between_indices():
    def write(x, i, j, values):
        x[:, i, :, j] = values
        return x[:, j, :, i]

    check(write, numbered(2, 3, 4, 3, 2), I3, J3, -numbered(3, 2, 4, 2))


def test_mutation_through_views():
    def write(x):
        x[1, ::2] += 1
        x.diagonal(1).mul_(2)
        x.t()[0] = 7
        x.as_strided((2, 2), (1, 4), 5).neg_()
        return x.sum()

    check(write, numbered(4, 4))


NEGATIVE_INDICES = {
    "index_put": (lambda x, i: x.index_put((i,), x[:1]), True),
    "index_fill": (lambda x, i: x.index_fill(0, i, 9), True),
    "put": (lambda x, i: x.put(i, x[:1]), True),
    "index": (lambda x, i: x[i], True),
    "scatter": (lambda x, i: x.scatter(0, i, x), False),
    "scatter_reduce": (lambda x, i: x.scatter_reduce(0, i, x, "amax"), False),
    "index_add": (lambda x, i: x.index_add(0, i, x[:1]), False),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:1]), False),
    "index_reduce": (lambda x, i: x.index_reduce(0, i, x[:1], "prod"), False),
    "index_select": (lambda x, i: x.index_select(0, i), False),
    "gather": (lambda x, i: x.gather(0, i), False),
}


@pytest.mark.parametrize(("function", "wraps"), NEGATIVE_INDICES.values(), ids=NEGATIVE_INDICES)
def test_bad_and_negative_indices(function, wraps):
    model = compiled(function, numbered(4), tensor([1]))
    for index in (4, -5, 2**40, *(() if wraps else (-1,))):
        with pytest.raises(IndexError, match=str(index)):
            model(numbered(4), tensor([index]))
    assert_same(model, function, numbered(4), tensor([-1 if wraps else 3]))


def test_mask_that_disagrees_with_its_values():
    put = compiled(lambda x, mask, v: x.index_put((mask,), v), numbered(3), MASK3, numbered(2))
    fill = compiled(lambda x, mask, v: x.masked_scatter(mask, v), numbered(3), MASK3, numbered(2))
    inputs = numbered(3), torch.ones(3, dtype=torch.bool), numbered(2)
    with pytest.raises(ValueError, match=r"cannot broadcast \(2\) to the expected shape \(3\)"):
        put(*inputs)
    with pytest.raises(IndexError):
        fill(*inputs)


# State


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(4))
        self.register_buffer("calls", tensor(0), persistent=False)

    def forward(self, index, value):
        before = self.seen.clone()
        self.seen.index_copy_(0, index, value)
        self.calls += 1
        return before, self.seen.clone(), self.calls * 1


def test_buffers_keep_their_state():
    source, eager = Counter(), Counter()
    model = compiled(source, tensor([0]), tensor([1.0]))
    calls = [(tensor([i]), tensor([i + 1.0])) for i in range(3)]
    torch.testing.assert_close([model(*c) for c in calls], [eager(*c) for c in calls])
    assert not source.seen.any()


def test_a_clone_is_not_the_input():
    x = numbered(2, 3)
    for out in compiled(lambda x: (x.clone(), x.clone().view(6)), x)(x):
        out.zero_()
    torch.testing.assert_close(x, numbered(2, 3))


# Dynamic sizes


def test_derived_sizes_and_ranges():
    def write(cache, new, longer):
        cache[: new.shape[0]] = new + longer[1:]
        return longer[-1] / new.shape[0]

    n = Dim("n", max=6)
    shapes = (None, {0: n}, {0: n + 1})
    model = compiled(write, numbered(8), numbered(3), numbered(4), dynamic_shapes=shapes)
    for size in (1, 6):
        assert_same(model, write, numbered(8), -numbered(size), numbered(size + 1) * 3)
    with pytest.raises(ValueError, match=r"<= 6, but \w+ is 7"):
        model(numbered(8), numbered(7), numbered(8))


def test_a_size_that_is_a_multiple():
    def pairs(x):
        return x.view(-1, 2).sum(1)

    model = compiled(pairs, numbered(6), dynamic_shapes=({0: 2 * Dim("n")},))
    assert_same(model, pairs, numbered(10))
    with pytest.raises(ValueError):
        model(numbered(7))


def test_a_branch_on_a_size_is_checked(tmp_path):
    def halve(x):
        return x + 1 if x.shape[0] % 2 == 0 else x - 1

    shapes = ({0: Dim.AUTO},)
    program = torch.export.export(module_of(halve)(), (numbered(4),), dynamic_shapes=shapes)
    model = ts.compile(ts.from_pytorch(saved(torch.export.save, program, tmp_path))[0])
    assert_same(model, halve, numbered(6))
    with pytest.raises(ValueError, match="exported for input sizes"):
        model(numbered(5))


def test_sizes_read_from_tensors():
    def pool(x, batch, position):
        x[position.item() : position.item() + 1] = 5
        return x.new_zeros(batch.max().item() + 1).index_add(0, batch, x), batch.bincount()

    model = compiled(pool, numbered(3), tensor([0, 1, 1]), tensor(0))
    assert_same(model, pool, numbered(3), tensor([4, 0, 4]), tensor(-2))


def test_floats_and_bools_read_from_tensors():
    def scale(x):
        return x / (x.min().item() * 2 + 0.5), torch.full_like(x, x.any().item())

    check(scale, numbered(3) - 4)


def test_position_out_of_range():
    def row(x, position):
        return x.select(0, position.item()) * 2

    model = compiled(row, numbered(3, 2), tensor(0))
    assert_same(model, row, numbered(3, 2), tensor(-1))
    with pytest.raises(ValueError, match="not all within a size of 3"):
        model(numbered(3, 2), tensor(2**40))


def test_cond_around_scatters():
    def choose(x, i):
        branches = lambda x, i: x.index_add(0, i, x[:3]), lambda x, i: x.index_fill(0, i, 1)
        return torch.cond(x.sum() > 0, *branches, (x, i)) * 2

    model = compiled(choose, numbered(4), J3.long(), dynamic_shapes=({0: Dim("n", min=4)}, None))
    for x in (numbered(5), -numbered(4)):
        assert_same(model, choose, x, J3.long())


# Neighbouring operators


def test_nan_and_infinities():
    def extremes(x):
        reduced = x.amax(1), x.amin(1), x.argmax(1), x.min(1), x.sort(dim=1, stable=True)
        truths = x != x, x == x, ~(x < 0), ~(x == 1), x.bool(), x.nonzero()
        return *reduced, x.relu(), x.clamp(max=1), *truths, torch.full_like(x, -INF)

    check(extremes, tensor([[1, NAN, -2], [-INF, -INF, -INF], [INF, 0, -3]]))


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_segments(reduction):
    def reduce(x, lengths):
        return torch.segment_reduce(x, reduction, lengths=lengths), lengths.nonzero_static(size=3)

    check(reduce, torch.randn(5, 2), tensor([2, 0, 3]))


def test_unique_rows():
    def unique(x):
        return x.unique(dim=0, return_inverse=True, return_counts=True)

    model = compiled(unique, numbered(3, 2), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_same(model, unique, torch.randint(-1, 2, (20, 2)).float())


def test_pooling_indices_with_padding_and_ties():
    image = torch.randint(2, (1, 2, 5, 6)).float().log()
    check(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), image)


def test_integer_division_by_zero():
    model = compiled(lambda a, b: a // b, I3, I3)
    torch.testing.assert_close(model(I3, tensor([-3, 1, 3])), tensor([-1, 0, -1]))
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        model(I3, I3)


# What from_pytorch accepts


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x: torch.Tensor, index: torch.Tensor):
        return torch.zeros(4, 2).index_add(0, index, self.linear(x))


def pool_inputs(rows):
    return torch.randn(rows, 3), torch.randint(4, (rows,))


STATIC = [("x", (5, 3)), ("index", ((5,), "int64"))]
DYNAMIC = [("index", ((-1,), "int64")), ("x", (-1, 3))]
RENAMED = [("input/0", (-1, 3)), ("int", ((-1,), "int64"))]


def saved(save, model, folder):
    save(model, folder / "modèle 1.pt2")
    return folder / "modèle 1.pt2"


def exported(module):
    return torch.export.export(module, pool_inputs(3), dynamic_shapes=({0: Dim.DYNAMIC},) * 2)


SOURCES = {
    "examples": (lambda m, _: m, pool_inputs(5)),
    "module": (lambda m, _: m, STATIC),
    "module by name": (lambda m, _: m, DYNAMIC),
    "script": (lambda m, _: torch.jit.script(m), RENAMED),
    "script by name": (lambda m, _: torch.jit.script(m), DYNAMIC),
    "script file": (lambda m, to: saved(torch.jit.save, torch.jit.script(m), to), STATIC),
    "trace file": (
        lambda m, to: saved(torch.jit.save, torch.jit.trace(m, pool_inputs(5)), to),
        None,
    ),
    "pt2": (lambda m, to: str(saved(torch.export.save, exported(m), to)), None),
    "pt2 made static": (lambda m, to: saved(torch.export.save, exported(m), to), STATIC),
}


@pytest.mark.parametrize("source", SOURCES)
def test_sources(source, tmp_path):
    prepare, infos = SOURCES[source]
    module = Pool().requires_grad_(False)
    mod, params = ts.from_pytorch(prepare(module, tmp_path), infos)
    model = ts.compile(mod, params=params)
    assert_same(model, module, *pool_inputs(5))
    names = [spec.name for spec in model.signature.inputs]
    assert names == (["input/0", "int"] if infos is RENAMED else ["x", "index"])
    if infos is DYNAMIC or infos is RENAMED or source == "pt2":
        assert_same(model, module, *pool_inputs(9))
    else:
        assert model.signature.inputs[0].shape == (5, 3)


def test_stateful_torchscript():
    infos = [("index", ((1,), "int64")), ("value", (1,))]
    model, eager = ts.compile(ts.from_pytorch(torch.jit.script(Counter()), infos)[0]), Counter()
    for i in range(2):
        assert_same(model, eager, tensor([i]), tensor([i + 1.0]))


def test_refusals(tmp_path):
    (tmp_path / "cut.pt2").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match="truncated"):
        ts.from_pytorch(tmp_path / "cut.pt2")
    with pytest.raises(ValueError, match="holds no program"):
        ts.from_pytorch(saved(torch.save, Pool().state_dict(), tmp_path))
    with pytest.raises(ValueError, match="names and shapes"):
        ts.from_pytorch(Pool())
    with pytest.raises(ValueError, match="'x' was exported as"):
        ts.from_pytorch(exported(Pool()), [("x", (5, 4))])
    with pytest.raises(TypeError, match="got dict"):
        ts.from_pytorch({})
    with pytest.raises(TypeError, match="complex64"):
        ts.from_pytorch(nn.Identity(), torch.zeros(2, dtype=torch.complex64))


def test_unsupported_operators_are_listed_together():
    with pytest.raises(NotImplementedError, match=r"operators: digamma, i0$"):
        ts.from_pytorch(module_of(lambda x: x.i0().digamma().i0())(), numbered(2))


def test_custom_converters():
    converters = {
        "lgamma.default": lambda node, importer: relax.op.negative(importer.env[node.args[0]]),
        "aten::silu": lambda inputs, types: inputs[0] + relax.const(1, types[0]),
    }
    mod, _ = ts.from_pytorch(module_of(lambda x: F.silu(x.lgamma()))(), numbered(2), converters)
    torch.testing.assert_close(ts.compile(mod)(numbered(2)), 1 - numbered(2))
