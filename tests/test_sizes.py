"""Symbolic sizes against Python's integers."""

import itertools
import operator
import random

import numpy as np
import pytest

import tvm_scatter as ts
from tvm_scatter.frontends import tensors as T
from tvm_scatter.frontends.tensors import sizes

# Each works on symbolic sizes, and on integers by the same definition as Python's.
FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.less, operator.lt),
    (sizes.equal, operator.eq),
    (lambda a, b: sizes.floordiv(a, 3) + b, lambda a, b: a // 3 + b),
    (lambda a, b: sizes.floordiv(a, 2 * b + 1), lambda a, b: a // (2 * b + 1)),
    (lambda a, b: sizes.mod(a, 2 * b + 1), lambda a, b: a % (2 * b + 1)),
    (lambda a, b: sizes.truncdiv(a, 2 * b + 1), lambda a, b: int(a / (2 * b + 1))),
    (sizes.wrapped, lambda a, b: a + b if a < 0 else a),
]


@pytest.mark.parametrize("seed", range(12))
def test_formulas_keep_their_values(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(FUNCTIONS), rng.randrange(n), rng.randrange(n)) for n in range(7, 60)]

    def evaluate(side, *given):
        values = [*given, 0, 1, 2, -5]
        for pair, a, b in steps:
            values.append(pair[side](values[a], values[b]))
        return values

    with T.new_graph() as graph:
        x = graph.parameter([sizes.symbol("n"), sizes.symbol("m")], "int8")
        k = graph.parameter([], "int64")
        results = [T.as_tensor(size, "int64") for size in evaluate(0, *x.shape, T.read_size(k))]
        model = ts.compile(T.finish({"x": x, "k": k}, results))
    for n, m, k in itertools.product([0, 1, 2, 7], [0, 1, 5], [-6, -1, 0, 3]):
        actual = model(np.zeros((n, m), "int8"), np.array(k))
        assert [int(each) for each in actual] == evaluate(1, n, m, k)


def test_equal_sizes_look_equal():
    n, m = sizes.symbol("n"), sizes.symbol("m")
    assert (n + 1) * (2 * n - 1) == 2 * n * n + n - 1
    assert (n + m) * 6 // (2 * n + 2 * m) == 3
    assert sizes.broadcast([sizes.broadcast([n, m]), n]) == sizes.broadcast([m, n])
    assert sizes.minimum((n + 1) // 2, n) == (n + 1) // 2
