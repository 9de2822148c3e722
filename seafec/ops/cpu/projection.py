"""The last step of every layer: SCARF's reweighted columns and MEFE's features times their weights, a tile at a time.

Neither is ever written out. A tile is made, multiplied and dropped while it is in the core's cache.
"""

from typing import NamedTuple

from seafec.ops.cpu.mefe.edge_kernels import enhance_rows
from seafec.ops.cpu.mefe.scales import Maps, fuse_product
from seafec.ops.cpu.patches import Grid, locate
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.layout import write_rows
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.matmul import PANEL, ROWS, Product, add_product
from seafec.ops.cpu.runtime.simd import (
    LANES,
    Count,
    Floats,
    Integers,
    Pointers,
    ceil_div,
    clear,
    heap,
    load,
    padded,
    release,
    stack,
    stack_pointers,
    store_strided,
)
from seafec.ops.cpu.scarf.feature_kernels import features_and_attention, group_part
from seafec.ops.cpu.scarf.tables import block_of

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
    def of(pixels: int, channels: int, groups: int, channels_last: bool, threads: int) -> "Output":
        tiles, parts = ceil_div(pixels, TILE), 1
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
                (channel, depth), (row, rows) = (
                    group_part(group, start, stop, inputs),
                    group_part(group, low, high, outputs),
                )
                shape = Product(rows, depth, pitch, len(taps) * slab, len(taps) * inputs, len(taps), slab, inputs)
                factors = columns + (channel - start), projection + (row * len(taps) - group) * inputs + channel
                add_product(sums + (row - low), factors[0], factors[1], count, shape)
    if maps.scales:
        enhance_rows(columns, first, count, fuse_scale, context, mixed, affine, scales, maps)
        add_product(sums, columns, fuse + low * maps.scales * maps.each, count, fuse_product(high - low, pitch, maps))
    write_rows(y, sums, pitch, first, count, low, high, output.channels, grid.pixels, output.channels_last)
    release(sums)
