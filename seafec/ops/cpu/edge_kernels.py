"""MEFE's full-resolution loops: upsample, subtract the blur, filter.

A task takes one tile of one sample, and works on a block of channels at a time in planes on its stack. A plane holds
the tile and a halo of two pixels, with zeros outside the image.
"""

from typing import NamedTuple

from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.patches import ceil_div
from seafec.ops.cpu.simd import (
    LANES,
    NINE,
    ONE,
    THREE,
    Floats,
    Integers,
    Pointers,
    Vectors,
    accumulate,
    full,
    inline,
    join,
    load,
    load_first,
    stack,
    stack_integers,
    store,
    store_first,
    total,
)

TILE, HALO = 24, 2
SIDE = TILE + 2 * HALO
PITCH = SIDE * LANES


class Maps(NamedTuple):
    """The full-resolution maps: `scales` groups of `each` channels, cut into tiles."""

    height: int
    width: int
    scales: int
    each: int
    grid: int
    tiles_down: int
    tiles_across: int


@inline
def tile_region(task: int, maps: Maps) -> tuple[int, int, int, int, int]:
    """A task's sample, top row, left column, and numbers of rows and columns."""
    sample, tile = divmod(task, maps.tiles_down * maps.tiles_across)
    down, across = divmod(tile, maps.tiles_across)
    top, left = down * maps.height // maps.tiles_down, across * maps.width // maps.tiles_across
    bottom, right = (down + 1) * maps.height // maps.tiles_down, (across + 1) * maps.width // maps.tiles_across
    return sample, top, left, bottom - top, right - left


@inline
def pooled_size(size: int, scale: int, grid: int) -> int:
    return scale if grid else ceil_div(size, scale)


@inline
def source(at: int, size: int, scale: int, grid: int) -> tuple[int, int, float]:
    """The two pooled pixels that bilinear upsampling blends at `at`, and the weight of the second."""
    position = max((at + 0.5) * (scale / size if grid else 1 / scale) - 0.5, 0.0)
    first = int(position)
    return first, min(first + 1, pooled_size(size, scale, grid) - 1), position - first


@inline
def cell(plane: Floats, row: int, column: int) -> Floats:
    return plane + (row + HALO) * PITCH + (column + HALO) * LANES


@inline
def window(centre: Floats) -> Vectors:
    corner = centre + (-PITCH - LANES)
    return join(join(load(corner, THREE), load(corner + PITCH, THREE)), load(corner + 2 * PITCH, THREE))


@inline
def _column_sum(centre: Floats) -> Vectors:
    return load(centre + -PITCH, ONE) + load(centre, ONE) + load(centre + PITCH, ONE)


@inline
def blur_weight(at: int, size: int) -> float:
    """One over the number of pixels that a 3-wide blur at `at` averages, or 0 outside the image."""
    if at < 0 or at >= size:
        return 0.0
    return 1.0 if size == 1 else 0.5 if at == 0 or at == size - 1 else 1 / 3


@inline
def gather_filters(staged: Floats, filters: Floats, count: int) -> None:
    """Lay `count` channels' 3x3 filters out as nine registers."""
    store(staged, full(0.0, NINE))
    for lane in range(min(count, LANES)):
        for tap in range(9):
            staged[tap * LANES + lane] = filters[lane * 9 + tap]


@inline
def plan_columns(firsts: Integers, weights: Floats, left: int, columns: int, scale: int, maps: Maps) -> None:
    """For each column of a plane: its two sources' offsets, and the weights of those and of the blur."""
    for i in range(columns + 2 * HALO):
        at = left + i - HALO
        first, second, weight = source(min(max(at, 0), maps.width - 1), maps.width, scale, maps.grid)
        inside = 1.0 if 0 <= at < maps.width else 0.0
        firsts[2 * i], firsts[2 * i + 1] = first * maps.each, second * maps.each
        weights[3 * i], weights[3 * i + 1] = inside * (1 - weight), inside * weight
        weights[3 * i + 2] = blur_weight(at, maps.width)


