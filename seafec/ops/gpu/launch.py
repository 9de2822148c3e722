# mypy: ignore-errors
"""How kernels are declared and launched, and how their threads divide the work.

A map is a matrix with a row for each pixel. A thread serves one channel of one stream of pixels, and holds that
channel's weights and sums in registers. No thread reads what another writes in the same launch and none uses atomics:
each writes partial sums, which a later launch adds in a fixed order. So results repeat bit for bit.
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


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, blind to sizes and addresses: the binary that `seafec check` proved serves every shape.

    Only `filters` is read four values at a time, and it is always a whole allocation.
    """
    names = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name in names if name.islower() and name != "filters"])


class Pass(SimpleNamespace):
    """The sizes and tensors of one forward or backward pass. A kernel takes those that its arguments name."""

    def launch(self, kernel: Any, lanes: int, copies: int = 1, **values: Any) -> None:
        values = {"LANES": LANES, **vars(self), **values}
        try:
            kernel[ceil_div(lanes, values["LANES"]), copies](**{name: values[name] for name in kernel.arg_names})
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
