"""PyTorch's own samples for the scatter family, and for the operators around it.

A seeded share runs by default, and every sample with TVM_SCATTER_FULL=1.
"""

import math
import random
import re

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tvm_scatter as ts
from tests.cases import FULL
from tests.onnx_graphs import share
from tvm_scatter.frontends.tensors.selection import WIDEST_UNIQUE_SLICE

DTYPES = [torch.float32, torch.int64, torch.float16, torch.bfloat16, torch.bool]

SCATTERS = {
    *("scatter", "scatter_add", "scatter_reduce", "masked_scatter", "put"),
    *("index_add", "index_copy", "index_fill", "index_put", "index_reduce"),
    *("as_strided_scatter", "diagonal_scatter", "select_scatter", "slice_scatter"),
}
UNPOOLING = {f"nn.functional.max_unpool{rank}d" for rank in (1, 2, 3)}
NEIGHBOURS = {
    *("__getitem__", "gather", "index_select", "take", "nonzero", "unique", "unique_consecutive"),
    *("add", "div", "remainder", "pow", "clamp", "maximum", "ne", "where", "bucketize"),
    *("amax", "argmin", "max", "any", "sum", "mean", "var", "cumsum", "softmax", "addmm"),
    *("cat", "constant_pad_nd", "diagonal", "flip", "repeat", "repeat_interleave", "unfold"),
    *(f"nn.functional.{name}" for name in ("embedding_bag", "layer_norm", "conv2d", "max_pool2d")),
    "nn.functional.avg_pool2d",
}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def infos(names):
    return [info for info in op_db if info.name in names and info.variant_test_name != "grad"]


def within_limits(info, sample):
    """Leaves out what the frontend refuses."""
    if info.name.startswith("unique") and (dim := sample.kwargs.get("dim")) is not None:
        others = list(sample.input.shape or [1])
        del others[dim]
        return math.prod(others) <= WIDEST_UNIQUE_SLICE and (dim >= 0 or info.name == "unique")
    return not sample.kwargs.get("max_norm")


def samples(info, dtype, count):
    """`count` seeded samples, or all of them."""
    torch.manual_seed(0)
    every = [each for each in info.sample_inputs("cpu", dtype) if within_limits(info, each)]
    random.Random(f"{info.full_name} {dtype}").shuffle(every)
    return every[:count]


class Call(torch.nn.Module):
    """One sample as a module whose inputs are the sample's tensors."""

    def __init__(self, function, sample):
        super().__init__()
        self.function = function
        self.leaves, self.spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def tensors(self):
        return [leaf.clone() for leaf in self.leaves if torch.is_tensor(leaf)]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.function(first, *args, **kwargs)


def as_tensor(result):
    return torch.as_tensor(result, dtype=torch.float64 if isinstance(result, float) else None)


def check(function, sample, dtype):
    call = Call(function, sample)
    model = ts.compile(ts.from_pytorch(call, call.tensors())[0])
    inputs = call.tensors()
    actual = [*map(torch.as_tensor, pytree.tree_leaves(model(*inputs))), *inputs]

    # PyTorch rounds some half-precision scatters after every update, and we round once.
    wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    inputs = [x.to(wide) if x.dtype == dtype else x for x in call.tensors()]
    expected = [*map(as_tensor, pytree.tree_leaves(call(*inputs))), *inputs]
    expected = [x.to(dtype) if x.dtype == wide else x for x in expected]
    tolerance = TOLERANCES.get(dtype, 0)
    torch.testing.assert_close(
        actual,
        expected,
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda message: f"{sample.summary()}: {message}",
    )


def name_of(value):
    return getattr(value, "full_name", None) or str(value).removeprefix("torch.")


def test_the_family_has_all_its_samples():
    assert sum(len(samples(info, torch.float32, None)) for info in infos(SCATTERS)) == 261


@pytest.mark.parametrize(
    ("info", "dtype"),
    [(info, dtype) for info in infos(SCATTERS) for dtype in DTYPES if dtype in info.dtypes],
    ids=name_of,
)
def test_scatter(info, dtype):
    for sample in samples(info, dtype, None if FULL else 1):
        check(info.op, sample, dtype)


@pytest.mark.parametrize(
    "info", [info for info in infos(SCATTERS) if info.inplace_variant], ids=name_of
)
def test_scatter_in_place(info):
    fitting = [s for s in samples(info, torch.float32, None) if not s.broadcasts_input]
    for sample in fitting[: None if FULL else 1]:
        check(info.inplace_variant, sample, torch.float32)


@pytest.mark.parametrize("info", infos(UNPOOLING | NEIGHBOURS), ids=name_of)
def test_neighbour(info):
    for sample in samples(info, torch.float32, 10 if FULL else 1):
        check(info.op, sample, torch.float32)


ASIDE = re.compile(r"linalg|fft|special|sparse|signal|.*empty")  # `empty` has no values to compare
#: What PyTorch itself cannot export with tensors for arguments.
UNEXPORTABLE = {
    *("allclose", "combinations", "corrcoef", "cov", "equal", "narrow"),
    *(f"nn.functional.{name}" for name in ("ctc_loss", "gaussian_nll_loss", "one_hot")),
}
KNOWN_REFUSALS = re.compile(
    r"rand|bernoulli|cauchy|dropout|exponential|geometric|multinomial|normal|rrelu|uniform"
    r"|complex|sparse|linalg|cholesky|geqrf|lu_unpack|ormqr|triangular|gamma|erfinv|i0"
    r"|_aa|backward|chunked|grid_sampler_3d|hash|histogram|resize"
)
EVERY_OPERATOR = [
    (info, dtype)
    for info in op_db
    if not ASIDE.match(info.name) and info.name not in UNEXPORTABLE and "jiterator" not in info.name
    for dtype in [each for each in DTYPES if each in info.dtypes][:1]
]


@pytest.mark.parametrize(("info", "dtype"), share(EVERY_OPERATOR, 80), ids=name_of)
def test_any_operator_is_right_or_refused(info, dtype):
    def is_trivial(sample):
        return not torch.is_tensor(sample.input) or sample.input.numel() < 2

    try:
        check(info.op, min(samples(info, dtype, None), key=is_trivial), dtype)
    except NotImplementedError as refusal:
        assert KNOWN_REFUSALS.search(str(refusal))
