"""Arrays other than a kernel's arguments: scratch, shared memory, and the fault record."""

from contextlib import AbstractContextManager

import tvm_ffi
from tvm import tirx

from ..kernel import Array, Expr, Kernel, bytes_of, index
from .intrinsics import shared_pointer
from .runtime import RECORD_WORDS

#: The most shared memory that a block gets without asking the driver for more.
SHARED_BYTES = 48 << 10


def _call_runtime(result: str, name: str, *arguments: Expr | str) -> Expr:
    # A kernel cannot name its device, but TVM writes it into every tensor that it passes.
    null = tirx.reinterpret("handle", tirx.const(0, "uint64"))
    on = tirx.tvm_stack_make_array(null, tirx.tvm_stack_make_shape(0), 0, 1, "uint8", 0)
    function = f"tvm_scatter.cuda.{name}"
    return tirx.call_intrin(result, "tirx.tvm_call_packed", function, on, *arguments)


def _view(kernel: Kernel, pointer: Expr, size: Expr, dtype: str, name: str) -> Array:
    return kernel.view(kernel.let(pointer, f"{name}_memory"), size, dtype, name)


def scratch(kernel: Kernel, size: Expr, dtype: str, name: str) -> Array:
    """Uninitialized device memory, one block for each `name`. It needs no freeing."""
    pointer = _call_runtime("handle", "scratch", name, index(size) * bytes_of(dtype))
    return _view(kernel, pointer, size, dtype, name)


def shared(kernel: Kernel, size: int, dtype: str, name: str) -> Array:
    """Shared memory that TVM takes for global, so that it adds no barriers of its own."""
    return _view(kernel, shared_pointer(name, size * bytes_of(dtype)), size, dtype, name)


def fault_record(kernel: Kernel) -> Array:
    return _view(kernel, _call_runtime("handle", "fault_record"), RECORD_WORDS, "int64", "fault")


def wait_for_stream(kernel: Kernel) -> None:
    kernel.emit(_call_runtime("int32", "wait"))


def variables_on_stack(kernel: Kernel) -> AbstractContextManager[None]:
    """Wrap host code in this, or TVM allocates its variables on the GPU and the host crashes."""

    def on_stack(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        array = Array(allocation.buffer)
        if array.buffer.ty.storage_scope != "global":
            return allocation
        words = -(-int(array.buffer.ty.shape[0]) * bytes_of(array.dtype) // 8)
        return tirx.DeclBuffer(array.buffer, data=tirx.tvm_stack_alloca("shape", words))

    return kernel.nest(lambda body: tvm_ffi.structural_map(body, (tirx.AllocBuffer, on_stack)))
