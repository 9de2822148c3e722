"""A depthwise convolution, a tile at a time.

A task copies its tile's rows, zero-padded, into a small ring. There a tap is a constant offset, and rows no longer
collide in the cache, as those of a map with power-of-two sides do. A tile's rows lie `dilation` apart, so the ring
holds no more rows than the filter has.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.layout import transpose
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.prefetch import LINE, prefetch
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    Count,
    Floats,
    ceil_div,
    full,
    load,
    load_first,
    load_strided,
    stack,
    stack_integers,
    store,
    store_first,
    store_strided,
)
from seafec.ops.pages import empty_map

ROWS, COLUMNS, SLAB = 32, 64, 32  # the most rows, columns and channels in a tile
PIXEL = Count(SLAB // LANES)
RUN = Count(8)  # pixels at once: enough independent sums to keep the multipliers busy


class Tiling(NamedTuple):
    height: int
    width: int
    channels: int
    size: int
    dilation: int
    down: int
    across: int
    slabs: int

    @staticmethod
    def of(shape: Sequence[int], size: int, dilation: int) -> "Tiling":
        _, height, width, channels = shape
        counts = dilation * ceil_div(height, ROWS * dilation), ceil_div(width, COLUMNS), ceil_div(channels, SLAB)
        return Tiling(height, width, channels, size, dilation, *counts)

    @property
    def tasks(self) -> int:
        """Of one sample."""
        return self.down * self.across * self.slabs


def depthwise(x: Tensor, filters: Tensor, bias: Tensor, dilation: int) -> list[Tensor]:
    tiling, y = _tiling(x, filters, dilation), empty_map(x.shape)
    convolve(x.shape[0] * tiling.tasks, y, x.float(), filters, bias, tiling)
    return [y.to(x.dtype)]


def depthwise_backward(
    grads: list[Tensor], saved: list[Tensor], x: Tensor, filters: Tensor, bias: Tensor, dilation: int
) -> list[Tensor]:
    tiling, dy = _tiling(x, filters, dilation), grads[0].float()
    sums = dy.new_empty((x.shape[0] * tiling.down * tiling.across, tiling.size**2, tiling.channels))
    _correlate(len(sums) * tiling.slabs, sums, x.float(), dy, tiling, Count(tiling.size))
    (dx,) = depthwise(dy, filters.flip(2, 3).contiguous(), torch.zeros_like(bias), dilation)
    return [dx.to(x.dtype), sums.sum(0).T.contiguous().view(filters.shape), dy.sum((0, 1, 2))]


def _tiling(x: Tensor, filters: Tensor, dilation: int) -> Tiling:
    channels, size = x.shape[3], filters.shape[-1]
    if filters.shape != (channels, 1, size, size):
        raise RuntimeError(f"depthwise filters {tuple(filters.shape)} do not fit {channels} channels")
    return Tiling.of(x.shape, size, dilation)


class Tile(NamedTuple):
    origin: int  # the offset of its first value in the map
    top: int
    left: int
    channel: int
    rows: int
    columns: int
    channels: int


@inline
def _tile(task: int, t: Tiling) -> Tile:
    tile, channel = task // t.slabs, task % t.slabs * SLAB
    sample, band, left = tile // (t.across * t.down), tile // t.across % t.down, tile % t.across * COLUMNS
    top = band // t.dilation * ROWS * t.dilation + band % t.dilation
    rows = min(ROWS, ceil_div(t.height - top, t.dilation))
    origin = ((sample * t.height + top) * t.width + left) * t.channels + channel
    return Tile(origin, top, left, channel, rows, min(COLUMNS, t.width - left), min(SLAB, t.channels - channel))


@inline
def _to_strip(strip: Floats, pitch: int, pixels: Floats, count: int, tile: Tile, t: Tiling) -> None:
    """A strip holds a row of `pitch` registers for each block of the tile's channels."""
    for pixel in range(count):
        if tile.channels == SLAB:
            store_strided(strip + pixel * LANES, load(pixels + pixel * t.channels, PIXEL), pitch * LANES)
            continue
        for channel in range(0, tile.channels, LANES):
            values = load_first(pixels + (pixel * t.channels + channel), tile.channels - channel)
            store(strip + (channel * pitch + pixel * LANES), values)


@inline
def _from_strip(pixels: Floats, strip: Floats, pitch: int, count: int, tile: Tile, t: Tiling) -> None:
    for pixel in range(count):
        if tile.channels == SLAB:
            store(pixels + pixel * t.channels, load_strided(strip + pixel * LANES, PIXEL, pitch * LANES))
            continue
        for channel in range(0, tile.channels, LANES):
            values = load(strip + (channel * pitch + pixel * LANES), ONE)
            store_first(pixels + (pixel * t.channels + channel), values, tile.channels - channel)


