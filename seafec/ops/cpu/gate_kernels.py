"""SCARF's channel gate, one sample to a task. It runs over (channel, tap), where the other kernels have blocks."""

from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.layout import transpose
from seafec.ops.cpu.patches import Grid
from seafec.ops.cpu.simd import (
    LANES,
    ONE,
    Floats,
    Vectors,
    accumulate,
    clear,
    full,
    heap,
    inline,
    load,
    procedure,
    release,
    sigmoid,
    stack,
    store,
)

MARGIN = 32  # zeros on both sides of a row, more than the filter reaches


@procedure
def _sum_bands(row: Floats, sums: Floats, sample: int, scale: float, grid: Grid) -> None:
    """Add up a sample's bands into a zeroed `row`."""
    taps = grid.size * grid.size
    block = stack(taps * LANES)
    for channel in range(0, grid.pitch, LANES):
        clear(block, taps * LANES)
        for band in range(sample * grid.bands, (sample + 1) * grid.bands):
            for index in range(0, taps * LANES, LANES):
                accumulate(block + index, load(sums + (band * grid.pitch + channel) * taps + index, ONE))
        for lane in range(min(LANES, grid.channels - channel)):
            for tap in range(taps):
                row[(channel + lane) * taps + tap] = block[tap * LANES + lane] * scale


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


@kernel
def gate(
    task: int, gates: Floats, means: Floats, sums: Floats, eca: Floats, span: int, scale: float, grid: Grid
) -> None:
    """`scale` times the sigmoid, in blocks. `means` gets a row with its margins."""
    width = grid.size * grid.size * grid.pitch
    mean, row = clear(means + task * (width + 2 * MARGIN), width + 2 * MARGIN) + MARGIN, heap(width)
    _sum_bands(mean, sums, task, 1 / grid.pixels, grid)
    for index in range(0, width, LANES):
        store(row + index, sigmoid(_correlate(mean + index, eca, span, 1)) * scale)
    _to_blocks(gates + task * width, row, grid)
    release(row)


@kernel
def gate_backward(
    task: int, mean_grads: Floats, weight_sums: Floats, gate_sums: Floats, means: Floats, eca: Floats, span: int,
    scale: float, grid: Grid, first_sample: int,
) -> None:  # fmt: skip
    """The gradient that every pixel's features get through the means. `weight_sums` gets `eca`'s, then `scale`'s."""
    sample, width = first_sample + task, grid.size * grid.size * grid.pitch
    mean, sums = means + sample * (width + 2 * MARGIN) + MARGIN, weight_sums + sample * (span + 1) * LANES
    memory = clear(heap(2 * width + 2 * MARGIN), width + 2 * MARGIN)
    grads, row = memory + MARGIN, memory + width + 2 * MARGIN
    clear(sums, (span + 1) * LANES)
    _sum_bands(grads, gate_sums, sample, 1.0, grid)
    for index in range(0, width, LANES):
        value = sigmoid(_correlate(mean + index, eca, span, 1))
        accumulate(sums + span * LANES, load(grads + index, ONE) * value)
        d_logit = load(grads + index, ONE) * value * (1.0 - value) * scale
        store(grads + index, d_logit)
        for offset in range(span):
            accumulate(sums + offset * LANES, d_logit * load(mean + index + (offset - span // 2), ONE))
    for index in range(0, width, LANES):
        store(row + index, _correlate(grads + index, eca, span, -1) * (1 / grid.pixels))
    _to_blocks(mean_grads + sample * width, row, grid)
    release(memory)
