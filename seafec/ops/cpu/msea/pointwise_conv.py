"""A 1x1 convolution with the elementwise step after it.

On 32 or 64 channels, BLAS and a separate pass spend nearly as long on memory as on multiplying.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.layout import transpose
from seafec.ops.cpu.runtime.lowering import procedure
from seafec.ops.cpu.runtime.matmul import PANEL, ROWS, add_outer, load_sums, store_sums
from seafec.ops.cpu.runtime.prefetch import prefetch
from seafec.ops.cpu.runtime.simd import TWO, Floats, ceil_div, load, maximum, store
from seafec.ops.msea import plain_pointwise
from seafec.ops.pages import empty_map

BAND, SLAB = 16 * ROWS, 128  # the most pixels and outputs in a task
NONE, RELU, TIMES, PLUS = range(4)
STEPS = {"none": NONE, "relu": RELU, "times": TIMES, "plus": PLUS}


class Pointwise(NamedTuple):
    pixels: int
    inputs: int
    outputs: int
    slabs: int
    step: int


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None, then: str, other: Tensor | None) -> list[Tensor]:
    outputs, inputs = weight.shape
    shape = (*x.shape[:-1], outputs)
    if outputs < PANEL or x.shape[-1] != inputs or (other is not None and other.shape != shape):
        return [plain_pointwise(x, weight, bias, then, other)]
    product = Pointwise(x.numel() // inputs, inputs, outputs, ceil_div(outputs, SLAB), STEPS[then])
    y, panels = empty_map(shape), x.new_empty((ceil_div(outputs, PANEL), inputs + 1, PANEL))
    pack(panels.shape[0], panels, weight, x.new_zeros(outputs) if bias is None else bias, product)
    _multiply(ceil_div(product.pixels, BAND) * product.slabs, y, x, panels, y if other is None else other, product)
    return [y]


def pointwise_backward(
    grads: list[Tensor], saved: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, then: str,
    other: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    (dy,), d_other = grads, []
    if then == "relu":
        dy = torch.ops.aten.threshold_backward(dy, *pointwise(x, weight, bias, "none", None), 0)
    elif other is not None:
        d_other = pointwise(x, weight, bias, "times", dy) if then == "times" else [dy.clone()]
        dy = torch.mul(dy, other, out=empty_map(dy.shape)) if then == "times" else dy
    rows = dy.flatten(0, -2)
    d_bias = [] if bias is None else [rows.sum(0)]
    return [*pointwise(dy, weight.T.contiguous(), None, "none", None), rows.T @ x.flatten(0, -2), *d_bias, *d_other]


@kernel
def pack(task: int, panels: Floats, weight: Floats, bias: Floats, p: Pointwise) -> None:
    """A panel has a row for the bias and one for each input. The last overlaps the one before, so all are whole."""
    panel, first = panels + task * (p.inputs + 1) * PANEL, min(task * PANEL, p.outputs - PANEL)
    store(panel, load(bias + first, TWO))
    transpose(panel + PANEL, PANEL, weight + first * p.inputs, p.inputs, PANEL, p.inputs)


@kernel
def _multiply(task: int, y: Floats, x: Floats, panels: Floats, other: Floats, p: Pointwise) -> None:
    start, low = task // p.slabs * BAND, task % p.slabs * SLAB
    at, count = start * p.outputs, min(BAND, p.pixels - start)
    multiply_band(y + at, x + start * p.inputs, panels, other + at, count, low, min(low + SLAB, p.outputs), p)


@procedure
def multiply_band(
    y: Floats, x: Floats, panels: Floats, other: Floats, pixels: int, low: int, high: int, p: Pointwise
) -> None:
    """Outputs `low` to `high` of a few pixels. Meanwhile it fetches the next band of `x`."""
    for output in range(low, high, PANEL):
        panel, first = panels + output * (p.inputs + 1), min(output, p.outputs - PANEL)
        for pixel in range(0, pixels, ROWS):
            for row in range(pixel, pixel + ROWS):
                prefetch(y + ((row + ROWS) * p.outputs + first))
                prefetch(other + ((row + ROWS) * p.outputs + first))
                prefetch(x + ((row + pixels) * p.inputs + first))
            rows, at, count = x + pixel * p.inputs, pixel * p.outputs + first, pixels - pixel
            sums = load_sums(panel, 0, count, TWO)
            for index in range(p.inputs):
                sums = add_outer(rows, p.inputs, count, index, load(panel + (index + 1) * PANEL, TWO), sums)
            if p.step == RELU:
                sums = maximum(sums, 0.0)
            elif p.step == TIMES:
                sums *= load_sums(other + at, p.outputs, count, TWO)
            elif p.step == PLUS:
                sums += load_sums(other + at, p.outputs, count, TWO)
            store_sums(y + at, p.outputs, count, sums)
