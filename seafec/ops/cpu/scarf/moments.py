"""The covariance and mean of each channel's patches, which give SCARF's batch statistics without its features.

A block of channels has a row of `taps` registers for each tap, and then one for the mean.
"""

from seafec.ops.cpu.patches import RUN, SLAB, Grid, add_outer_products, add_to_patch, filtered, locate, task_region
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.layout import unblock
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.matmul import PANEL
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    Count,
    Floats,
    Vectors,
    accumulate,
    clear,
    full,
    load,
    maximum,
    stack,
    stack_pointers,
    store,
)
from seafec.ops.cpu.scarf.shares import STRETCH, Shares, share_region
from seafec.ops.cpu.scarf.tables import stage_tap_filters, through_filters

SAMPLED = 23  # pixels: a prime, so that they seldom fall in one column


@inline
def _pivot(x: Floats, grid: Grid) -> Vectors:
    """A value near the mean. Sums about it lose no digits when the mean is far from zero."""
    pixels, summed = grid.batch * grid.height * grid.width, full(0.0, ONE)
    for index in range(SAMPLED):
        summed += load(x + (2 * index + 1) * pixels // (2 * SAMPLED) * grid.pitch, ONE)
    return summed * (1 / SAMPLED)


@kernel
def sum_products(task: int, sums: Floats, x: Floats, grid: Grid, taps: Count) -> None:
    band, start, stop, low, high = task_region(task, grid)
    row, size = len(taps) * LANES, (len(taps) + 1) * len(taps)
    patches, values = stack_pointers((stop - start) * len(taps)), stack(RUN * row)
    locate(patches, x + low, clear(stack(SLAB), SLAB), grid, start, stop - start, taps)
    for channel in range(low, high, LANES):
        block, pivot = clear(sums + (band * grid.pitch + channel) * size, size * LANES), _pivot(x + channel, grid)
        for run in range(0, stop - start, RUN):
            count = min(RUN, stop - start - run)
            for pixel in range(count):
                for tap in range(len(taps)):
                    value = load(patches[(run + pixel) * len(taps) + tap] + (channel - low), ONE)
                    store(values + pixel * row + tap * LANES, value - pivot)
                accumulate(block + len(taps) * row, load(values + pixel * row, taps))
            add_outer_products(block, values, values, count, taps)


@kernel
def settle(
    task: int, moments: Floats, means: Floats, variances: Floats, unbiased: Floats, x: Floats, expand: Floats,
    grid: Grid, taps: Count,
) -> None:  # fmt: skip
    """Turn a block's sums into its moments, and those into the features' statistics."""
    count, row, first = len(taps), len(taps) * LANES, task * LANES * len(taps)
    block, lanes, pixels = (
        moments + first * (count + 1),
        min(LANES, grid.channels - task * LANES),
        grid.batch * grid.pixels,
    )
    filters, staged = stage_tap_filters(stack(count * row), expand + first * count, lanes, taps), stack(row)
    mean, variance = block + count * row, full(0.0, taps)
    store(mean, load(mean, taps) / pixels)
    for tap in range(count):
        covariance = block + tap * row
        store(covariance, load(covariance, taps) / pixels - load(mean, taps) * load(mean + tap * LANES, ONE))
        variance += through_filters(covariance, filters, taps) * load(filters + tap * row, taps)
    store(mean, load(mean, taps) + _pivot(x + task * LANES, grid))
    store(staged, through_filters(mean, filters, taps))
    unblock(means + first, count, staged, LANES, lanes, count)
    store(staged, maximum(variance, 0.0))
    unblock(variances + first, count, staged, LANES, lanes, count)
    for index in range(first, first + lanes * count):
        unbiased[index] = variances[index] * (pixels / max(pixels - 1, 1))


@kernel
def add_gradient(task: int, dx: Floats, x: Floats, affine: Floats, shares: Shares, grid: Grid, taps: Count) -> None:
    """Through the moments, a patch's gradient is an affine map of the patch itself."""
    _, start, stop, low, high = share_region(task, shares, grid)
    patches, d_patches = stack_pointers(STRETCH * len(taps)), stack_pointers(STRETCH * len(taps))
    zeros, nowhere = clear(stack(PANEL), PANEL), clear(stack(PANEL), PANEL)
    for first in range(start, stop, STRETCH):
        count = min(STRETCH, stop - first)
        locate(patches, x + low, zeros, grid, first, count, taps)
        locate(d_patches, dx + low, nowhere, grid, first, count, taps)
        for channel in range(low, high, LANES):
            block = affine + channel * (len(taps) + 1) * len(taps)
            for at in range(0, count * len(taps), len(taps)):
                add_to_patch(d_patches + at, channel - low, filtered(block, patches + at, channel - low, taps)[0])
