"""The loops that only inference needs: MEFE's pooling, and its steps that hold a norm."""

from seafec.ops.cpu.edge_kernels import Maps, gather_filters, pooled_size
from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.patches import ceil_div
from seafec.ops.cpu.simd import (
    LANES,
    ONE,
    Floats,
    Integers,
    Pointers,
    Vectors,
    full,
    inline,
    load,
    load_first,
    maximum,
    sigmoid,
    sqrt,
    stack,
    store_first,
)

CONTEXT_TENSORS = 10  # a conv's weight and its norm's four, twice
GATE_PIXELS = 256


@inline
def _bin(index: int, size: int, scale: int, stride: int, grid: int) -> tuple[int, int]:
    if grid:
        return index * size // scale, ceil_div((index + 1) * size, scale)
    return index * scale * stride, min((index + 1) * scale * stride, size)


@kernel
def pool(
    task: int, pooled: Pointers, x: Floats, height: int, width: int, channels: int, stride: int,
    scales: Integers, maps: Maps,
) -> None:  # fmt: skip
    """A task takes a stripe of one sample at every scale, so that it reads the stripe from memory once."""
    sample, stripe = divmod(task, maps.tiles_down)
    for index in range(maps.scales):
        scale = scales[index]
        rows, columns = pooled_size(maps.height, scale, maps.grid), pooled_size(maps.width, scale, maps.grid)
        for row in range(stripe * rows // maps.tiles_down, (stripe + 1) * rows // maps.tiles_down):
            top, bottom = _bin(row, height, scale, stride, maps.grid)
            for column in range(columns):
                left, right = _bin(column, width, scale, stride, maps.grid)
                target = pooled[index] + ((sample * rows + row) * columns + column) * channels
                share = 1 / ((bottom - top) * (right - left))
                for channel in range(0, channels, LANES):
                    summed = full(0.0, ONE)
                    for y in range(top, bottom):
                        line, part = x + (sample * height + y) * width * channels + channel, full(0.0, ONE)
                        for at in range(left, right):
                            part += load_first(line + at * channels, channels - channel)
                        summed += part
                    store_first(target + channel, summed * share, channels - channel)


@inline
def _affine(norm: Pointers, eps: float, channel: int, count: int) -> tuple[Vectors, Vectors]:
    gain = load_first(norm[0] + channel, count) / sqrt(load_first(norm[3] + channel, count) + eps)
    return gain, load_first(norm[1] + channel, count) - load_first(norm[2] + channel, count) * gain


@kernel
def finish_contexts(
    task: int, contexts: Pointers, reduced: Pointers, tensors: Pointers, eps: Floats, scales: Integers, maps: Maps
) -> None:
    """Norm, ReLU, depthwise 3x3, norm, ReLU, for one scale of one sample."""
    sample, index = divmod(task, maps.scales)
    rows, columns = (
        pooled_size(maps.height, scales[index], maps.grid),
        pooled_size(maps.width, scales[index], maps.grid),
    )
    origin, filters = sample * rows * columns * maps.each, stack(9 * LANES)
    tensors += index * CONTEXT_TENSORS
    for block in range(0, maps.each, LANES):
        count = maps.each - block
        gain, shift = _affine(tensors + 1, eps[2 * index], block, count)
        gather_filters(filters, tensors[5] + block * 9, count)
        last_gain, last_shift = _affine(tensors + 6, eps[2 * index + 1], block, count)
        values, target = reduced[index] + origin + block, contexts[index] + origin + block
        for row in range(rows):
            for column in range(columns):
                spread = full(0.0, ONE)
                for i in range(3):
                    for j in range(3):
                        y, x = row + i - 1, column + j - 1
                        if 0 <= y < rows and 0 <= x < columns:
                            value = load_first(values + (y * columns + x) * maps.each, count) * gain + shift
                            spread += maximum(value, 0.0) * load(filters + (3 * i + j) * LANES, ONE)
                result = maximum(spread * last_gain + last_shift, 0.0)
                store_first(target + (row * columns + column) * maps.each, result, count)


@kernel
def add_gates(
    task: int, features: Floats, mixed: Floats, norm: Pointers, eps: float, pixels: int, channels: int
) -> None:
    """features += sigmoid(norm(mixed))"""
    for channel in range(0, channels, LANES):
        count = channels - channel
        gain, shift = _affine(norm, eps, channel, count)
        for pixel in range(task * GATE_PIXELS, min((task + 1) * GATE_PIXELS, pixels)):
            at = pixel * channels + channel
            gate = sigmoid(load_first(mixed + at, count) * gain + shift)
            store_first(features + at, load_first(features + at, count) + gate, count)
