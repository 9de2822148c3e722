"""Walking a convolution's patches in a channels-last map, shared by SCARF's kernels and MEFE's pooling.

Columns, the patches laid out for a matrix product, are (pixels, taps, channels). A kernel that sums over pixels takes
one band of one sample's output pixels, and one slab of channels, as its task.
"""

import math
from typing import Any, NamedTuple

from numba.core import cgutils, types

from seafec.ops.cpu.runtime.codegen import I64, CountType, PointerType, VectorsType, primitive
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.simd import (
    FUSE,
    LANES,
    ONE,
    Builder,
    Count,
    Floats,
    Pointers,
    Vectors,
    accumulate,
    ceil_div,
    full,
    load,
    padded,
)
from seafec.ops.geometry import Geometry

SLAB = 64  # channels whose weights fit in L1 together
BAND = 192  # pixels over which a task's set-up and partial sums are spread
RUN = 16  # pixels whose outer products are summed in registers
SUMS = 13  # that fit in the registers beside their operands
SAMPLED = 23  # pixels that give a pivot: a prime, so that they seldom fall in one column
CHUNK = 2**20  # floats that one backward pass hands to the next, which should still be in cache


class Grid(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int
    pitch: int  # the channels padded to whole registers
    out_height: int
    out_width: int
    pixels: int  # of one output map
    size: int
    stride: int
    padding: int
    dilation: int
    band: int  # pixels
    bands: int  # of one sample
    slabs: int

    @staticmethod
    def of(batch: int, channels: int, height: int, width: int, geometry: Geometry) -> "Grid":
        out = geometry.output_size(height), geometry.output_size(width)
        pixels = math.prod(out)
        band = ceil_div(pixels, ceil_div(pixels, BAND))
        tiling = band, ceil_div(pixels, band), ceil_div(channels, SLAB)
        return Grid(batch, height, width, channels, padded(channels), *out, pixels, *geometry, *tiling)

    @property
    def taps(self) -> Count:
        return Count(self.size * self.size)

    @property
    def tasks(self) -> int:
        return self.batch * self.bands * self.slabs

    def sample_groups(self, threads: int) -> list[range]:
        """Whole samples, as many at a time as fill a chunk, and as give each thread a few tiles."""
        pixels = max(CHUNK // (len(self.taps) * self.pitch), 512, BAND * threads // self.slabs)
        return _split(range(self.batch), pixels // self.pixels)


def _split(items: range, most: int) -> list[range]:
    """The fewest even pieces of at most `most` items, the first being the longest."""
    step = ceil_div(len(items), ceil_div(len(items), max(most, 1)))
    return [items[start : start + step] for start in range(0, len(items), step)]


@inline
def sampled_pixel(index: int, pixels: int) -> int:
    """One of those whose mean is a pivot: a value near the batch's mean, about which sums lose no digits."""
    return (2 * index + 1) * pixels // (2 * SAMPLED)


@inline
def task_region(task: int, grid: Grid) -> tuple[int, int, int, int, int]:
    """A task's band, its range of the batch's pixels, and its range of channels."""
    band, slab = divmod(task, grid.slabs)
    sample, index = divmod(band, grid.bands)
    start, stop = (
        sample * grid.pixels + index * grid.band,
        sample * grid.pixels + min((index + 1) * grid.band, grid.pixels),
    )
    return band, start, stop, slab * SLAB, min((slab + 1) * SLAB, grid.pitch)


@inline
def locate(table: Pointers, x: Floats, zeros: Floats, grid: Grid, start: int, count: int, taps: Count) -> None:
    """Point `table` at every tap of `count` of the batch's output pixels, or at `zeros` for a tap in the padding."""
    sample, pixel = divmod(start, grid.pixels)
    row, column = divmod(pixel, grid.out_width)
    size = int(math.sqrt(len(taps)))  # unlike grid.size, known when compiling
    while count > 0:
        run = min(count, grid.out_width - column)
        for i in range(size):
            y = row * grid.stride - grid.padding + i * grid.dilation
            line = x + (sample * grid.height + y) * grid.width * grid.pitch
            limit = grid.width if 0 <= y < grid.height else 0
            for index in range(run):
                for j in range(size):
                    at = (column + index) * grid.stride - grid.padding + j * grid.dilation
                    table[(index * size + i) * size + j] = line + at * grid.pitch if 0 <= at < limit else zeros
        table, count, column = table + run * len(taps), count - run, 0
        sample, row = (sample + 1, 0) if row + 1 == grid.out_height else (sample, row + 1)


@primitive(PointerType, PointerType, types.Integer, CountType, returns=lambda *given: VectorsType(given[3].count))
def _filter(builder: Builder, weights: Any, patch: Any, lane: Any, taps: int) -> list[Any]:
    """Large kernels take several passes over the patch, so that each pass's sums stay in registers."""
    results: list[Any] = []
    for group in _split(range(taps), SUMS):
        rows = builder.gep(weights, [I64(group.start * LANES)])
        shifts = load(builder, builder.gep(rows, [I64(taps * taps * LANES)]), len(group))
        sums = [cgutils.alloca_once_value(builder, shift) for shift in shifts]
        with cgutils.for_range(builder, I64(taps)) as loop:
            (value,) = load(builder, builder.gep(builder.load(builder.gep(patch, [loop.index])), [lane]), 1)
            row = load(builder, builder.gep(rows, [builder.mul(loop.index, I64(taps * LANES))]), len(group))
            for slot, weight in zip(sums, row, strict=True):
                product = builder.fmul(weight, value, flags=FUSE)
                builder.store(builder.fadd(builder.load(slot), product, flags=FUSE), slot)
        results += map(builder.load, sums)
    return results


@inline
def filtered(weights: Floats, patch: Pointers, lane: int, taps: Count) -> tuple[Vectors, Vectors]:
    """A patch through `taps` filters, and its plain sum. `weights` has a row for each tap, then the shifts."""
    summed = full(0.0, ONE)
    for tap in range(len(taps)):
        summed += load(patch[tap] + lane, ONE)
    return _filter(weights, patch, lane, taps), summed


@inline
def add_outer_products(sums: Floats, left: Floats, right: Floats, count: int, taps: Count) -> None:
    """sums[j][t] += left[pixel][j] * right[pixel][t], over `count` pixels."""
    row = len(taps) * LANES
    for tap in range(len(taps)):
        products = full(0.0, taps)
        for pixel in range(count):
            products += load(left + pixel * row + tap * LANES, ONE) * load(right + pixel * row, taps)
        accumulate(sums + tap * row, products)


@primitive(PointerType, types.Integer, VectorsType, returns=types.none)
def add_to_patch(builder: Builder, patch: Any, lane: Any, registers: list[Any]) -> None:
    for tap, register in enumerate(registers):
        accumulate(builder, builder.gep(builder.load(builder.gep(patch, [I64(tap)])), [lane]), [register])
