"""A 1x1 convolution with the elementwise step after it.

On 32 or 64 channels, BLAS and a separate pass spend nearly as long on memory as on multiplying.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.prefetch import prefetch
from seafec.ops.cpu.simd import (
    LANES,
    ONE,
    SQUARE,
    Count,
    Floats,
    Vectors,
    inline,
    load,
    load_first,
    maximum,
    stack,
    store,
    store_strided,
    transposed,
)
from seafec.ops.msea import plain_pointwise
from seafec.ops.pages import empty_map

TWO = Count(2)
PANEL, RUN = 2 * LANES, 6  # outputs and pixels at once: twelve sums, which leave AVX2 four registers for operands
BAND, SLAB = 16 * RUN, 128  # the most pixels and outputs in a task
NONE, RELU, TIMES, PLUS = range(4)
STEPS = {"none": NONE, "relu": RELU, "times": TIMES, "plus": PLUS}


class Product(NamedTuple):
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
    product = Product(x.numel() // inputs, inputs, outputs, -(-outputs // SLAB), STEPS[then])
    y, panels = empty_map(shape), x.new_empty((-(-outputs // PANEL), inputs + LANES, PANEL))
    _pack(panels.shape[0], panels, weight, x.new_zeros(outputs) if bias is None else bias, product)
    _multiply(-(-product.pixels // BAND) * product.slabs, y, x, panels, y if other is None else other, product)
    return [y]


def pointwise_backward(
    grads: list[Tensor], kept: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, then: str,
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
def _pack(task: int, panels: Floats, weight: Floats, bias: Floats, p: Product) -> None:
    """A panel has a row for the bias, one for each input, and spare rows that let the last square be whole."""
    panel, square = panels + task * (p.inputs + LANES) * PANEL, stack(LANES * LANES)
    for half in range(0, PANEL, LANES):
        first = min(task * PANEL, p.outputs - PANEL) + half
        store(panel + half, load(bias + first, ONE))
        for start in range(0, p.inputs, LANES):
            for row in range(LANES):
                store(square + row * LANES, load_first(weight + ((first + row) * p.inputs + start), p.inputs - start))
            store_strided(panel + ((start + 1) * PANEL + half), transposed(load(square, SQUARE)), PANEL)


@inline
def _finish(y: Floats, other: Floats, at: int, values: Vectors, step: int) -> None:
    if step == RELU:
        values = maximum(values, 0.0)
    elif step == TIMES:
        values *= load(other + at, TWO)
    elif step == PLUS:
        values += load(other + at, TWO)
    store(y + at, values)


@kernel
def _multiply(task: int, y: Floats, x: Floats, panels: Floats, other: Floats, p: Product) -> None:
    """The last panel overlaps the one before it, and a short run repeats its last pixel, so nothing needs a mask."""
    start, low = task // p.slabs * BAND, task % p.slabs * SLAB
    last = min(start + BAND, p.pixels) - 1
    for output in range(low, min(low + SLAB, p.outputs), PANEL):
        panel, first = panels + output * (p.inputs + LANES), min(output, p.outputs - PANEL)
        for p0 in range(start, last + 1, RUN):
            for pixel in range(p0, p0 + RUN):
                prefetch(y + ((pixel + RUN) * p.outputs + first))
                prefetch(other + ((pixel + RUN) * p.outputs + first))
                prefetch(x + ((pixel + BAND) * p.inputs + first))
            p1, p2, p3 = min(p0 + 1, last), min(p0 + 2, last), min(p0 + 3, last)
            p4, p5 = min(p0 + 4, last), min(p0 + 5, last)
            y0 = y1 = y2 = y3 = y4 = y5 = load(panel, TWO)
            for k in range(p.inputs):
                weights, column = load(panel + (k + 1) * PANEL, TWO), x + k
                y0 += weights * column[p0 * p.inputs]
                y1 += weights * column[p1 * p.inputs]
                y2 += weights * column[p2 * p.inputs]
                y3 += weights * column[p3 * p.inputs]
                y4 += weights * column[p4 * p.inputs]
                y5 += weights * column[p5 * p.inputs]
            _finish(y, other, p0 * p.outputs + first, y0, p.step)
            _finish(y, other, p1 * p.outputs + first, y1, p.step)
            _finish(y, other, p2 * p.outputs + first, y2, p.step)
            _finish(y, other, p3 * p.outputs + first, y3, p.step)
            _finish(y, other, p4 * p.outputs + first, y4, p.step)
            _finish(y, other, p5 * p.outputs + first, y5, p.step)
