"""MEFE's loops over pooled maps. A task takes a stripe of one sample at every scale."""

from seafec.ops.cpu.mefe.scales import Maps, pooled_map, reduce_product, stage_filters
from seafec.ops.cpu.patches import SAMPLED, Grid, sampled_pixel
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.matmul import add_product
from seafec.ops.cpu.runtime.simd import (
    LANES,
    NINE,
    ONE,
    Floats,
    Integers,
    Pointers,
    Vectors,
    accumulate,
    ceil_div,
    clear,
    full,
    load,
    share,
    stack,
    store,
    total,
)


@inline
def _bin(index: int, size: int, scale: int, grid: Grid, maps: Maps) -> tuple[int, int, int]:
    """The input pixels that a cell averages along one side, and their number with any padding."""
    margin = grid.padding - grid.dilation * (grid.size // 2)
    whole = size + 2 * margin
    if maps.grid:
        start, stop = index * whole // scale, ceil_div((index + 1) * whole, scale)
    else:
        start, stop = index * scale * grid.stride, min((index + 1) * scale * grid.stride, whole)
    return max(start - margin, 0), min(stop - margin, size), stop - start


@kernel
def find_pivots(task: int, pivots: Floats, x: Floats, grid: Grid) -> None:
    for channel in range(0, grid.pitch, LANES):
        summed = full(0.0, ONE)
        for index in range(SAMPLED):
            summed += load(x + sampled_pixel(index, grid.batch * grid.height * grid.width) * grid.pitch + channel, ONE)
        store(pivots + channel, summed * (1 / SAMPLED))


@kernel
def pool_and_reduce(
    task: int, reduced: Floats, pooled: Floats, x: Floats, pivots: Pointers, weights: Pointers, scales: Integers,
    grid: Grid, maps: Maps,
) -> None:  # fmt: skip
    """Of `x` less each scale's pivots, which a batch's statistics take out anyway.

    On a flat batch, two norms in a row would multiply the rounding of the uncentred means by 1 / eps.
    """
    sample, stripe = divmod(task, maps.tiles_down)
    for index in range(maps.scales):
        first, rows, columns = pooled_map(scales, index, sample, maps)
        start, stop = share(rows, stripe, maps.tiles_down)
        pivot = pivots[index]
        for row in range(start, stop):
            top, bottom, tall = _bin(row, grid.height, scales[index], grid, maps)
            for column in range(columns):
                left, right, wide = _bin(column, grid.width, scales[index], grid, maps)
                target, weight = pooled + (first + row * columns + column) * grid.pitch, full(1 / (tall * wide), ONE)
                padding = full(max(bottom - top, 0) * max(right - left, 0) - tall * wide, ONE) * weight
                for channel in range(0, grid.pitch, LANES):
                    store(target + channel, load(pivot + channel, ONE) * padding)
                for y in range(top, bottom):
                    line = x + (sample * grid.height + y) * grid.width * grid.pitch
                    for channel in range(0, grid.pitch, LANES):
                        summed, level = full(0.0, ONE), load(pivot + channel, ONE)
                        for at in range(left, right):
                            summed += load(line + at * grid.pitch + channel, ONE) - level
                        accumulate(target + channel, summed * weight)
        first, count = first + start * columns, (stop - start) * columns
        if count:
            out, cells = clear(reduced + first * maps.pitch, count * maps.pitch), pooled + first * grid.pitch
            add_product(out, cells, weights[index], count, reduce_product(grid.channels, maps))


@kernel
def restore_means(task: int, means: Floats, pivots: Pointers, weights: Pointers, grid: Grid, maps: Maps) -> None:
    """Put one scale's pivots back into its batch means, for the running ones."""
    offsets, means = clear(stack(maps.pitch), maps.pitch), means + task * maps.each
    add_product(offsets, pivots[task], weights[task], 1, reduce_product(grid.channels, maps))
    for channel in range(maps.each):
        means[channel] += offsets[channel]


@kernel
def pool_backward(task: int, dx: Floats, d_pooled: Floats, scales: Integers, grid: Grid, maps: Maps) -> None:
    """Write one row of `dx`, which is the task here."""
    sample, y = divmod(task, grid.height)
    line = clear(dx + task * grid.width * grid.pitch, grid.width * grid.pitch)
    for index in range(maps.scales):
        first, rows, columns = pooled_map(scales, index, sample, maps)
        for row in range(rows):
            top, bottom, tall = _bin(row, grid.height, scales[index], grid, maps)
            for column in range(columns if top <= y < bottom else 0):
                left, right, wide = _bin(column, grid.width, scales[index], grid, maps)
                cell, weight = d_pooled + (first + row * columns + column) * grid.pitch, full(1 / (tall * wide), ONE)
                for at in range(left, right):
                    for channel in range(0, grid.pitch, LANES):
                        accumulate(line + at * grid.pitch + channel, load(cell + channel, ONE) * weight)


@inline
def _neighbours(staged: Floats, cells: Floats, row: int, column: int, rows: int, columns: int, pitch: int) -> Vectors:
    for i in range(3):
        for j in range(3):
            y, x = row + i - 1, column + j - 1
            inside = 0 <= y < rows and 0 <= x < columns
            store(
                staged + (3 * i + j) * LANES, load(cells + (y * columns + x) * pitch, ONE) if inside else full(0.0, ONE)
            )
    return load(staged, NINE)


@kernel
def spread(
    task: int, out: Floats, cells: Floats, filters: Pointers, backward: int, hidden: Floats, filter_sums: Floats,
    scales: Integers, maps: Maps,
) -> None:  # fmt: skip
    """The depthwise 3x3 of `cells`.

    If `backward`, they are its output's gradient and `hidden` its input, and `filter_sums` gets each task's gradient of
    the filters, turned by 180 degrees.
    """
    sample, stripe = divmod(task, maps.tiles_down)
    taps, staged = stack(9 * LANES), stack(9 * LANES)
    for index in range(maps.scales):
        first, rows, columns = pooled_map(scales, index, sample, maps)
        start, stop = share(rows, stripe, maps.tiles_down)
        for block in range(0, maps.pitch, LANES):
            stage_filters(taps, filters[index], block, maps.each, backward)
            origin, sums = (
                first * maps.pitch + block,
                filter_sums + ((task * maps.scales + index) * maps.pitch + block) * 9,
            )
            if backward:
                clear(sums, 9 * LANES)
            for row in range(start, stop):
                for column in range(columns):
                    around = _neighbours(staged, cells + origin, row, column, rows, columns, maps.pitch)
                    at = origin + (row * columns + column) * maps.pitch
                    store(out + at, total(around * load(taps, NINE)))
                    if backward:
                        accumulate(sums, around * load(hidden + at, ONE))