@inline
def fill_planes(
    features: Floats, edges: Floats, lines: Floats, context: Floats, count: int, firsts: Integers, weights: Floats,
    top: int, rows: int, columns: int, scale: int, maps: Maps,
) -> None:  # fmt: skip
    """Upsample `count` channels of one sample's `context` into `features`, and put their `edges` one pixel further in."""
    pitch, current = pooled_size(maps.width, scale, maps.grid) * maps.each, -1
    for row in range(-HALO, rows + HALO):
        target = cell(features, row, -HALO)
        if not 0 <= top + row < maps.height:
            for i in range(columns + 2 * HALO):
                store(target + i * LANES, full(0.0, ONE))
            continue
        first, second, weight = source(top + row, maps.height, scale, maps.grid)
        if first != current:
            current, upper, lower = first, context + first * pitch, context + second * pitch
            for i in range(columns + 2 * HALO):
                a, b = firsts[2 * i], firsts[2 * i + 1]
                pair = join(load_first(upper + a, count), load_first(lower + a, count)) * weights[3 * i]
                pair += join(load_first(upper + b, count), load_first(lower + b, count)) * weights[3 * i + 1]
                store(lines + 2 * i * LANES, pair)
        for i in range(columns + 2 * HALO):
            upper_value, lower_value = load(lines + 2 * i * LANES, ONE), load(lines + (2 * i + 1) * LANES, ONE)
            store(target + i * LANES, upper_value + (lower_value - upper_value) * weight)
    for row in range(-1, rows + 1):
        row_weight = full(blur_weight(top + row, maps.height), ONE)
        before, here = _column_sum(cell(features, row, -2)), _column_sum(cell(features, row, -1))
        for column in range(-1, columns + 1):
            centre = cell(features, row, column)
            after = _column_sum(centre + LANES)
            blurred = (before + here + after) * (row_weight * weights[3 * (column + HALO) + 2])
            store(cell(edges, row, column), load(centre, ONE) - blurred)
            before, here = here, after


@inline
def context_of(contexts: Pointers, index: int, sample: int, scale: int, maps: Maps) -> Floats:
    pixels = pooled_size(maps.height, scale, maps.grid) * pooled_size(maps.width, scale, maps.grid)
    return contexts[index] + sample * pixels * maps.each


@kernel
def upsample_edges(
    task: int, upsampled: Floats, filtered: Floats, contexts: Pointers, filters: Floats, scales: Integers, maps: Maps
) -> None:
    sample, top, left, rows, columns = tile_region(task, maps)
    features, edges, lines, staged = stack(SIDE * PITCH), stack(SIDE * PITCH), stack(2 * PITCH), stack(9 * LANES)
    firsts, weights, channels = stack_integers(2 * SIDE), stack(3 * SIDE), maps.scales * maps.each
    for index in range(maps.scales):
        scale = scales[index]
        plan_columns(firsts, weights, left, columns, scale, maps)
        for block in range(0, maps.each, LANES):
            channel, count = index * maps.each + block, maps.each - block
            context = context_of(contexts, index, sample, scale, maps) + block
            fill_planes(features, edges, lines, context, count, firsts, weights, top, rows, columns, scale, maps)
            gather_filters(staged, filters + channel * 9, count)
            taps = load(staged, NINE)
            for row in range(rows):
                at = ((sample * maps.height + top + row) * maps.width + left) * channels + channel
                for column in range(columns):
                    store_first(upsampled + at, load(cell(features, row, column), ONE), count)
                    store_first(filtered + at, total(window(cell(edges, row, column)) * taps), count)
                    at += channels


