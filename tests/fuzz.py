"""Seeded random cases against the oracle: `python -m tests.fuzz --cases 100000`.

Every array ends at an unreadable page, so that an access out of bounds crashes the run.
"""

import argparse
import ctypes
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import tvm
from tvm import relax

import tvm_scatter as ts
from tests import cases, oracle
from tests.graphs import module, size
from tests.threads import with_threads
from tvm_scatter.topi.cpu import SCHEDULES

R = relax.op
BAD_SHARE = 0.1


def guarded(array, at_end=True):
    """A copy of `array` between two unreadable pages, touching one of them."""
    if 0 in array.strides or not array.size:
        return array
    page = mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for offset in (0, page + inside):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
        )
    start = page + (inside - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _sizes(rng):
    """(batch, count, size, width): mostly tiny, sometimes large enough for the thread pool."""
    if rng.random() < 0.9:
        batch, count, rows, width = (int(rng.integers(n)) for n in (4, 70, 40, 20))
        return batch, count, rows + 1, width
    batch, width = _pick(rng, [1, 1, 2, 5]), _pick(rng, [1, 1, 3, 4, 16, 37, 64, 130])
    count = int(rng.integers(40_000, 300_000)) // (batch * width)
    return batch, count, int(2 ** rng.uniform(0, 19 - np.log2(batch * width))) + 1, width


def _spoil(rng, indices):
    """`indices` with one far out of range. A broadcast stays a broadcast."""
    stored = indices[tuple(slice(None) if step else slice(1) for step in indices.strides)].copy()
    limits = np.iinfo(stored.dtype)
    stored.flat[rng.integers(stored.size)] = _pick(rng, [limits.min, limits.max, 2**30, -(2**30)])
    return np.broadcast_to(stored, indices.shape) if stored.shape != indices.shape else stored


def _rolled(call, axis):
    """An elementwise call with its axis moved from 1 to `axis`."""
    if call.operator == "scatter_elements" and 0 not in call.indices.strides:
        arrays = (np.moveaxis(x, 1, axis).copy() for x in (call.data, call.indices, call.updates))
        call.data, call.indices, call.updates = arrays
        call.options["axis"] = axis
    return call


def _compare(run, reference):
    try:
        expected = reference()
    except IndexError:
        try:
            run()
        except IndexError:
            return
        raise AssertionError("a bad index was accepted") from None
    oracle.assert_matches(run(), expected)


def _array_cases(rng):
    """An endless supply of checks that share one kernel of the array API."""
    operator, reduction = _pick(rng, cases.OPERATORS), _pick(rng, cases.REDUCTIONS)
    dtype, axis, in_place = (
        _pick(rng, reduction.dtypes),
        int(rng.integers(-3, 3)),
        rng.random() < 0.3,
    )
    options = {"include_self": rng.random() < 0.5, "out_of_range": _pick(rng, ["raise", "drop"])}
    deterministic = rng.random() < 0.3
    while True:
        call = _rolled(operator.sample(rng, dtype, reduction.name, *_sizes(rng)), axis)
        if call.indices.size and call.updates.size and rng.random() < BAD_SHARE:
            call.indices = _spoil(rng, call.indices)
        fence = partial(guarded, at_end=rng.random() < 0.7)
        fenced = cases.Call(
            call.operator, *map(fence, (call.data, call.indices, call.updates)), call.options
        )
        out = fenced.data if in_place else fence(np.empty_like(call.data))
        run = partial(fenced.on, ts, out=out, deterministic=deterministic, **options)
        yield run, partial(call.expected, **options)


@dataclass
class Graph:
    module: tvm.IRModule
    #: Takes a generator; returns inputs for the module, and the scatter that they amount to.
    draw: Callable
    #: Whether each row of updates comes from one gathered row, whole.
    keeps_rows: bool


def _producers(edges, width):
    """Steps from messages to other messages, in Relax and in NumPy. The last two mix rows."""
    two = relax.const(2, "float32")
    return [
        (lambda m, w: m * w, lambda m, w: m * w),
        (lambda m, w: m + m * two, lambda m, w: m + m * 2),
        (lambda m, w: R.where(m > w, m, R.negative(m)), lambda m, w: np.where(m > w, m, -m)),
        (lambda m, w: R.flip(m, 1), lambda m, w: m[:, ::-1]),
        (lambda m, w: R.astype(R.astype(m, "int32"), "float32"), lambda m, w: np.trunc(m)),
        (
            lambda m, w: R.reshape(R.permute_dims(m), [edges, width]),
            lambda m, w: m.T.reshape(m.shape),
        ),
        (
            lambda m, w: R.concat([w, R.strided_slice(m, [1], [1], [width])], 1),
            lambda m, w: np.concatenate([w, m[:, 1:]], 1),
        ),
    ]


def random_graph(rng):
    """Gather, some random arithmetic and views, then scatter; nodes and edges are symbolic."""
    width, nodes, edges = _pick(rng, [2, 5, 16, 48]), size("nodes"), size("edges")
    producers = _producers(edges, width)
    steps = [_pick(rng, producers) for _ in range(rng.integers(4))]
    options = {
        "reduction": _pick(rng, ["update", "add", "min", "max", "mean"]),
        "include_self": bool(rng.integers(2)),
    }
    by_element = bool(rng.integers(2))

    def body(x, src, dst, w):
        messages = R.take(x, src, axis=0)
        for step, _ in steps:
            messages = step(relax.BlockBuilder.current().emit(messages), w)
        index = R.expand_dims(R.astype(dst, "int64") - relax.const(1, "int64"), 1)
        if by_element:
            return ts.op.scatter_elements(
                x, R.broadcast_to(index, [edges, width]), messages, **options
            )
        return ts.op.scatter_nd(x, index, messages, **options)

    def draw(rng):
        node_count = int(rng.integers(1, 2000))
        edge_count = int(rng.integers(_pick(rng, [50] * 4 + [30_000])))
        x, w = (
            cases.values(rng, shape, "float32") for shape in ((node_count, width), (edge_count, 1))
        )
        src, dst = (cases.destinations(rng, (edge_count,), node_count) for _ in range(2))
        messages = x[src]
        for _, step in steps:
            messages = step(messages, w)
        call = cases.Call("scatter_nd", x, dst[:, None], messages, options)
        return [x, src, (dst + 1).astype(np.int32), w], call

    floats = {"x": ((nodes, width), "float32"), "w": ((edges, 1), "float32")}
    mod = module(
        body, x=floats["x"], src=((edges,), "int64"), dst=((edges,), "int32"), w=floats["w"]
    )
    return Graph(mod, draw, not any(step in producers[-2:] for step in steps))


def _graph_cases(rng):
    """An endless supply of checks that share one compiled model, fused or not."""
    graph = random_graph(rng)
    out_of_range = _pick(rng, ["raise", "drop"]) if graph.keeps_rows else "raise"
    model = ts.compile(graph.module, opt_level=_pick(rng, [0, 3, 3]), out_of_range=out_of_range)
    while True:
        inputs, call = graph.draw(rng)
        if call.indices.size and rng.random() < BAD_SHARE:
            which = _pick(rng, [1, 2])
            spoiled = _spoil(rng, inputs[which])
            call.indices = np.where((spoiled != inputs[which])[:, None], 2**30, call.indices)
            inputs[which] = spoiled
        expected = partial(call.expected, out_of_range=out_of_range)
        yield partial(model, *map(guarded, inputs)), expected


def run_batch(seed, count):
    """`count` cases on one random kernel and schedule."""
    rng = np.random.default_rng(seed)
    with ts.topi.force_schedule(_pick(rng, [None, *(each.name for each in SCHEDULES)])):
        supply = (_graph_cases if rng.random() < 0.25 else _array_cases)(rng)
        for threads in (1, 2, 3, 7, 64):

            def some():
                for _ in range(count // 5):
                    _compare(*next(supply))

            with_threads(threads, some)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--batch", type=int, default=400, help="cases for each compiled kernel")
    parser.add_argument("--seed", type=int, default=0, help="of the first batch")
    arguments = parser.parse_args()
    os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "0"  # there are more threads than cores
    for number in range(arguments.cases // arguments.batch):
        print(f"seed {arguments.seed + number}: after {number * arguments.batch} cases", flush=True)
        run_batch(arguments.seed + number, arguments.batch)
    print(f"{arguments.cases} cases match the oracle")


if __name__ == "__main__":
    main()
