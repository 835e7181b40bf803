"""Failures inside TVM, reported with the node of the model that caused them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import relax, tirx

from .. import op

_NODE = "tvm_scatter.node"


class BuildError(RuntimeError):
    """TVM could not build a part of a model."""


def first_line(error: BaseException) -> str:
    """TVM appends whole programs to some of its errors."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """An error that does not already say what is wrong with the model names `what`."""
    try:
        yield
    except (NotImplementedError, MemoryError, ValueError, TypeError):
        raise
    except Exception as error:
        if str(error).startswith("cannot build"):  # it has lost its class on the way through TVM
            raise BuildError(str(error)) from error.__cause__
        raise BuildError(f"cannot build {what}: {first_line(error)}") from error


def origin_of(kernel: tirx.PrimFunc) -> str:
    return f"node {str(kernel.attrs.get(_NODE, '?'))!r}"


def NameKernels() -> tvm.transform.Pass:
    """Record on each kernel a variable that it computes. Frontends name those after nodes."""

    def run(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        mod = mod.clone()
        for function in [
            each for each in mod.functions.values() if isinstance(each, relax.Function)
        ]:
            for binding in (each for block in function.body.blocks for each in block.bindings):
                if op.name_of(binding.value) in ("relax.call_tir", "relax.call_tir_inplace"):
                    callee = binding.value.args[0]
                    if _NODE not in mod[callee].attrs:
                        mod[callee] = mod[callee].with_attr(_NODE, binding.var.name)
        return mod

    return tvm.transform.module_pass(run, opt_level=0, name="NameKernels")


def find_culprit(lowered: tvm.IRModule, target: tvm.target.Target) -> None:
    """After code generation has failed, raise for the first kernel that fails alone."""
    for kernel in lowered.functions.values():
        if isinstance(kernel, tirx.PrimFunc) and _NODE in kernel.attrs:
            try:
                tirx.build(kernel.with_attr("global_symbol", "kernel"), target)
            except Exception as error:
                raise BuildError(
                    f"cannot build {origin_of(kernel)}: {first_line(error)}"
                ) from error
