"""The kernels of a whole MSCA block.

A `norm` is four pointers: a conv's output, and the statistics, weight and bias of the instance norm after it.
"""

from typing import NamedTuple

from seafec.ops.cpu.msea import pointwise_conv
from seafec.ops.cpu.msea.instance_norm import Bands, activate, band_of
from seafec.ops.cpu.msea.pointwise_conv import PLUS, RELU, TIMES, multiply_band
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.layout import write_rows
from seafec.ops.cpu.runtime.lowering import inline, procedure
from seafec.ops.cpu.runtime.matmul import Product, add_product
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    Floats,
    Pointers,
    accumulate,
    clear,
    heap,
    load,
    load_first,
    maximum,
    padded,
    release,
    share,
    sigmoid,
    store,
)
from seafec.ops.cpu.runtime.sums import sum_of_parts


class Tiles(NamedTuple):
    height: int
    width: int
    outputs: int
    down: int
    across: int


@kernel
def convolve_3x3(task: int, y: Floats, norm: Pointers, slope: float, weight: Floats, b: Bands, t: Tiles) -> None:
    """The padded tile is one long row of pixels, in which the three taps of a filter's row lie side by side."""
    sample, tile = divmod(task, t.down * t.across)
    (top, bottom), (left, right) = share(t.height, tile // t.across, t.down), share(t.width, tile % t.across, t.across)
    line, pitch, out_pitch = right - left + 2, padded(b.channels), padded(t.outputs)
    size, count = (bottom - top + 2) * line * pitch, (bottom - top) * line - 2
    pixels = clear(heap(size + count * out_pitch), size + count * out_pitch)
    start, stop, sums = max(left - 1, 0), min(right + 1, t.width), pixels + size
    for row in range(max(top - 1, 0), min(bottom + 1, t.height)):
        target = pixels + ((row - top + 1) * line + start - left + 1) * pitch
        first = sample * b.pixels + row * t.width + start
        activate(target, pitch, first, stop - start, norm[0], norm[1], norm[2], norm[3], slope, b)
    product = Product(t.outputs, 3 * pitch, out_pitch, pitch, 9 * pitch, 3, line * pitch, 3 * pitch)
    add_product(sums, pixels, weight, count, product)
    for row in range(top, bottom):
        results, first = sums + (row - top) * line * out_pitch, sample * b.pixels + row * t.width + left
        write_rows(y, results, out_pitch, first, right - left, 0, t.outputs, t.outputs, b.pixels, 1)
    release(pixels)


@inline
def _multiply(y: Floats, x: Floats, panels: Floats, step: int, other: Floats, count: int, b: Bands) -> None:
    product = pointwise_conv.Pointwise(count, b.channels, b.channels, 1, step)
    multiply_band(y, x, panels, other, count, 0, b.channels, product)


@kernel
def open_attention(
    task: int, y: Floats, scales: Floats, norms: Pointers, slopes: Floats, panels: Floats, b: Bands
) -> None:
    """Put the three scales side by side, and give `y` their 1x1 conv and ReLU."""
    _, start, count = band_of(task, b)
    channel = 0
    for index in range(3):
        norm, part = norms + 4 * index, Bands(b.pixels, b.channels // (4 if index else 2), b.each)
        target, first = scales + start + channel, start // b.channels
        activate(target, b.channels, first, count, norm[0], norm[1], norm[2], norm[3], slopes[index], part)
        channel += part.channels
    _multiply(y + start, scales + start, panels, RELU, y + start, count, b)


@kernel
def close_attention(
    task: int, y: Floats, sums: Floats, scales: Floats, panels: Floats, projection: Floats, batch: int, b: Bands
) -> None:
    """Turn `y` from the depthwise convs' output into the attention's. `sums` is (bands, batch, channels)."""
    sample, start, count = band_of(task, b)
    y, scales, attended = y + start, scales + start, heap(count * b.channels)
    _multiply(attended, y, panels, TIMES, scales, count, b)
    _multiply(y, attended, projection, PLUS, scales, count, b)
    release(attended)
    for channel in range(0, b.channels, LANES):
        summed = sum_of_parts(y + channel, count, b.channels, LANES)
        store(sums + (task % b.each * batch + sample) * b.channels + channel, summed / b.pixels)


@procedure
def _linear(y: Floats, x: Floats, weight: Floats, bias: Floats, inputs: int, outputs: int) -> None:
    for channel in range(0, outputs, LANES):
        store(y + channel, load_first(bias + channel, outputs - channel))
    add_product(y, x, weight, 1, Product(outputs, inputs, 0, 0, inputs, 1, 0, 0))


@kernel
def excite(
    sample: int, gates: Floats, means: Floats, squeeze: Floats, squeeze_bias: Floats, expand: Floats,
    expand_bias: Floats, b: Bands,
) -> None:  # fmt: skip
    gate, hidden = gates + sample * b.channels, heap(b.channels)
    _linear(hidden, means + sample * b.channels, squeeze, squeeze_bias, b.channels, b.channels // 4)
    for channel in range(0, b.channels // 4, LANES):
        store(hidden + channel, maximum(load(hidden + channel, ONE), 0.0))
    _linear(gate, hidden, expand, expand_bias, b.channels // 4, b.channels)
    for channel in range(0, b.channels, LANES):
        store(gate + channel, sigmoid(load(gate + channel, ONE)))
    release(hidden)


@kernel
def add_gated(task: int, y: Floats, x: Floats, gates: Floats, b: Bands) -> None:
    sample, start, count = band_of(task, b)
    for row in range(start, start + count * b.channels, b.channels):
        for channel in range(0, b.channels, LANES):
            gate = load(gates + sample * b.channels + channel, ONE)
            accumulate(y + row + channel, load(x + row + channel, ONE) * gate)
