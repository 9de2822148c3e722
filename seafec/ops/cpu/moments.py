"""The mean and covariance of each channel's patches."""

import torch
from torch import Tensor

from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.patches import (
    RUN,
    ZEROS,
    Grid,
    add_outer_products,
    filtered,
    from_blocks,
    gather_patches,
    locate,
    prepare,
    task_region,
    to_blocks,
)
from seafec.ops.cpu.simd import LANES, ONE, Count, Floats, accumulate, load, stack, stack_pointers, store, store_strided


def patch_moments(x: Tensor, geometry: list[int]) -> list[Tensor]:
    channels = x.shape[3]
    x, grid = prepare(x, geometry)
    taps, count = len(grid.taps), grid.batch * grid.pixels
    # Sums about a value near the mean lose no digits when the mean is far from zero.
    pivot = x[0].mean((0, 1))
    sums = x.new_zeros((grid.batch * grid.bands, grid.channels // LANES, (taps + 1) * taps, LANES))
    _sum_products(len(sums) * grid.slabs, sums, x, ZEROS, pivot, grid, grid.taps)
    moments = from_blocks(sums.sum(0), channels).unflatten(1, (taps + 1, taps)) / count
    offset = moments[:, taps]
    mean = (offset + pivot[:channels, None]).contiguous()
    return [mean, (moments[:, :taps] - offset[:, :, None] * offset[:, None]).contiguous(), mean.clone()]


def patch_moments_backward(grads: list[Tensor], kept: list[Tensor], x: Tensor, geometry: list[int]) -> list[Tensor]:
    """A patch's gradient is an affine map of the patch itself."""
    (d_mean, d_covariance), (mean,), dtype = grads, kept, x.dtype
    x, grid = prepare(x, geometry)
    matrix = d_covariance + d_covariance.mT
    shifts = d_mean - (matrix * mean[:, None]).sum(2)
    weights = to_blocks(torch.cat([matrix.flatten(1), shifts], 1) / (grid.batch * grid.pixels))
    groups, dx = grid.sample_groups(), torch.empty_like(x)
    columns = x.new_empty((len(groups[0]) * grid.pixels, len(grid.taps) * grid.channels))
    for samples in groups:
        _filter_patches(
            len(samples) * grid.bands * grid.slabs, columns, x, ZEROS, weights, grid, samples.start, grid.taps
        )
        gather_patches(dx, columns, grid, samples)
    return [dx[..., : len(mean)].to(dtype).contiguous()]


@kernel
def _sum_products(task: int, sums: Floats, x: Floats, zeros: Floats, pivot: Floats, grid: Grid, taps: Count) -> None:
    band, sample, start, stop, low, high = task_region(task, 0, grid)
    row = len(taps) * LANES
    table, patches = stack_pointers(RUN * len(taps)), stack(RUN * row)
    for run in range(start, stop, RUN):
        count = min(RUN, stop - run)
        locate(table, x + low, zeros, grid, sample, run, count, taps)
        for channel in range(low, high, LANES):
            block = sums + (band * grid.channels + channel) * (len(taps) + 1) * len(taps)
            centre = load(pivot + channel, ONE)
            for entry in range(count * len(taps)):
                store(patches + entry * LANES, load(table[entry] + (channel - low), ONE) - centre)
            for pixel in range(count):
                accumulate(block + len(taps) * row, load(patches + pixel * row, taps))
            add_outer_products(block, patches, patches, count, taps)


@kernel
def _filter_patches(
    task: int, columns: Floats, x: Floats, zeros: Floats, weights: Floats, grid: Grid, first_sample: int, taps: Count
) -> None:
    _, sample, start, stop, low, high = task_region(task, first_sample * grid.bands, grid)
    table, width = stack_pointers(RUN * len(taps)), len(taps) * grid.channels
    columns += (sample - first_sample) * grid.out_height * grid.out_width * width
    for run in range(start, stop, RUN):
        count = min(RUN, stop - run)
        locate(table, x + low, zeros, grid, sample, run, count, taps)
        for channel in range(low, high, LANES):
            block = weights + channel * (len(taps) + 1) * len(taps)
            for pixel in range(count):
                values, _ = filtered(block, table + pixel * len(taps), channel - low, taps)
                store_strided(columns + (run + pixel) * width + channel, values, grid.channels)
