"""The last step of every layer: SCARF's reweighted columns and MEFE's features times their weights, a tile at a time.

Neither is ever written out. A tile is made, multiplied and dropped while it is in the core's cache.
"""

from typing import NamedTuple

import torch

from seafec.ops.cpu.edge_kernels import enhance_rows
from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.layout import write_rows
from seafec.ops.cpu.matmul import PANEL, ROWS, add_product
from seafec.ops.cpu.patches import Grid, locate
from seafec.ops.cpu.scales import Maps
from seafec.ops.cpu.scarf_kernels import block_of, features_and_attention
from seafec.ops.cpu.simd import (
    LANES,
    Count,
    Floats,
    Integers,
    Pointers,
    ceil_div,
    clear,
    heap,
    inline,
    load,
    padded,
    release,
    stack,
    stack_pointers,
    store_strided,
)

TILE = 216  # pixels, over which the packing of the weights is spread
SLAB = 32  # channels whose columns are made at a time


class Output(NamedTuple):
    channels: int
    groups: int  # 0 without SCARF
    channels_last: int
    tile: int  # pixels
    tiles: int
    part: int  # channels
    parts: int

    @staticmethod
    def of(pixels: int, channels: int, groups: int, channels_last: bool) -> "Output":
        threads, tiles, parts = torch.get_num_threads(), ceil_div(pixels, TILE), 1
        if tiles >= threads or channels < 8 * PANEL:
            tiles = ceil_div(tiles, threads) * threads
        else:  # few pixels and many weights: threads share out the weights, and each makes all the columns
            parts = min(threads // tiles, channels // (4 * PANEL))
        tile, part = ceil_div(pixels, tiles * ROWS) * ROWS, ceil_div(channels, parts * PANEL) * PANEL
        return Output(channels, groups, channels_last, tile, ceil_div(pixels, tile), part, ceil_div(channels, part))


@inline
def _fill_columns(
    columns: Floats, slab: int, table: Pointers, channel: int, first: int, count: int,
    weights: Floats, gates: Floats, slope: float, grid: Grid, taps: Count,
) -> None:  # fmt: skip
    """attention * gate * features for one block of channels."""
    block = block_of(weights, channel, taps)
    for sample in range(first // grid.pixels, (first + count - 1) // grid.pixels + 1):
        gate, start = gates + (sample * grid.pitch + channel) * len(taps), sample * grid.pixels - first
        for pixel in range(max(start, 0), min(start + grid.pixels, count)):
            features, attention, _ = features_and_attention(block, table + pixel * len(taps), channel, slope, taps)
            store_strided(columns + pixel * len(taps) * slab, features * load(gate, taps) * attention, slab)


@kernel
def project(
    task: int, y: Floats, output: Output, grid: Grid, taps: Count,
    x: Floats, weights: Floats, gates: Floats, slope: float, projection: Floats,
    context: Floats, mixed: Floats, affine: Floats, fuse: Floats, fuse_scale: float, scales: Integers, maps: Maps,
) -> None:  # fmt: skip
    tile, part = divmod(task, output.parts)
    first, count = tile * output.tile, min(output.tile, grid.batch * grid.pixels - tile * output.tile)
    low, high = part * output.part, min((part + 1) * output.part, output.channels)
    pitch, slab, width = padded(high - low) + LANES, min(SLAB, grid.pitch), maps.scales * maps.pitch
    sums = clear(heap(count * (pitch + max(len(taps) * slab, width))), count * pitch)
    columns = sums + count * pitch
    if output.groups:
        table = stack_pointers(count * len(taps))
        locate(table, x, clear(stack(grid.pitch), grid.pitch), grid, first, count, taps)
        inputs, outputs = grid.channels // output.groups, output.channels // output.groups
        for start in range(0, grid.channels, slab):
            stop = min(start + slab, grid.channels)
            for channel in range(start, stop, LANES):
                target = columns + (channel - start)
                _fill_columns(target, slab, table, channel, first, count, weights, gates, slope, grid, taps)
            for group in range(start // inputs, (stop - 1) // inputs + 1):
                channel, row = max(start, group * inputs), max(low, group * outputs)
                depth, rows = min(stop, (group + 1) * inputs) - channel, min(high, (group + 1) * outputs) - row
                add_product(
                    sums + (row - low), pitch, columns + (channel - start), len(taps) * slab, count,
                    projection + (row * len(taps) - group) * inputs + channel, len(taps) * inputs, rows,
                    depth, len(taps), slab, inputs,
                )  # fmt: skip
    if maps.scales:
        enhance_rows(columns, first, count, fuse_scale, context, mixed, affine, scales, maps)
        add_product(
            sums, pitch, columns, width, count,
            fuse + low * maps.scales * maps.each, maps.scales * maps.each, high - low,
            maps.each, maps.scales, maps.pitch, maps.each,
        )  # fmt: skip
    write_rows(y, sums, pitch, first, count, low, high, output.channels, grid.pixels, output.channels_last)
    release(sums)