@kernel
def edges_backward(
    task: int, d_features: Floats, filter_sums: Floats, d_upsampled: Floats, d_filtered: Floats,
    contexts: Pointers, filters: Floats, scales: Integers, maps: Maps,
) -> None:  # fmt: skip
    """`d_features` has each scale's channels padded to whole registers, and `filter_sums` nine for each block."""
    sample, top, left, rows, columns = tile_region(task, maps)
    plane, edges, lines, staged = stack(SIDE * PITCH), stack(SIDE * PITCH), stack(2 * PITCH), stack(9 * LANES)
    firsts, weights, channels = stack_integers(2 * SIDE), stack(3 * SIDE), maps.scales * maps.each
    padded = ceil_div(maps.each, LANES) * LANES
    for index in range(maps.scales):
        scale = scales[index]
        plan_columns(firsts, weights, left, columns, scale, maps)
        for block in range(0, maps.each, LANES):
            channel, count = index * maps.each + block, maps.each - block
            context = context_of(contexts, index, sample, scale, maps) + block
            fill_planes(plane, edges, lines, context, count, firsts, weights, top, rows, columns, scale, maps)
            # From here on, `plane` holds the gradient of the filter's output.
            for row in range(-HALO, rows + HALO):
                for column in range(-HALO, columns + HALO):
                    y, x = top + row, left + column
                    inside = 0 <= y < maps.height and 0 <= x < maps.width
                    at = ((sample * maps.height + y) * maps.width + x) * channels + channel
                    store(cell(plane, row, column), load_first(d_filtered + at, count) if inside else full(0.0, ONE))
            sums = full(0.0, NINE)
            for row in range(rows):
                for column in range(columns):
                    sums += window(cell(edges, row, column)) * load(cell(plane, row, column), ONE)
            store(filter_sums + ((task * maps.scales + index) * padded + block) * 9, sums)
            # And `edges` holds the edges' gradient times the blur's weight.
            gather_filters(staged, filters + channel * 9, count)
            for tap in range(9):
                store(lines + tap * LANES, load(staged + (8 - tap) * LANES, ONE))
            flipped = load(lines, NINE)
            for row in range(-1, rows + 1):
                for column in range(-1, columns + 1):
                    weight = blur_weight(top + row, maps.height) * weights[3 * (column + HALO) + 2]
                    store(cell(edges, row, column), total(window(cell(plane, row, column)) * flipped) * weight)
            for row in range(rows):
                for column in range(columns):
                    pixel = (sample * maps.height + top + row) * maps.width + left + column
                    weight = blur_weight(top + row, maps.height) * weights[3 * (column + HALO) + 2]
                    centre = cell(edges, row, column)
                    through_edges = load(centre, ONE) / weight - total(window(centre))
                    direct = load_first(d_upsampled + pixel * channels + channel, count)
                    store(d_features + (pixel * maps.scales + index) * padded + block, direct + through_edges)


@kernel
def upsample_backward(task: int, d_context: Floats, d_features: Floats, index: int, scale: int, maps: Maps) -> None:
    """Add one pooled row's share of `d_features` to `d_context`. Both have padded channels."""
    sample, row = divmod(task, pooled_size(maps.height, scale, maps.grid))
    padded = ceil_div(maps.each, LANES) * LANES
    d_context += task * pooled_size(maps.width, scale, maps.grid) * padded
    reach = maps.height / scale if maps.grid else float(scale)
    for y in range(max(int((row - 1) * reach), 0), min(int((row + 2) * reach) + 1, maps.height)):
        first, second, weight = source(y, maps.height, scale, maps.grid)
        share = (1 - weight if first == row else 0.0) + (weight if second == row else 0.0)
        if share == 0:
            continue
        for x in range(maps.width):
            first, second, weight = source(x, maps.width, scale, maps.grid)
            values = d_features + (((sample * maps.height + y) * maps.width + x) * maps.scales + index) * padded
            for block in range(0, padded, LANES):
                value = load(values + block, ONE)
                accumulate(d_context + first * padded + block, value * (share * (1 - weight)))
                accumulate(d_context + second * padded + block, value * (share * weight))