@inline
def _clear(strip: Floats, pitch: int) -> Floats:
    for pixel in range(pitch):
        store(strip + pixel * SLAB, full(0.0, PIXEL))
    return strip


@inline
def _read_row(ring: Floats, pitch: int, x: Floats, row: int, tile: Tile, t: Tiling) -> None:
    """Put the row that lies `row` steps into the padded tile in its place in the ring, whose margins stay zero."""
    reach, down = t.size // 2 * t.dilation, (row - t.size // 2) * t.dilation
    strip = ring + row % t.size * pitch * SLAB
    if 0 <= tile.top + down < t.height:
        start, stop = max(-reach, -tile.left), min(tile.columns + reach, t.width - tile.left)
        source = x + (tile.origin + (down * t.width + start) * t.channels)
        _to_strip(strip + (start + reach) * LANES, pitch, source, stop - start, tile, t)
    else:
        _clear(strip, pitch)


@kernel
def convolve(task: int, y: Floats, x: Floats, weights: Floats, bias: Floats, t: Tiling) -> None:
    tile, k, step = _tile(task, t), t.size, t.dilation * t.width * t.channels
    pitch = ceil_div(tile.columns, len(RUN)) * len(RUN) + (k - 1) * t.dilation
    ring, taps, results = _clear(stack(k * pitch * SLAB), k * pitch), stack((k * k + 1) * SLAB), stack(pitch * SLAB)
    offsets = stack_integers(k * k)  # one flat loop over the taps is faster than two short ones
    for channel in range(0, tile.channels, LANES):
        filters, first, lanes = (
            taps + channel * (k * k + 1),
            tile.channel + channel,
            min(LANES, tile.channels - channel),
        )
        transpose(filters, LANES, weights + first * k * k, k * k, lanes, k * k)
        store(filters + k * k * LANES, load_first(bias + first, lanes))
    for row in range(1 - k, tile.rows):
        _read_row(ring, pitch, x, row + k - 1, tile, t)
        if row < 0:
            continue
        at = tile.origin + row * step
        for i in range(k):
            for j in range(k):
                offsets[i * k + j] = (row + i) % k * pitch * SLAB + j * t.dilation * LANES
        for channel in range(0, tile.channels, LANES):
            filters = taps + channel * (k * k + 1)
            for column in range(0, tile.columns, len(RUN)):
                # Hardware does not foresee the jump to the next row, so fetch it while the multipliers work.
                ahead = at + (column + channel % LINE // 2) * t.channels + channel // LINE * LINE
                for pixel in range(LANES // 2):
                    prefetch(x + (ahead + (k // 2 + 1) * step + pixel * t.channels))
                    prefetch(y + (ahead + pixel * t.channels))
                sums = full(0.0, RUN) + load(filters + k * k * LANES, ONE)
                corner = ring + (channel * pitch + column * LANES)
                for tap in range(k * k):
                    sums += load(corner + offsets[tap], RUN) * load(filters + tap * LANES, ONE)
                store(results + (channel * pitch + column * LANES), sums)
        _from_strip(y + at, results, pitch, tile.columns, tile, t)


@kernel
def _correlate(task: int, sums: Floats, x: Floats, dy: Floats, t: Tiling, size: Count) -> None:
    """Each tile's share of the filters' gradient, (tiles, taps, channels)."""
    tile, k, step = _tile(task, t), t.size, t.dilation * t.width * t.channels
    pitch = tile.columns + (k - 1) * t.dilation
    ring, taps = _clear(stack(k * pitch * SLAB), k * pitch), _clear(stack(k * k * SLAB), k * k)
    grads = stack(pitch * SLAB)
    for row in range(1 - k, tile.rows):
        _read_row(ring, pitch, x, row + k - 1, tile, t)
        if row < 0:
            continue
        _to_strip(grads, pitch, dy + (tile.origin + row * step), tile.columns, tile, t)
        for channel in range(0, tile.channels, LANES):
            for i in range(k):
                line, out = ring + (row + i) % k * pitch * SLAB, taps + (channel * k + i * LANES) * k
                products = load(out, size)
                for at in range(channel * pitch, channel * pitch + tile.columns * LANES, LANES):
                    products += load_strided(line + at, size, t.dilation * LANES) * load(grads + at, ONE)
                store(out, products)
    _from_strip(sums + (task // t.slabs * k * k * t.channels + tile.channel), taps, k * k, k * k, tile, t)
