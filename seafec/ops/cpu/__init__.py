"""The Numba backend. Kernels are vectorised over channels, so no stride, dilation or map size is a special case."""

import functools

import numba
import torch

# Now, so that a Numba that they cannot be defined on fails while the backend is still being chosen.
from seafec.ops.cpu import entry, msea
from seafec.ops.cpu.runtime.layout import Strides, to_rows
from seafec.ops.cpu.runtime.program import NOWHERE, Program

__all__ = ["entry", "msea", "why_not"]


def why_not(device: torch.device, forced: bool) -> str:
    if device.type != "cpu":
        return f"it runs on the CPU, and the input is on {device}"
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return "NUMBA_DISABLE_JIT is set"
    _compile_one_kernel()
    return ""


@functools.cache
def _compile_one_kernel() -> None:
    """Raise `KernelError` now. Once torch.compile has put our op in a graph, the reference path cannot take over."""
    to_rows(Program(1), NOWHERE, Strides(1, 1, 1), 1, 1, 1)
