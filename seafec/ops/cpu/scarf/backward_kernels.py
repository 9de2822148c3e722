"""SCARF's two backward passes over the pixels. Each recomputes what it needs from the input.

Between them, `d_features` holds (blocks, pixels, taps + 1, LANES): the features' gradients, and the patch sum's.
"""

from seafec.ops.cpu.patches import RUN, Grid, add_outer_products, add_to_patch, filtered, locate
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.matmul import PANEL, ROWS, Product
from seafec.ops.cpu.runtime.matmul_backward import TILE, add_rows_gradient, add_weights_gradient
from seafec.ops.cpu.runtime.prefetch import LINE, prefetch
from seafec.ops.cpu.runtime.simd import (
    LANES,
    LOG2E,
    ONE,
    Count,
    Floats,
    accumulate,
    ceil_div,
    clear,
    full,
    heap,
    load,
    load_strided,
    minimum,
    padded,
    release,
    stack,
    stack_pointers,
    store,
    store_strided,
    total,
    where_positive,
)
from seafec.ops.cpu.scarf.feature_kernels import features_and_attention, group_part
from seafec.ops.cpu.scarf.shares import STRETCH, Shares, share_region, stretch
from seafec.ops.cpu.scarf.tables import ATTEND, SHIFTS, SLOPE, block_of, named_row

COLUMNS = 2**15  # the most floats in a tile, which stays in L2


@inline
def _features_at(d_features: Floats, channel: int, pixel: int, shares: Shares, taps: Count) -> Floats:
    return d_features + (channel * shares.pixels + (pixel - shares.first) * LANES) * (len(taps) + 1)


@inline
def _group_product(
    group: int, low: int, high: int, outputs: int, groups: int, grid: Grid, taps: Count
) -> tuple[int, int, int, Product]:
    """A group's part in a panel's projection: its offsets in the columns, outputs and weights, and its shape."""
    inputs, each = grid.channels // groups, outputs // groups
    first, depth = group_part(group, low, high, inputs)
    shape = Product(each, depth, padded(outputs), len(taps) * PANEL, len(taps) * inputs, len(taps), PANEL, inputs)
    return first - low, group * each, group * (each * len(taps) - 1) * inputs + first, shape


