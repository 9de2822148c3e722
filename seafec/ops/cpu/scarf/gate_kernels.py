"""SCARF's channel gate, one sample to a task. It runs over (channel, tap), where the other kernels have blocks."""

from seafec.ops.cpu.patches import Grid
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.layout import transpose, unblock
from seafec.ops.cpu.runtime.lowering import inline, procedure
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    Floats,
    Vectors,
    accumulate,
    clear,
    full,
    heap,
    load,
    release,
    sigmoid,
    stack,
    store,
)
from seafec.ops.cpu.runtime.sums import sum_of_parts

MARGIN = 32  # zeros on both sides of a row, more than the filter reaches


@procedure
def _sum_parts(row: Floats, sums: Floats, parts: int, scale: float, grid: Grid) -> None:
    """Add up one sample's `parts` into a zeroed `row`."""
    taps = grid.size * grid.size
    block = stack(taps * LANES)
    for channel in range(0, grid.pitch, LANES):
        for index in range(0, taps * LANES, LANES):
            summed = sum_of_parts(sums + channel * taps + index, parts, grid.pitch * taps, LANES)
            store(block + index, summed * scale)
        unblock(row + channel * taps, taps, block, LANES, grid.channels - channel, taps)


@inline
def _to_blocks(blocks: Floats, row: Floats, grid: Grid) -> None:
    taps = grid.size * grid.size
    for channel in range(0, grid.pitch, LANES):
        transpose(blocks + channel * taps, LANES, row + channel * taps, taps, min(LANES, grid.channels - channel), taps)


@inline
def _correlate(row: Floats, eca: Floats, span: int, direction: int) -> Vectors:
    result = full(0.0, ONE)
    for index in range(span):
        result += load(row + direction * (index - span // 2), ONE) * eca[index]
    return result


@inline
def _whole_scale(blend: float, grid: Grid) -> float:
    """The gate carries its own factor of 2, the softmax's factor of the number of taps, and the blend's."""
    return 2 * grid.size * grid.size * blend


@kernel
def gate(
    task: int, gates: Floats, means: Floats, sums: Floats, eca: Floats, span: int, scale: float, grid: Grid
) -> None:
    """The gate in blocks. `means` gets a row with its margins."""
    width, scale = grid.size * grid.size * grid.pitch, _whole_scale(scale, grid)
    mean, row = clear(means + task * (width + 2 * MARGIN), width + 2 * MARGIN) + MARGIN, heap(width)
    _sum_parts(mean, sums + task * grid.bands * width, grid.bands, 1 / grid.pixels, grid)
    for index in range(0, width, LANES):
        store(row + index, sigmoid(_correlate(mean + index, eca, span, 1)) * scale)
    _to_blocks(gates + task * width, row, grid)
    release(row)


@kernel
def gate_backward(
    task: int, mean_grads: Floats, weight_sums: Floats, gate_sums: Floats, parts: int, means: Floats,
    first_sample: int, eca: Floats, span: int, scale: float, grid: Grid,
) -> None:  # fmt: skip
    """The gradient that every pixel's features get through the means.

    `weight_sums` gets that of `eca`, and then that of the logarithm of `scale`.
    """
    sample, width, scale = first_sample + task, grid.size * grid.size * grid.pitch, _whole_scale(scale, grid)
    mean, sums = means + sample * (width + 2 * MARGIN) + MARGIN, weight_sums + sample * (span + 1) * LANES
    memory = clear(heap(2 * width + 2 * MARGIN), width + 2 * MARGIN)
    grads, row = memory + MARGIN, memory + width + 2 * MARGIN
    clear(sums, (span + 1) * LANES)
    _sum_parts(grads, gate_sums + sample * parts * width, parts, 1.0, grid)
    for index in range(0, width, LANES):
        value = sigmoid(_correlate(mean + index, eca, span, 1))
        accumulate(sums + span * LANES, load(grads + index, ONE) * value * scale)
        d_logit = load(grads + index, ONE) * value * (1.0 - value) * scale
        store(grads + index, d_logit)
        for offset in range(span):
            accumulate(sums + offset * LANES, d_logit * load(mean + index + (offset - span // 2), ONE))
    for index in range(0, width, LANES):
        store(row + index, _correlate(grads + index, eca, span, -1) * (1 / grid.pixels))
    _to_blocks(mean_grads + sample * width, row, grid)
    release(memory)
