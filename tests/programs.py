"""Seeded random programs against eager PyTorch: `python -m tests.programs --count 3000`.

A program has 3 to 10 steps on inputs, a buffer and temporaries. Each goes through one of the
three routes, in turn, and is called at several sizes. Its outputs, inputs and buffer must match.
"""

import argparse
import contextlib
import copy
import logging
import math
import random
import re
import traceback
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch.export import Dim

import tvm_scatter as ts

ROUTES = ("from_pytorch", "backend", "export_onnx")
BUFFER_ROWS = 5

# A step gives the kind of its result, then its code. A kind is rows ("N" nodes, "E" edges, "B" the
# buffer's, "R" any of them, "?" others) and a type. `a` and `b` are float matrices of R rows, `e`
# has E rows, `i` and `j` index R rows, `m` is a mask like `a`. "view" shares the memory of `a`.
VIEWS = [
    ("view", "{a}.view(-1).view({a}.shape)"),
    ("view", "{a}.t().t()"),
    ("view", "{a}[:, :]"),
    ("view", "{a}.unsqueeze(1)[:, 0]"),
    ("view?", "{a}[1:]"),
    ("view?", "{a}[::2]"),
    ("view?", "{a}[:-1, 1:]"),
    ("view?", "{a}.t()"),
    ("view?", "{a}.chunk(2, -1)[1]"),
    ("view?", "{a}.chunk(2)[0]"),
    ("R", "{a}.clone()"),
    ("R", "{a}.flip(0)"),
    ("R", "{a}.roll(1, 0)"),
    ("R", "torch.cat([{a}[:, 1:], {b}[:, :1]], 1)"),
    ("?", "torch.cat([{a}, {e}])"),
]
ARITHMETIC = [
    ("R", "{a} + {b}"),
    ("R", "{a} - {b}"),
    ("R", "{a} * {b}[:, :1]"),
    ("R", "({a} + {b}) - {b}"),
    ("R", "{a} * 0"),
    ("R", "{a} / {b}"),
    ("R", "torch.maximum({a}, {b})"),
    ("R", "{a}.relu()"),
    ("R", "{a}.clamp(-1, 2)"),
    ("R", "torch.zeros_like({a})"),
    ("R", "torch.full_like({a}, {number})"),
    ("R", "{a} - {a}.amax(1, keepdim=True)"),
    ("R", "{a} + {e}.sum(0)"),
    ("R", "{a}.cumsum(0)"),
    ("R", "{a}.to(torch.{half}).float()"),
    ("R", "({a}.nan_to_num(0, 9, -9).clamp(-99, 99) * 3).long().to(torch.{small}).float()"),
    ("R", "torch.where({m}, {a}, {b})"),
    ("R", "{a}.masked_fill({m}, {number})"),
    ("R", "{m}.float()"),
    ("?", "{a}.argmax(1)"),
    ("?", "{a}.sort(dim=0, stable=True)[0]"),
    ("?", "{a}[{m}]"),
    ("?", "{a}[{m}[:, 0]]"),
    ("?", "{m}.nonzero()"),
    ("mask", "{a} < {b}"),
    ("mask", "~({a} >= {number})"),
    ("mask", "{a} != {b}"),
    ("mask", "({a} < {b}) | ({a} >= {b})"),
    ("mask", "{a}.isnan() | ({b} == 0)"),
]
GATHERS = [
    ("E", "{a}[{i}]"),
    ("E", "{a}[{i} - {a}.shape[0]]"),
    ("E", "{a}.index_select(0, {i}) * {e}"),
    ("E", "{a}.gather(0, spread({i}, {e}))"),
    ("E", "{a}.gather(0, mixed({i}, {j}, {e}))"),
    ("?", "{a}[{i}, {j} % {a}.shape[1]]"),
]
SCATTERS = [
    "index_add{_}(0, {i}, {e})",
    "index_add{_}(0, {i}, {e}, alpha=2)",
    "index_copy{_}(0, {i}, {e})",
    "index_fill{_}(0, {i}, {number})",
    "index_put{_}(({i},), {e}, accumulate={flag})",
    "index_reduce{_}(0, {i}, {e}, '{reduction}', include_self={flag})",
    "scatter{_}(0, mixed({i}, {j}, {e}), {e})",
    "scatter_add{_}(0, spread({i}, {e}), {e})",
    "scatter_reduce{_}(0, spread({i}, {e}), {e}, '{reduction}', include_self={flag})",
    "scatter_reduce{_}(0, mixed({i}, {j}, {e}), {e}, '{reduction}', include_self={flag})",
]
WRITES = [
    *(("view", "{a}." + call.replace("{_}", "_")) for call in SCATTERS),
    ("view", "{a}.zero_()"),
    ("view", "{a}.add_({b})"),
    ("view", "{a}.copy_({b})"),
    ("view", "{a}.masked_fill_({m}, {number})"),
    ("view?", "{a}[:, 1].mul_(2)"),
    ("view?", "{a}[1:].add_(1)"),
    ("view", "assign({a}, {m}, {b}[{m}])"),
    ("view", "assign({a}, {i}, {a}[{j}] + 1)"),
    ("view", "assign({a}, (slice(None), 0), {b}[:, 1])"),
]
# Each idiom that the passes rewrite, with choices of which most are near misses.
IDIOMS = [
    (
        "R",
        "({a} * {keep}).nan_to_num(0, 0, 0).index_add(0, {i}, {e}) / "
        "count({a}, {k}, {start}, {one}).to(torch.{counter}).clamp(min={floor})[:, None]",
    ),
    (
        "R",
        "torch.full_like({a}, {start}).index_add(0, {i}, {e}) / "
        "count({a}, {k}, {start}, {one}).to(torch.{counter}).clamp(min={floor})[:, None]",
    ),
    ("R", "{a}.index_fill(0, {k}, {seed}).index_reduce(0, {i}, {e}, '{reduction}')"),
    ("R", "{a}.index_fill(0, {k}, {start}).index_add(0, {i}, {e})"),
    ("R", "{a}.t().index_add(1, {i}, {e}.t()).t()"),
]
FAMILIES = [
    (VIEWS, 3),
    (ARITHMETIC, 4),
    (GATHERS, 2),
    ([("R", "{a}." + call.replace("{_}", "")) for call in SCATTERS], 2),
    (WRITES, 4),
    (IDIOMS, 1),
]
CHOICES = {
    "number": ["0.0", "1.0", "-2.5", "math.inf", "-math.inf"],
    "seed": ["-math.inf", "math.inf", "1.0", "0.0"],
    "flag": ["True", "False"],
    "reduction": ["prod", "mean", "amax", "amin"],
    "half": ["float16", "bfloat16"],
    "small": ["int8", "uint8", "int32"],
    "counter": ["float32", "float32", "int64", "int8"],
    "floor": ["1", "1", "2"],
    "start": ["0", "0", "1"],
    "one": ["1", "1", "100"],
    "keep": ["0", "1"],
}


