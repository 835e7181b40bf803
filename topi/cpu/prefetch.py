"""Software prefetching, derived from the loads in an expression so that fused reads get it too."""

from collections.abc import Callable, Sequence

import tvm
from tvm import tirx

from ..kernel import (
    Expr,
    Kernel,
    bytes_of,
    constant,
    find_all,
    index,
    mentions,
    substitute,
    unconditional_loads,
)
from .machine import LINE_BYTES

#: LLVM's localities: read once, keep in L2, keep in L1.
ONCE, IN_L2, IN_L1 = 0, 2, 3

#: Wide rows between a prefetch and its use: about the memory latency over the time per row.
ROW_DISTANCE = 48
#: The same for single cells and narrow rows, which take a few cycles each.
CELL_DISTANCE = 128
#: The same for sequential reads. Hardware loses track of those amid scattered accesses.
STREAM_DISTANCE = 512
#: Lines of one stream requested at once. Wider rows are long enough for hardware to follow.
MOST_STREAM_LINES = 32


def prefetch(kernel: Kernel, address: Expr, locality: int = IN_L1) -> None:
    read, data_cache = 0, 1
    kernel.emit(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, locality, data_cache))


def is_gather(load: tirx.Expr) -> bool:
    return bool(find_all(load.indices, tvm.ir.TensorLoad))


def _per_line(load: tirx.Expr) -> int:
    return LINE_BYTES // bytes_of(str(load.ty.dtype))


def prefetch_columns(
    kernel: Kernel,
    read: Callable[[Expr], Expr | Sequence[Expr]],
    first: Expr,
    width: Expr,
    wanted: Callable[[Expr], bool] = lambda load: True,
    locality: int = IN_L1,
) -> None:
    """Prefetch what `read(k)` loads for `width` columns from `first` on."""
    k = tirx.Var("k", "int64")

    def fetch(load: Expr, column: Expr) -> None:
        prefetch(kernel, tirx.address_of(substitute(load, {k: index(column)})), locality)

    for load in filter(wanted, unconditional_loads(read(k))):
        per_line, known = _per_line(load), constant(width)
        # A short row seldom straddles two lines; a long one ends in a line of its own.
        if mentions(load, k) and (known is None or known > per_line // 4):
            with kernel.loop(0, (index(width) + per_line - 1) // per_line, "line") as line:
                fetch(load, first + line * per_line)
        fetch(load, first + width - 1)


def prefetch_streams(
    kernel: Kernel, reads: Callable[[Expr], Sequence[Expr]], first: Expr, count: int
) -> None:
    """Prefetch what `reads(n)` loads in sequence, for `count` steps well after `first`."""
    n = tirx.Var("n", "int64")
    analyzer = tvm.sym.Analyzer()
    for load in unconditional_loads(list(reads(n))):
        if is_gather(load) or not mentions(load, n):
            continue
        start, stop = (
            substitute(load.indices[-1], {n: index(first) + STREAM_DISTANCE + steps})
            for steps in (0, count)
        )
        per_line = _per_line(load)
        lines = analyzer.simplify((stop - start + per_line - 1) // per_line)
        with kernel.loop(0, tirx.min(lines, MOST_STREAM_LINES), "line") as line:
            at = [*list(load.indices)[:-1], start + line * per_line]
            prefetch(kernel, tirx.address_of(tirx.BufferLoad(load.source, at)), ONCE)
