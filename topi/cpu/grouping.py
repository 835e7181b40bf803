"""A two-level counting sort of an index by destination. A thread owns whole buckets of rows."""

from dataclasses import replace

from tvm import tirx

from ..kernel import Array, Expr, Kernel, all_of, ceil_log2, clamp, constant, index
from ..problem import Grouping, Routing
from .balance import Groups
from .buckets import KEY_BITS, partition
from .loops import sizes_to_starts
from .machine import Team

#: Buckets of the first level: few enough for one stream of writes each to stay in L1.
BUCKETS = 64
#: Entries checked for order at once.
SORTED_BLOCK = 512


def groupable(routing: Routing) -> Expr:
    """Entries are numbered in 32 bits, which halves the traffic of the sort."""
    return routing.by_rows and routing.batch * routing.count < 2**31


def sort_entries(kernel: Kernel, routing: Routing, team: Team, grouping: Grouping) -> None:
    routing = replace(routing, width=index(1))
    unsorted = (
        _adopt_if_sorted(kernel, routing, team, grouping) if constant(routing.batch) == 1 else True
    )
    with kernel.when(unsorted):
        _count_and_place(kernel, routing, team, grouping)


def _adopt_if_sorted(kernel: Kernel, routing: Routing, team: Team, grouping: Grouping) -> Expr:
    """A sorted, valid index is its own order. Gives up at the first block that is not."""
    unsorted = kernel.variable(index(routing.count < 2), "unsorted")
    with team.shares(kernel, routing.count) as (_, start, stop):
        in_order = kernel.variable(1, "in_order")

        cursor = kernel.variable(tirx.max(start, 1), "cursor")
        with kernel.repeat_while(all_of(cursor[0] < stop, in_order[0] > 0)):
            low = kernel.let(cursor[0], "low")
            high = kernel.pin(tirx.min(low + SORTED_BLOCK, stop), "high")
            with kernel.loop(low, high, "n") as n:
                before, was_valid = routing.locate(kernel, 0, n - 1, 0)
                dest, valid = routing.locate(kernel, 0, n, 0)
                follows = all_of(was_valid, valid, before <= dest)
                kernel.store(in_order, 0, in_order[0] & index(follows))
                kernel.store(grouping.order, n, n)
            with kernel.when(in_order[0] > 0):
                _start_rows(kernel, routing, grouping.starts, low, high)
            kernel.store(cursor, 0, high)
        with kernel.when(in_order[0] < 1):
            kernel.store(unsorted, 0, 1)
    with kernel.when(unsorted[0] < 1):
        kernel.store(grouping.order, 0, 0)
        first, last = (routing.locate(kernel, 0, n, 0)[0] for n in (index(0), routing.count - 1))
        for low, high, entry in ((0, first + 1, 0), (last + 1, routing.size + 1, routing.count)):
            with kernel.loop(low, high, "row") as row:
                kernel.store(grouping.starts, row, entry)
    return unsorted[0] > 0


def _start_rows(
    kernel: Kernel, routing: Routing, starts: Array, low: Expr, high: tirx.Expr
) -> None:
    """Fill in the rows that start among the sorted entries `low` to `high`, with few branches."""

    def dest(n: Expr) -> Expr:
        return routing.locate(kernel, 0, n, 0)[0]

    first, stop = kernel.pin(dest(low - 1) + 1, "first"), kernel.pin(dest(high - 1) + 1, "stop")
    with kernel.loop(first, stop, "row") as row:
        kernel.store(starts, row, high)
    n, last = kernel.variable(high - 1, "n"), kernel.variable(stop - 1, "row")
    with kernel.repeat_while(last[0] >= first):
        kernel.store(starts, last[0], n[0])
        kernel.store(n, 0, n[0] - 1)
        kernel.store(last, 0, dest(n[0]))
    # An empty row starts where the next one does.
    following = kernel.variable(high.astype("int32"), "following")
    with kernel.loop(0, stop - first, "step") as step:
        kernel.store(following, 0, tirx.min(following[0], starts[stop - 1 - step]))
        kernel.store(starts, stop - 1 - step, following[0])


def _count_and_place(kernel: Kernel, routing: Routing, team: Team, grouping: Grouping) -> None:
    starts, order = grouping.starts, grouping.order
    wanted = tirx.max(team.threads * 4, BUCKETS)
    shift = kernel.pin(clamp(ceil_log2(kernel, routing.cells // wanted), 0, KEY_BITS), "shift")

    def entry(b: Expr, n: Expr, k: Expr) -> Expr:
        return b * routing.count + n

    with partition(kernel, routing, team, shift, entry, "int32") as buckets:
        groups = Groups(buckets.count, buckets.starts, overhead=(index(1) << shift) // 2 + 1)
        kernel.store(starts, 0, 0)
        with team.each_thread(kernel) as thread:
            first, last = (groups.boundary(kernel, team, t)[0] for t in (thread, thread + 1))
            with kernel.loop(first, last, "bucket") as bucket:
                # Each row's cursor is the start of the next, where it stands once the row is full.
                low = kernel.pin((bucket << shift) + 1, "low")
                high = kernel.pin(tirx.min(low + (index(1) << shift), routing.cells + 1), "high")
                begin = kernel.let(groups.start(bucket), "begin")
                end = kernel.let(groups.start(bucket + 1), "end")
                with kernel.loop(low, high, "row") as row:
                    kernel.store(starts, row, 0)
                for key, _ in buckets.records(kernel, bucket, begin, end):
                    kernel.store(starts, low + key, starts[low + key] + 1)
                sizes_to_starts(kernel, starts, low, high, begin)
                for key, number in buckets.records(kernel, bucket, begin, end):
                    place = kernel.let(starts[low + key], "place")
                    kernel.store(starts, low + key, place + 1)
                    kernel.store(order, place, number)