def spread(index, like):
    return index[:, None].expand_as(like)


def mixed(first, second, like):
    return torch.where(torch.arange(like.shape[1]) % 2 == 0, first[:, None], second[:, None])


def count(like, index, start, one):
    ones = torch.full_like(index, one, dtype=like.dtype)
    return like.new_full(like.shape[:1], start).index_add(0, index, ones)


def assign(target, key, values):
    target[key] = values
    return target


@dataclass(frozen=True)
class Value:
    name: str
    rows: str
    #: The first value with this memory.
    owner: str
    is_mask: bool = False


def random_source(rng):
    values = [Value(name, rows, name) for name, rows in ("xN", "yN", "vE", "bB")]
    lines = []
    while len(lines) < 3 or (len(lines) < 10 and rng.random() < 0.8):
        family = rng.choices(*zip(*FAMILIES, strict=True))[0]
        kind, code = rng.choice(family)
        floats = [x for x in values if x.rows != "?" and not x.is_mask]
        a = rng.choice(floats[-3:] if rng.random() < 0.5 else floats)
        # PyTorch leaves the result open where a write overlaps what it reads.
        others = [x for x in values if family is not WRITES or x.owner != a.owner]
        candidates = {
            "b": [x.name for x in others if x.rows == a.rows and not x.is_mask],
            "e": [x.name for x in others if x.rows == "E" and not x.is_mask],
            "m": [x.name for x in others if x.rows == a.rows and x.is_mask] or [f"({a.name} > 0)"],
            **dict.fromkeys("ij", {"N": ["i", "j"], "B": ["k"]}.get(a.rows, [])),
            **CHOICES,
        }
        slots = set(re.findall(r"{(\w+)}", code)) - {"a", "k"}
        if not all(candidates[slot] for slot in slots) or (".view(" in code and a.owner != a.name):
            continue
        chosen = {slot: rng.choice(candidates[slot]) for slot in sorted(slots)}
        near = chosen.get("i") if rng.random() < 0.7 else rng.choice(candidates["i"] or [""])
        name = f"t{len(lines)}"
        lines.append(f"{name} = {code.format(a=a.name, k=near, **chosen)}")
        if kind.startswith("view"):
            values.append(replace(a, name=name, rows="?" if "?" in kind else a.rows))
        else:
            values.append(Value(name, kind if kind in "E?" else a.rows, name, kind == "mask"))
    returned = [values[-1], *rng.sample(values, rng.randint(0, 3))]
    outputs = [x.name + rng.choice(["", "", ".clone()"]) for x in returned]
    body = ["b = self.b", *lines, f"return {', '.join(outputs)},"]
    return "\n    ".join(["def forward(self, x, y, v, i, j, k):", *body])


def floats(rng, *shape):
    """Sums of these are exact, so that masks and casts do not depend on the order of a sum."""
    specials = [math.nan, math.inf, -math.inf]
    drawn = [
        rng.choice(specials) if rng.random() < 0.04 else rng.randint(-6, 6) / 2
        for _ in range(math.prod(shape))
    ]
    return torch.tensor(drawn).view(shape)


