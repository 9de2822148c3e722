"""The covariance and mean of each channel's patches, which give SCARF's batch statistics without its features.

Products of the raw taps would lose a variance that is small beside the mean, or beside the slow changes of a smooth
image. So each tap is summed as its distance from its own pivot, and each but the first as a difference from the first.

A block of channels has a row of `taps` registers for each tap, and then one for the mean.
"""

from seafec.ops.cpu.patches import (
    RUN,
    SAMPLED,
    SLAB,
    Grid,
    add_outer_products,
    add_to_patch,
    filtered,
    locate,
    sampled_pixel,
    task_region,
)
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.layout import unblock
from seafec.ops.cpu.runtime.lowering import procedure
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
from seafec.ops.cpu.scarf.tables import stage_tap_filters


@kernel
def find_pivots(task: int, pivots: Floats, x: Floats, grid: Grid, taps: Count) -> None:
    """One for each tap, since on a small map some taps only ever read the padding."""
    patches, zeros = stack_pointers(SAMPLED * len(taps)), clear(stack(SLAB), SLAB)
    for index in range(SAMPLED):
        pixel = sampled_pixel(index, grid.batch * grid.pixels)
        locate(patches + index * len(taps), x + task * SLAB, zeros, grid, pixel, 1, taps)
    for lane in range(0, min(SLAB, grid.pitch - task * SLAB), LANES):
        for tap in range(len(taps)):
            summed = full(0.0, ONE)
            for index in range(SAMPLED):
                summed += load(patches[index * len(taps) + tap] + lane, ONE)
            store(pivots + (task * SLAB + lane) * len(taps) + tap * LANES, summed * (1 / SAMPLED))


@kernel
def sum_products(task: int, sums: Floats, x: Floats, pivots: Floats, grid: Grid, taps: Count) -> None:
    band, start, stop, low, high = task_region(task, grid)
    row, size = len(taps) * LANES, (len(taps) + 1) * len(taps)
    patches, values = stack_pointers((stop - start) * len(taps)), stack(RUN * row)
    locate(patches, x + low, clear(stack(SLAB), SLAB), grid, start, stop - start, taps)
    for channel in range(low, high, LANES):
        block, pivot = clear(sums + (band * grid.pitch + channel) * size, size * LANES), pivots + channel * len(taps)
        for run in range(0, stop - start, RUN):
            count = min(RUN, stop - start - run)
            for pixel in range(count):
                patch, target = patches + (run + pixel) * len(taps), values + pixel * row
                first = load(patch[0] + (channel - low), ONE) - load(pivot, ONE)
                store(target, first)
                for tap in range(1, len(taps)):
                    value = load(patch[tap] + (channel - low), ONE) - load(pivot + tap * LANES, ONE)
                    store(target + tap * LANES, value - first)
                accumulate(block + len(taps) * row, load(target, taps))
            add_outer_products(block, values, values, count, taps)


@procedure
def _through_filters(values: Floats, filters: Floats, taps: Count) -> Vectors:
    result = full(0.0, taps)
    for tap in range(len(taps)):
        result += load(filters + tap * len(taps) * LANES, taps) * load(values + tap * LANES, ONE)
    return result


@kernel
def settle(
    task: int, moments: Floats, means: Floats, variances: Floats, unbiased: Floats, pivots: Floats, expand: Floats,
    grid: Grid, taps: Count,
) -> None:  # fmt: skip
    """Turn a block's sums into the features' statistics, and into each tap's covariance with them and its mean."""
    count, row, first = len(taps), len(taps) * LANES, task * LANES * len(taps)
    block, lanes, pixels = (
        moments + first * (count + 1),
        min(LANES, grid.channels - task * LANES),
        grid.batch * grid.pixels,
    )
    filters, staged = stage_tap_filters(stack(count * row), expand + first * count, lanes, taps), stack(row)
    mean, variance, first_filters = block + count * row, full(0.0, taps), load(filters, taps)
    store(mean, load(mean, taps) / pixels)
    for tap in range(1, count):  # the filters that give the same features from the differences
        accumulate(filters, load(filters + tap * row, taps))
    for tap in range(count):
        store(staged, load(block + tap * row, taps) / pixels - load(mean, taps) * load(mean + tap * LANES, ONE))
        covariance = _through_filters(staged, filters, taps)
        variance += covariance * load(filters + tap * row, taps)
        store(block + tap * row, covariance + load(block, taps) if tap else covariance)
    store(filters, first_filters)
    for tap in range(1, count):
        accumulate(mean + tap * LANES, load(mean, ONE))
    accumulate(mean, load(pivots + first, taps))
    store(staged, _through_filters(mean, filters, taps))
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
