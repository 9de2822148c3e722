"""Walking a convolution's patches in a channels-last map, shared by SCARF's kernels.

Columns, the patches laid out for a matrix product, are (pixels, taps, channels). A kernel that sums over pixels takes
one band of one sample's output pixels, and one slab of channels, as its task.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from numba.core import cgutils, types
from torch import Tensor

from seafec.ops.cpu.codegen import I64, CountType, PointerType, VectorsType, primitive
from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.prefetch import prefetch
from seafec.ops.cpu.simd import (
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
    inline,
    load,
    padded,
    stack_pointers,
)
from seafec.ops.geometry import Geometry

SLAB = 64  # channels whose weights fit in L1 together
BAND = 192  # pixels over which a task's set-up and partial sums are spread
RUN = 8  # pixels whose taps are located at a time
SUMS = 13  # that fit in the registers beside their operands
CHUNK = 2**20  # floats of columns, which should still be in cache when torch's matrix product reads them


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

    def tasks(self, samples: int) -> int:
        return samples * self.bands * self.slabs

    def chunks(self, samples: range) -> Iterator[tuple[range, slice]]:
        """Cut `samples` into ranges of bands, with the pixels of each."""
        for bands in _split(range(samples.start * self.bands, samples.stop * self.bands), self._chunk() // self.band):
            yield bands, slice(self._first_pixel(bands.start), self._first_pixel(bands.stop))

    def sample_groups(self) -> list[range]:
        """Whole samples, as many at a time as fill a chunk."""
        return _split(range(self.batch), self._chunk() // self.pixels)

    def _chunk(self) -> int:
        # A matrix product packs its weights on every call, which takes a few hundred pixels to pay for.
        return max(CHUNK // (len(self.taps) * self.pitch), 512, BAND * torch.get_num_threads() // self.slabs)

    def _first_pixel(self, band: int) -> int:
        return band // self.bands * self.pixels + band % self.bands * self.band


def _split(items: range, most: int) -> list[range]:
    """The fewest even pieces of at most `most` items, the first being the longest."""
    step = ceil_div(len(items), ceil_div(len(items), max(most, 1)))
    return [items[start : start + step] for start in range(0, len(items), step)]


def from_blocks(tensor: Tensor, channels: int) -> Tensor:
    """(blocks, n, LANES), in which a block of channels has n registers in a row, to (channels, n)."""
    return tensor.mT.flatten(-3, -2)[..., :channels, :]


@inline
def task_region(task: int, first_band: int, grid: Grid) -> tuple[int, int, int, int, int, int]:
    """A task's band, its sample, its range of the batch's pixels, and its range of channels."""
    band, slab = divmod(task, grid.slabs)
    sample, index = divmod(first_band + band, grid.bands)
    start, stop = (
        sample * grid.pixels + index * grid.band,
        sample * grid.pixels + min((index + 1) * grid.band, grid.pixels),
    )
    return first_band + band, sample, start, stop, slab * SLAB, min((slab + 1) * SLAB, grid.pitch)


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


@kernel
def add_patches(task: int, dx: Floats, columns: Floats, grid: Grid, first_sample: int) -> None:
    """Add to one row of `dx` the entries of `columns` that stand for its pixels."""
    sample, y = divmod(task, grid.height)
    lines, rows, width = stack_pointers(grid.size), 0, grid.size * grid.size * grid.pitch
    for i in range(grid.size):
        row, off = divmod(y + grid.padding - i * grid.dilation, grid.stride)
        if off == 0 and 0 <= row < grid.out_height:
            lines[rows] = columns + (sample * grid.pixels + row * grid.out_width) * width + i * grid.size * grid.pitch
            rows += 1
    dx += (first_sample * grid.height + task) * grid.width * grid.pitch
    for i in range(rows):
        for column in range(grid.out_width):
            for j in range(grid.size):
                at = column * grid.stride - grid.padding + j * grid.dilation
                if 0 <= at < grid.width:
                    source = lines[i] + column * width + j * grid.pitch
                    for channel in range(0, grid.pitch, LANES):
                        prefetch(source + RUN * width + channel)
                        accumulate(dx + at * grid.pitch + channel, load(source + channel, ONE))