def random_inputs(rng, nodes, edges, width):
    bounds = nodes, nodes, BUFFER_ROWS
    indices = [torch.tensor([rng.randrange(n) for _ in range(edges)], dtype=int) for n in bounds]
    return (*(floats(rng, rows, width) for rows in (nodes, nodes, edges)), *indices)


def module_from(source, buffer):
    scope = {each.__name__: each for each in (spread, mixed, count, assign, torch, math)}
    exec(source, scope)
    module = type("Program", (torch.nn.Module,), {"forward": scope["forward"]})().eval()
    module.register_buffer("b", buffer.clone())
    return module


class NotApplicable(Exception):
    """PyTorch itself cannot trace or export the program."""


@contextlib.contextmanager
def by_pytorch():
    try:
        yield
    except Exception as error:
        raise NotApplicable(str(error).strip().splitlines()[0]) from error


def through_from_pytorch(module, example, dynamic):
    infos = [
        (name, ((-1 if dynamic else len(x), *x.shape[1:]), x.dtype))
        for name, x in zip("xyvijk", example, strict=True)
    ]
    try:
        model = ts.compile(ts.from_pytorch(module, infos)[0])
    except Exception:
        with by_pytorch():
            shapes = [{0: Dim.DYNAMIC}] * len(example) if dynamic else None
            torch.export.export(module, example, dynamic_shapes=shapes).run_decompositions()
        raise
    return model, lambda: torch.from_dlpack(model.state["b"]) if "b" in model.state else module.b


def through_backend(module, _example, dynamic):
    torch.compiler.reset()
    return torch.compile(module, backend="tvm_scatter", dynamic=dynamic), lambda: module.b


def through_export_onnx(module, example, dynamic):
    rows = [{0: Dim.DYNAMIC}] * len(example)
    with by_pytorch():
        program = ts.export_onnx(module, example, dynamic_shapes=rows if dynamic else None)
    model = ts.compile(ts.from_onnx(program.model_proto)[0])
    return model, None


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def check(seed, route):
    """Returns how many calls were compared."""
    rng = random.Random(seed)
    source, width, dynamic = random_source(rng), rng.choice([2, 3, 16]), rng.random() < 0.6
    nodes = rng.choice([0, 1, 2, 7, 7])
    sizes = [(nodes, rng.choice([0, 1, 9, 9]) if nodes else 0)] * 2
    if dynamic:
        sizes = [(7, 9), (4, 11), *([] if route == "backend" else [(1, 3), (3, 1), (2, 0), (0, 0)])]
    buffer = floats(rng, BUFFER_ROWS, width)
    eager, module = module_from(source, buffer), module_from(source, buffer)
    example = random_inputs(rng, *sizes[0], width)
    with by_pytorch():
        copy.deepcopy(eager)(*copy.deepcopy(example))
    run, state = globals()[f"through_{route}"](module, example, dynamic)
    earlier, compared = [], 0
    for size in sizes:
        theirs = random_inputs(rng, *size, width)
        ours = copy.deepcopy(theirs)
        reference = eager if state else module_from(source, buffer)  # ONNX has no mutation
        try:
            expected = reference(*theirs)
        except (RuntimeError, IndexError):
            break
        try:
            actual = run(*ours)
        except ValueError as error:  # a model may refuse sizes that tracing did not foresee
            if min(size) > 1 or not dynamic:
                raise AssertionError(f"at sizes {size}:\n{source}") from error
            break
        actual = tuple(actual) if isinstance(actual, tuple | list) else (actual,)
        try:
            assert_same(actual, expected)
            if state:
                assert_same((*ours, state()), (*theirs, eager.b))
            # A result that is its own in PyTorch outlives changes to the inputs, and later calls.
            held = {x.untyped_storage().data_ptr() for x in (*theirs, reference.b)}
            pairs = zip(actual, expected, strict=True)
            earlier += [(a, b) for a, b in pairs if b.untyped_storage().data_ptr() not in held]
            for x in ours:
                x.zero_()
            assert_same([a for a, _ in earlier], [b for _, b in earlier])
        except AssertionError as error:
            raise AssertionError(f"at sizes {size}, {dynamic=}:\n{source}\n{error}") from None
        compared += 1
    return compared


@contextlib.contextmanager
def strictly():
    """The backend may not fall back on PyTorch after a failure."""

    def fail(message, *arguments):
        raise AssertionError(message % arguments)

    # At these sizes it is the schedule that runs, and building the others takes most of the time.
    with ts.topi.force_schedule("serial"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with mock.patch.object(logging.getLogger("tvm_scatter.torch_backend"), "warning", fail):
            yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--route", choices=ROUTES, help="default: each in turn")
    arguments, failures = parser.parse_args(), 0
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        route = arguments.route or ROUTES[seed % len(ROUTES)]
        try:
            with strictly():
                outcome = f"matches in {check(seed, route)} calls"
        except NotApplicable as reason:
            outcome = f"skipped: {reason}"
        except Exception:
            outcome, failures = f"FAILED\n{traceback.format_exc(limit=-3)}", failures + 1
        print(f"seed {seed}, {route}: {outcome}", flush=True)
    raise SystemExit(f"{failures} programs failed" if failures else 0)


if __name__ == "__main__":
    main()
