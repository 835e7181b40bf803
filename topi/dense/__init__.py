"""A generic CPU schedule for the rest of a model: inline, tile, vectorize and parallelize."""

from collections import Counter
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..kernel import Array, Expr, Kernel, find_all, same, substitute
from ..safeguards import safeguarded
from ..stages import Stage, nests_of, stage_of
from .loops import emit_elementwise, in_parallel
from .reduction import emit_reduction

#: Inlining stops at a formula this large: each shared subexpression can double it.
MOST_LOADS = 64


def schedule(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """An equivalent of an unscheduled function. One that it cannot read comes back as it is."""
    nests = None if "tirx.is_scheduled" in function.attrs else nests_of(function)
    if nests is None:
        return function
    steps = _inline([stage_of(nest) or nest for nest in nests], function.params)
    if not any(isinstance(each, Stage) for each in steps):
        return function
    steps = [replace(x, value=safeguarded(x.value)) if isinstance(x, Stage) else x for x in steps]
    kernel = Kernel()
    while steps:
        step = steps.pop(0)
        if not isinstance(step, Stage):
            kernel.emit(in_parallel(step))
        elif step.reduced:
            is_last_reader = step.buffer not in set(function.params) and _is_epilogue(step, steps)
            emit_reduction(kernel, step, steps.pop(0) if is_last_reader else None)
        else:
            emit_elementwise(kernel, step)
    body = kernel.finish()
    used = set(find_all(body, tirx.Var))
    temporaries = [each for each in function.body.block.alloc_buffers if each in used]
    body, temporaries = _without_bfloat16(body, temporaries)
    root = s_tir.SBlock(
        [], [], [], "root", tirx.stmt_seq(*map(tirx.AllocBuffer, temporaries), body)
    )
    scheduled = function.with_body(s_tir.SBlockRealize([], True, root))
    return scheduled.with_attr("tirx.is_scheduled", True)


def _without_bfloat16(body: tirx.Stmt, temporaries: list[Any]) -> tuple[tirx.Stmt, list[Any]]:
    """Temporaries of that type become float32, since TVM cannot allocate them."""
    narrow = [each for each in temporaries if Array(each).dtype == "bfloat16"]
    wide = {
        each: tirx.decl_buffer(each.ty.shape, "float32", each.name, layout=None) for each in narrow
    }

    def load(node: tirx.Expr) -> Expr:
        return (
            tirx.BufferLoad(wide[node.source], node.indices).astype("bfloat16")
            if node.source in wide
            else node
        )

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        return (
            tirx.BufferStore(wide[node.buffer], node.value.astype("float32"), node.indices)
            if node.buffer in wide
            else node
        )

    if wide:
        body = tvm_ffi.structural_map(body, [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store)])
    return body, [wide.get(each, each) for each in temporaries]


def _reads(step: Any) -> list[Expr]:
    return step.loads if isinstance(step, Stage) else find_all(step, tvm.ir.TensorLoad)


def _inline(steps: list[Any], parameters: Any) -> list[Any]:
    """Compute an elementwise temporary where it is read, unless that repeats its arithmetic."""
    kept: list[Any] = []
    outputs = set(parameters)
    for step in reversed(steps):
        readers = [each for each in kept if any(_is_of(load, step) for load in _reads(each))]
        inlines = (
            isinstance(step, Stage)
            and not step.reduced
            and step.buffer not in outputs
            and all(isinstance(each, Stage) for each in readers)
            and (step.is_view or (len(readers) == 1 and _reads_once(readers[0], step)))
        )
        if inlines:
            kept = [_with_inlined(each, step) if each in readers else each for each in kept]
        else:
            kept.insert(0, step)
    return kept


def _is_of(load: tirx.Expr, step: Any) -> bool:
    return isinstance(step, Stage) and load.source.same_as(step.buffer)


def _reads_once(reader: Stage, source: Stage) -> bool:
    places = Counter(tvm_ffi.StructuralKey(x.indices) for x in reader.loads if _is_of(x, source))
    small = len(reader.loads) + places.total() * len(source.loads) <= MOST_LOADS
    return small and len(places) == 1 and same(reader.points, source.points)


def _with_inlined(reader: Stage, source: Stage) -> Stage:
    def expand(load: tirx.Expr) -> Expr:
        if not _is_of(load, source):
            return load
        places = zip(source.axes, load.indices, strict=True)
        return substitute(source.value, {axis: at.astype(axis.ty.dtype) for axis, at in places})

    return replace(reader, value=tvm_ffi.structural_map(reader.value, (tvm.ir.TensorLoad, expand)))


def _is_epilogue(reduction: Stage, later: list[Any]) -> bool:
    """Whether the next step alone reads `reduction`, each element for its own."""
    if not later or not isinstance(later[0], Stage) or later[0].reduced:
        return False
    step = later[0]
    own = [load for load in step.loads if _is_of(load, reduction)]
    return (
        tvm_ffi.structural_equal(step.shape, reduction.shape)
        and all(tvm_ffi.structural_equal(list(load.indices), step.axes) for load in own)
        and not any(_is_of(load, reduction) for each in later[1:] for load in _reads(each))
    )
