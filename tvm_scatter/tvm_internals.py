"""Every use of a private name of TVM. tests/test_workarounds.py says when one can go."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tvm
from tvm import relax


@contextmanager
def open_block(
    builder: relax.BlockBuilder, dataflow: bool = False
) -> Iterator[Callable[[], relax.BindingBlock]]:
    """Collect bindings outside `builder.function`, until the yielded function returns them."""
    ended: list[relax.BindingBlock] = []

    def close() -> relax.BindingBlock:
        if not ended:
            ended.append(builder._end_block())
        return ended[0]

    (builder._begin_dataflow_block if dataflow else builder._begin_binding_block)()
    try:
        yield close
    finally:
        close()  # a builder that is dropped with an open block prints a warning


def retyped(tensor: tvm.runtime.Tensor, dtype: str) -> tvm.runtime.Tensor:
    """The same memory, as elements of another type of the same width."""
    return tensor._create_view(tensor.shape, dtype)


def modules_of_kind(executable: tvm.runtime.Module, kind: str) -> list[tvm.runtime.Module]:
    return executable._collect_from_import_tree(lambda each: each.kind == kind)
