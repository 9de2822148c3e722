"""The two gradients of a `Product`: on a tile, and as launches over whole maps."""

from seafec.ops.cpu.runtime.launch import Number, Place, kernel
from seafec.ops.cpu.runtime.lowering import inline, procedure
from seafec.ops.cpu.runtime.matmul import DEPTH, PANEL, ROWS, Product, add_block, add_outer, load_sums
from seafec.ops.cpu.runtime.prefetch import prefetch
from seafec.ops.cpu.runtime.program import Program
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    TWO,
    Count,
    Floats,
    Vectors,
    ceil_div,
    clear,
    join,
    load,
    load_first,
    padded,
    share,
    stack,
    store,
    store_first,
)
from seafec.ops.cpu.runtime.sums import add_up, partial_sums

TILE = 192  # the most rows at a time
_STRIP = PANEL // ROWS * ROWS


@inline
def _load_panel_row(values: Floats, count: int) -> Vectors:
    return join(load_first(values, count), load_first(values + LANES, count - LANES))


@procedure
def add_rows_gradient(d_rows: Floats, d_out: Floats, weights: Floats, count: int, scale: float, p: Product) -> None:
    """Each piece of `d_rows` needs room for whole registers, and gets zeros added there."""
    panel = stack(DEPTH * PANEL)
    for first in range(0, p.outputs, DEPTH):
        part = min(DEPTH, p.outputs - first)
        ahead = ceil_div(part, ceil_div(count, ROWS))
        for start in range(0, p.depth, PANEL):
            for piece in range(p.pieces):
                source, left = weights + first * p.weight_step + piece * p.weight_gap + start, p.depth - start
                for output in range(part):
                    store(panel + output * PANEL, _load_panel_row(source + output * p.weight_step, left) * scale)
                for row in range(0, count, ROWS):
                    for upcoming in range(row // ROWS * ahead, min((row // ROWS + 1) * ahead, part)):
                        prefetch(source + upcoming * p.weight_step + p.weight_gap)
                    sums, values = (
                        d_rows + row * p.row_step + piece * p.row_gap + start,
                        d_out + row * p.out_step + first,
                    )
                    add_block(sums, p.row_step, values, p.out_step, count - row, panel, 1, part, part, left)


@inline
def _sum_over_rows(block: Floats, strip: Floats, rows: Floats, row_step: int, count: int, width: Count) -> None:
    sums = load_sums(clear(block, PANEL), 0, ROWS, width)
    for row in range(count):
        sums = add_outer(strip, 1, ROWS, row * PANEL, load(rows + row * row_step, width), sums)
    store(block, sums)


@procedure
def add_weights_gradient(d_weights: Floats, d_out: Floats, rows: Floats, count: int, p: Product) -> None:
    """For up to TILE rows, whose pieces are read in whole registers."""
    strip, block = stack(TILE * PANEL), stack(ROWS * PANEL)
    for output in range(0, p.outputs, ROWS):
        if output % _STRIP == 0:  # copied, since rows a power of two apart would collide in the cache
            for row in range(count):
                store(strip + row * PANEL, _load_panel_row(d_out + row * p.out_step + output, p.outputs - output))
        for piece in range(p.pieces):
            for start in range(0, p.depth, PANEL):
                target, left = d_weights + output * p.weight_step + piece * p.weight_gap + start, p.depth - start
                for index in range(ROWS):
                    prefetch(target + index * p.weight_step)
                values, width = rows + piece * p.row_gap + start, PANEL if left > LANES else LANES
                if left > LANES:
                    _sum_over_rows(block, strip + output % _STRIP, values, p.row_step, count, TWO)
                else:
                    _sum_over_rows(block, strip + output % _STRIP, values, p.row_step, count, ONE)
                for index in range(min(ROWS, p.outputs - output)):
                    for lane in range(0, width, LANES):
                        at, sums = target + index * p.weight_step + lane, load(block + index * width + lane, ONE)
                        store_first(at, load_first(at, left - lane) + sums, left - lane)


def rows_gradient(
    program: Program, d_rows: Place, d_out: Place, weights: Place, count: int, p: Product, scale: Number | float = 1.0
) -> None:
    tasks = program.even_tasks(ceil_div(count, TILE), ceil_div(count, 4 * ROWS))
    program.launch(_rows_gradient, tasks, d_rows, d_out, weights, count, tasks, scale, p)


def weights_gradient(program: Program, zeros: Place, d_out: Place, rows: Place, count: int, p: Product) -> None:
    parts, size = min(program.threads, ceil_div(count, TILE // 2)), p.outputs * p.weight_step
    partial = partial_sums(program, zeros, parts, size)
    program.launch(_weights_gradient, parts, partial, d_out, rows, count, parts, p)
    add_up(program, zeros, partial, parts, size)


@kernel
def _rows_gradient(
    task: int, d_rows: Floats, d_out: Floats, weights: Floats, count: int, tasks: int, scale: float, p: Product
) -> None:
    start, stop = share(count, task, tasks)
    for row in range(start, stop):
        clear(d_rows + row * p.row_step, (p.pieces - 1) * p.row_gap + padded(p.depth))
    add_rows_gradient(d_rows + start * p.row_step, d_out + start * p.out_step, weights, stop - start, scale, p)


@kernel
def _weights_gradient(
    task: int, partial: Floats, d_out: Floats, rows: Floats, count: int, parts: int, p: Product
) -> None:
    start, stop = share(count, task, parts)
    partial += task * p.outputs * p.weight_step
    for first in range(start, stop, TILE):
        add_weights_gradient(partial, d_out + first * p.out_step, rows + first * p.row_step, min(TILE, stop - first), p)
