"""A hint to fetch memory early, for kernels that would otherwise take turns at waiting and multiplying."""

from typing import Any

from llvmlite import ir
from numba.core import types

from seafec.ops.cpu.runtime.codegen import I32, PointerType, call, primitive

LINE = 16  # floats in a cache line


@primitive(PointerType, returns=types.none)
def prefetch(builder: ir.IRBuilder, pointer: Any) -> None:
    """The address need not be valid."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))