@kernel
def attention_backward(
    task: int, d_features: Floats, d_projection: Floats, d_tables: Floats, gate_sums: Floats,
    dy: Floats, projection: Floats, outputs: int, groups: int, gates: Floats, shares: Shares,
    x: Floats, table: Floats, slope: float, grid: Grid, taps: Count,
) -> None:  # fmt: skip
    """From the output back to the features. A tile holds the columns' gradients, and then the columns themselves."""
    part, start, stop, low, high = share_region(task, shares, grid)
    row, width, inputs = len(taps) * LANES, len(taps) * PANEL, grid.channels // groups
    tiles = max(ceil_div(stop - start, min(TILE, max(COLUMNS // width // ROWS, 8) * ROWS)), 1)
    tile, in_groups = (
        ceil_div(stop - start, tiles * ROWS) * ROWS,
        range(low // inputs, ceil_div(min(high, grid.channels), inputs)),
    )
    columns, patches = heap(tile * width + PANEL), stack_pointers(STRETCH * len(taps))
    zeros, d_gate, d_attend = clear(stack(PANEL), PANEL), stack(row), stack(row)
    d_projection += part * outputs * len(taps) * inputs
    for first in range(start, stop, max(tile, 1)):
        count = min(tile, stop - first)
        clear(columns, count * width + PANEL)
        upstream = dy + first * padded(outputs)
        for group in in_groups:
            column, output, weight, shape = _group_product(group, low, high, outputs, groups, grid, taps)
            add_rows_gradient(columns + column, upstream + output, projection + weight, count, 1.0, shape)
        done = 0
        while done < count:
            sample, run = stretch(first + done, first + count, grid)
            locate(patches, x + low, zeros, grid, first + done, run, taps)
            for channel in range(low, high, LANES):
                block, gate = block_of(table, channel, taps), gates + (sample * grid.pitch + channel) * len(taps)
                grads = _features_at(d_features, channel, first + done, shares, taps)
                clear(d_gate, row)
                clear(d_attend, row)
                for pixel in range(run):
                    for index in range(0, row + LANES, LINE):
                        prefetch(grads + 4 * (row + LANES) + index)
                    features, attention, summed = features_and_attention(
                        block, patches + pixel * len(taps), channel - low, slope, taps
                    )
                    at = columns + (done + pixel) * width + (channel - low)
                    weighted = load_strided(at, taps, PANEL) * attention
                    store_strided(at, features * load(gate, taps) * attention, PANEL)
                    store(grads, weighted * load(gate, taps))
                    accumulate(d_gate, weighted * features)
                    portions = weighted * features * load(gate, taps)
                    d_logits = portions - attention * total(portions)
                    accumulate(d_attend, d_logits * summed)
                    store(grads + row, total(d_logits * load(named_row(block, ATTEND, taps), taps)) * (1 / LOG2E))
                    grads += row + LANES
                accumulate(
                    gate_sums + ((sample * shares.parts + part) * grid.pitch + channel) * len(taps), load(d_gate, taps)
                )
                accumulate(
                    named_row(block_of(d_tables, part * grid.pitch + channel, taps), ATTEND, taps), load(d_attend, taps)
                )
            done += run
        for group in in_groups:
            column, output, weight, shape = _group_product(group, low, high, outputs, groups, grid, taps)
            add_weights_gradient(d_projection + weight, upstream + output, columns + column, count, shape)
    release(columns)


@kernel
def features_backward(
    task: int, dx: Floats, d_tables: Floats, d_features: Floats, d_means: Floats, shares: Shares,
    x: Floats, table: Floats, slope: float, grid: Grid, taps: Count,
) -> None:  # fmt: skip
    """From the features back to the input."""
    part, start, stop, low, high = share_region(task, shares, grid)
    row, size = len(taps) * LANES, (len(taps) + SLOPE) * len(taps) * LANES + LANES
    patches, d_patches = stack_pointers(STRETCH * len(taps)), stack_pointers(STRETCH * len(taps))
    zeros, nowhere = clear(stack(PANEL), PANEL), clear(stack(PANEL), PANEL)
    values, staged, sums = stack(RUN * row), stack(RUN * row), stack(size)
    while start < stop:
        sample, count = stretch(start, stop, grid)
        locate(patches, x + low, zeros, grid, start, count, taps)
        locate(d_patches, dx + low, nowhere, grid, start, count, taps)
        for channel in range(low, high, LANES):
            block, grads = block_of(table, channel, taps), _features_at(d_features, channel, start, shares, taps)
            through_gate, lane = d_means + (sample * grid.pitch + channel) * len(taps), channel - low
            clear(sums, size)
            for first in range(0, count, RUN):
                run = min(RUN, count - first)
                for pixel in range(run):
                    for index in range(0, row + LANES, LINE):
                        prefetch(grads + 8 * (row + LANES) + index)
                    patch = patches + (first + pixel) * len(taps)
                    z, _ = filtered(block, patch, lane, taps)
                    d_feature = load(grads, taps) + load(through_gate, taps)
                    accumulate(named_row(sums, SLOPE, taps), total(d_feature * minimum(z, 0.0)))
                    dz = where_positive(z, d_feature, d_feature * slope)
                    accumulate(named_row(sums, SHIFTS, taps), dz)
                    store(staged + pixel * row, dz)
                    d_patch = full(0.0, taps) + load(grads + row, ONE)
                    for tap in range(len(taps)):
                        store(values + pixel * row + tap * LANES, load(patch[tap] + lane, ONE))
                        d_patch += load_strided(block + tap * LANES, taps, row) * load(
                            staged + pixel * row + tap * LANES, ONE
                        )
                    add_to_patch(d_patches + (first + pixel) * len(taps), lane, d_patch)
                    grads += row + LANES
                add_outer_products(sums, values, staged, run, taps)
            for index in range(0, size, LANES):
                accumulate(block_of(d_tables, part * grid.pitch + channel, taps) + index, load(sums + index, ONE))
        start += count
