"""How an ordered list of rules picks a schedule, at compile time or at run time."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import tvm
from tvm import tirx

from .kernel import Expr, Kernel, all_of, constant, index, substitute
from .problem import Scatter

Context = TypeVar("Context")

forced_schedule: ContextVar[str | None] = ContextVar("forced_schedule", default=None)


@dataclass(frozen=True)
class Schedule(Generic[Context]):
    """A way to run a scatter. Conditions are Python or TIR booleans."""

    name: str
    #: When this schedule is picked, in words, for the compile report.
    reason: str
    emit: Callable[[Kernel, Scatter, Context], None]
    #: Whether the schedule is expected to be the fastest of those not yet declined.
    suits: Callable[[Scatter, Context], Expr]
    #: Whether the schedule would be correct.
    supports: Callable[[Scatter], Expr] = lambda scatter: True


def emit_best(
    kernel: Kernel,
    schedules: Sequence[Schedule[Context]],
    scatter: Scatter,
    context: Context,
    threads: Expr | None = None,
) -> str:
    """Emit the first schedule whose rule holds, and say which that is.

    Every schedule that might be picked at run time is emitted, once. The last is the default.
    `threads` is the number of threads, if the rules depend on it.
    """
    forced = [
        (each.supports(scatter), each) for each in schedules if each.name == forced_schedule.get()
    ]
    ruled = [
        (all_of(each.supports(scatter), each.suits(scatter, context)), each)
        for each in schedules[:-1]
    ]
    rules = possible([*forced, *ruled, (True, schedules[-1])])
    emitters = list(dict.fromkeys(schedule.emit for _, schedule in rules))
    choice = kernel.variable(0, "schedule")
    for schedule in first_that_holds(kernel, rules):
        kernel.store(choice, 0, emitters.index(schedule.emit))
    branches = [(choice[0] <= number, emit) for number, emit in enumerate(emitters)]
    for emit in first_that_holds(kernel, branches):
        emit(kernel, scatter, context)
    return _described(rules, threads)


def _described(rules: Sequence[tuple[Expr, Schedule]], threads: Expr | None) -> str:
    def listed(rules: Sequence[tuple[Expr, Schedule]]) -> str:
        return ", else ".join(f"{each.name} ({each.reason})" for _, each in rules)

    if len(rules) == 1:
        return listed(rules)
    if isinstance(threads, tirx.Var):
        count = int(os.environ.get("TVM_NUM_THREADS") or tvm.runtime.num_threads())
        here = possible(
            [(substitute(all_of(x), {threads: index(count)}), each) for x, each in rules]
        )
        if len(here) == 1:
            return f"{listed(here)}, with {count} threads"
    return f"by the sizes at run time: {listed(rules)}"


def possible(branches: Sequence[tuple[Expr, Any]]) -> list[tuple[Expr, Any]]:
    """Drop the branches of an if-else chain that can never be taken."""
    analyzer = tvm.sym.Analyzer()
    result = []
    for condition, choice in branches:
        known = constant(analyzer.simplify(all_of(condition)))
        if known != 0:
            result.append((condition, choice))
        if known:
            break
    return result


def first_that_holds(kernel: Kernel, branches: Sequence[tuple[Expr, Any]]) -> Iterator[Any]:
    """Yield each choice inside its branch of an if-else chain. The last is the default."""
    with ExitStack() as chain:
        for condition, choice in branches[:-1]:
            with kernel.when(condition):
                yield choice
            chain.enter_context(kernel.otherwise())
        yield branches[-1][1]
