"""The mean and covariance of each channel's patches, which give SCARF's batch statistics without its features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.layout import scratch
from seafec.ops.cpu.patches import (
    RUN,
    SLAB,
    Grid,
    add_outer_products,
    add_patches,
    filtered,
    from_blocks,
    locate,
    task_region,
)
from seafec.ops.cpu.simd import (
    LANES,
    ONE,
    Count,
    Floats,
    accumulate,
    clear,
    load,
    stack,
    stack_pointers,
    store,
    store_strided,
)


def patch_moments(x: Tensor, grid: Grid) -> Tensor:
    """(channels, taps + 1, taps): the covariance, then the mean."""
    taps = len(grid.taps)
    # Sums about a value near the mean lose no digits when the mean is far from zero.
    pivot = x[0].mean((0, 1))
    sums = scratch(grid.batch * grid.bands, grid.pitch // LANES, (taps + 1) * taps, LANES)
    _sum_products(grid.tasks(grid.batch), sums, x, pivot, grid, grid.taps)
    moments = from_blocks(sums.sum(0), grid.channels).reshape(-1, taps + 1, taps) / (grid.batch * grid.pixels)
    moments[:, :taps] -= moments[:, taps, :, None] * moments[:, taps:]
    moments[:, taps] += pivot[: grid.channels, None]
    return moments.contiguous()


def add_moments_gradient(
    dx: Tensor, columns: Tensor, x: Tensor, grid: Grid, mean: Tensor, d_mean: Tensor, d_covariance: Tensor
) -> None:
    """A patch's gradient is an affine map of the patch itself. `columns` is scratch for one group of samples."""
    matrix = 2 * d_covariance
    affine = torch.cat([matrix.flatten(1), d_mean - (matrix * mean[:, None]).sum(2)], 1) / (grid.batch * grid.pixels)
    blocks = F.pad(affine, (0, 0, 0, grid.pitch - grid.channels)).unflatten(0, (-1, LANES)).mT.contiguous()
    for samples in grid.sample_groups():
        _filter_patches(grid.tasks(len(samples)), columns, x, blocks, grid, samples.start, grid.taps)
        add_patches(len(samples) * grid.height, dx, columns, grid, samples.start)


@kernel
def _sum_products(task: int, sums: Floats, x: Floats, pivot: Floats, grid: Grid, taps: Count) -> None:
    band, _, start, stop, low, high = task_region(task, 0, grid)
    row, size = len(taps) * LANES, (len(taps) + 1) * len(taps)
    table, patches = stack_pointers((stop - start) * len(taps)), stack(2 * RUN * row)
    locate(table, x + low, clear(stack(SLAB), SLAB), grid, start, stop - start, taps)
    for channel in range(low, high, LANES):
        block, centre = clear(sums + (band * grid.pitch + channel) * size, size * LANES), load(pivot + channel, ONE)
        for run in range(0, stop - start, 2 * RUN):
            count = min(2 * RUN, stop - start - run)
            for pixel in range(count):
                for tap in range(len(taps)):
                    value = load(table[(run + pixel) * len(taps) + tap] + (channel - low), ONE)
                    store(patches + pixel * row + tap * LANES, value - centre)
                accumulate(block + len(taps) * row, load(patches + pixel * row, taps))
            add_outer_products(block, patches, patches, count, taps)


@kernel
def _filter_patches(
    task: int, columns: Floats, x: Floats, weights: Floats, grid: Grid, first_sample: int, taps: Count
) -> None:
    _, _, start, stop, low, high = task_region(task, first_sample * grid.bands, grid)
    table, zeros, width = stack_pointers(RUN * len(taps)), clear(stack(SLAB), SLAB), len(taps) * grid.pitch
    for run in range(start, stop, RUN):
        count = min(RUN, stop - run)
        locate(table, x + low, zeros, grid, run, count, taps)
        for channel in range(low, high, LANES):
            block = weights + channel * (len(taps) + 1) * len(taps)
            for pixel in range(count):
                values, _ = filtered(block, table + pixel * len(taps), channel - low, taps)
                store_strided(
                    columns + (run + pixel - first_sample * grid.pixels) * width + channel, values, grid.pitch
                )
