# mypy: ignore-errors
"""Device functions for MEFE's maps.

A map holds every scale's pixels, one scale after another: its pooled cells or, if FULL, the output's pixels.
Axis 2 of a grid is the scale, axis 1 a block of channels, and the programs of axis 0 share the scale's rows.
"""

import triton
import triton.language as tl

from seafec.ops.gpu.common import octets


@triton.jit
def segment(index, batch, out_height, out_width, SCALES: tl.constexpr, GRID: tl.constexpr, FULL: tl.constexpr):
    """The first row, the height, the width and the pool size of scale number `index`."""
    first, height, width, scale = batch.to(tl.int64) * 0, out_height, out_width, batch * 0
    for i in tl.static_range(len(SCALES)):
        if FULL:
            high, wide = out_height, out_width
        elif GRID:
            high, wide = SCALES[i], SCALES[i]
        else:
            high, wide = (out_height + SCALES[i] - 1) // SCALES[i], (out_width + SCALES[i] - 1) // SCALES[i]
        first += tl.where(i < index, batch * high * wide, 0)
        height, width = tl.where(i == index, high, height), tl.where(i == index, wide, width)
        scale = tl.where(i == index, SCALES[i], scale)
    return first, height, width, scale


@triton.jit
def offsets(first, row, channel, pitch):
    return (first + row).to(tl.int64)[:, None] * pitch + channel[None, :]


@triton.jit
def channel_block(channels, CHANNELS: tl.constexpr):
    """This program's channels, and the pitch of a map with `channels` of them."""
    return tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), octets(channels + 7)


@triton.jit
def load(pointer, row_mask, channel_mask):
    return tl.load(pointer, row_mask[:, None] & channel_mask[None, :], 0.0).to(tl.float32)


@triton.jit
def store(pointer, values, row_mask, channel_mask):
    tl.store(pointer, values, row_mask[:, None] & channel_mask[None, :])


@triton.jit
def neighbours(y, x, down, across, height, width):
    """Which pixels have a neighbour in that direction, and how many rows away it is."""
    return ((y + down).to(tl.uint32) < height) & ((x + across).to(tl.uint32) < width), down * width + across


@triton.jit
def norm_rows(affine, index, channel, pitch):
    """The gain, shift, mean and inverse deviation of norm number `index`."""
    rows = ()
    for row in tl.static_range(4):
        rows += (tl.load(affine + (index * 4 + row) * pitch + channel, channel < pitch, 0.0)[None, :],)
    return rows


@triton.jit
def normed(values, norm):
    return values * norm[0] + norm[1]


@triton.jit
def no_moments(CHANNELS: tl.constexpr):
    zeros = tl.zeros([CHANNELS], tl.float32)
    return zeros, zeros, zeros


@triton.jit
def relu(values):
    return tl.where(values < 0, 0.0, values)  # unlike maximum, this keeps a NaN


@triton.jit
def add_moments(moments, values, mask):
    """Merge a tile's rows into each channel's count, mean and sum of squared deviations."""
    count, mean, squares = moments
    added = tl.sum(mask.to(tl.float32))
    tile_mean = tl.sum(tl.where(mask[:, None], values, 0.0), 0) / added
    deviations = tl.where(mask[:, None], values - tile_mean[None, :], 0.0)
    step, share = tile_mean - mean, added / (count + added)
    squares += tl.sum(deviations * deviations, 0) + step * step * count * share
    return count + added, mean + step * share, squares


@triton.jit
def store_sums(partial, first, second, count, channel, pitch):
    """This program's row of a (programs, scales, 3, pitch) float64 buffer."""
    partial += (tl.program_id(0) * tl.num_programs(2) + tl.program_id(2)) * 3 * pitch + channel
    tl.store(partial, first, channel < pitch)
    tl.store(partial + pitch, second, channel < pitch)
    tl.store(partial + 2 * pitch, count, channel < pitch)


@triton.jit
def store_moments(partial, moments, channel, pitch):
    count, mean = moments[0].to(tl.float64), moments[1].to(tl.float64)
    store_sums(partial, count * mean, moments[2].to(tl.float64) + count * mean * mean, count, channel, pitch)


@triton.jit
def pool_range(cell, cells, size, window, GRID: tl.constexpr):
    """The first pixel that a cell averages along one axis of the padded input, and the one after its last."""
    if GRID:
        low, high = cell * size // cells, ((cell + 1) * size + cells - 1) // cells
    else:
        low, high = cell * window, tl.minimum((cell + 1) * window, size)
    return low, high


@triton.jit
def zoom(cells, size, scale, GRID: tl.constexpr):
    """The upsampling along one axis, as a ratio of cells to pixels."""
    return (cells.to(tl.int64), size.to(tl.int64)) if GRID else (scale * 0 + 1, scale)


@triton.jit
def source_cells(pixel, cells, ratio):
    """The two cells that bilinear upsampling blends into a pixel, and the share of the second."""
    position = tl.maximum((2 * pixel + 1) * ratio[0] - ratio[1], 0)
    low = (position // (2 * ratio[1])).to(tl.int32)
    share = (position - low * 2 * ratio[1]).to(tl.float32) / (2 * ratio[1]).to(tl.float32)
    return low, tl.minimum(low + 1, cells - 1), share


@triton.jit
def cell_share(pixel, cell, cells, ratio):
    """The weight of a cell in an upsampled pixel."""
    position = tl.minimum(tl.maximum((2 * pixel + 1) * ratio[0] - ratio[1], 0), (cells - 1) * 2 * ratio[1])
    return tl.maximum(1 - tl.abs(position - cell * 2 * ratio[1]).to(tl.float32) / (2 * ratio[1]).to(tl.float32), 0.0)


@triton.jit
def blur_share(y, x, height, width):
    """One over the number of pixels that a 3x3 blur covers there."""
    down = tl.where((y > 0) & (y < height - 1), 1 / 3, tl.where(height == 1, 1.0, 0.5))
    return down * tl.where((x > 0) & (x < width - 1), 1 / 3, tl.where(width == 1, 1.0, 0.5))
