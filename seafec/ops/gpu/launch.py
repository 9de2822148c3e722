# mypy: ignore-errors
"""How kernels are declared and launched, and how their threads divide the work.

A map is a matrix with a row for each pixel. A thread serves one stream of pixels, for one channel in SCARF and four in
MEFE, and holds their weights and sums in registers. No thread reads what another writes in the same launch and none
uses atomics: each writes partial sums, which a later launch adds in a fixed order. So results repeat bit for bit.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from seafec.ops.dispatch import KernelError
from seafec.ops.spec import ceil_div

#: The threads of a program. The interpreter runs programs one by one, so there they are larger.
LANES = 1024 if triton.knobs.runtime.interpret else 128


#: The arguments that are read or written several values at a time. Each starts at a multiple of 16 bytes.
WIDE = "filters weight norm context_norm sums partial source target context upstream strips pooled_grads".split()  # noqa: SIM905


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, blind to sizes and users' addresses: the binary that `seafec check` proved serves every shape."""
    names = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name in names if name.islower() and name not in WIDE])


def aligned(width: int) -> int:
    """A row length that suits wide loads and tensor cores."""
    return ceil_div(width, 8) * 8


class Pass(SimpleNamespace):
    """The sizes and tensors of one forward or backward pass. A kernel takes those that its arguments name."""

    def launch(self, kernel: Any, lanes: int, copies: int = 1, **values: Any) -> None:
        values = {"LANES": LANES, **vars(self), **values}
        arguments = {name: values[name] for name in kernel.arg_names}
        try:  # most of the work is multiply-adds, which Triton 3.10 will no longer fuse unasked
            kernel[ceil_div(lanes, values["LANES"]), copies](**arguments, enable_fp_fusion=True)
        except (triton.TritonError, OSError) as error:  # it did not compile, or its cache cannot be written
            raise KernelError(f"{kernel.__name__}: {error}") from error

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


@triton.jit
def lanes(streams, channels, LANES: tl.constexpr):
    """Each thread's stream and channel, and whether it has work. One without work may still read its weights."""
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    return tl.minimum(lane // channels, streams - 1), lane % channels, lane < streams * channels


@triton.jit
def eights(length):
    """Tells the compiler that a length is `aligned`."""
    return length // 8 * 8


@triton.jit
def channel_at(column, each, share):
    """MEFE pads each scale's channels from `each` to `share` columns. A column's channel, and whether it has one."""
    return column // share * each + column % share, column % share < each


@triton.jit
def at(row, pitch, column):
    """An offset in a matrix. Rows and columns fit 32 bits, and their product need not."""
    return row.to(tl.int64) * pitch + column


@triton.jit
def load(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def store_sums(partial, sums, stream, rows, pitch, column, live):
    """Write a thread's sums into `partial`, which is (streams, rows, pitch)."""
    pointers = partial + at(stream, rows * pitch, column)
    for index in tl.static_range(len(sums)):
        tl.store(pointers + index * pitch, sums[index], live)
