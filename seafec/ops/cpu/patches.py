"""Walking a convolution's patches in a channels-last map, shared by SCARF's kernels.

A task takes one band of output rows of one sample, and one slab of channels. Columns, the patches laid out for a
matrix product, are (pixels, taps, channels).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.simd import (
    LANES,
    ONE,
    Count,
    Floats,
    Pointers,
    Vectors,
    accumulate,
    full,
    inline,
    load,
    stack_pointers,
    store,
)
from seafec.ops.geometry import Geometry

SLAB = 64  # channels whose weights fit in L1 together
BAND = 192  # pixels over which a task's set-up and partial sums are spread
RUN = 8  # pixels whose taps are located at a time
CHUNK = 2**20  # floats of columns, which should still be in cache when the matrix product reads them
ZEROS = torch.zeros(SLAB, dtype=torch.float32, device="cpu")


class Grid(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int  # padded to whole registers
    out_height: int
    out_width: int
    size: int
    stride: int
    padding: int
    dilation: int
    band: int  # pixels
    bands: int  # per sample
    slabs: int

    @property
    def taps(self) -> Count:
        return Count(self.size * self.size)

    @property
    def pixels(self) -> int:
        return self.out_height * self.out_width

    def first_pixel(self, band: int) -> int:
        return band // self.bands * self.pixels + band % self.bands * self.band

    def chunks(self, samples: range) -> Iterator[tuple[range, slice]]:
        """Cut `samples` into ranges of bands, with the pixels of each."""
        # A matrix product packs its weights on every call, which takes a few hundred pixels to pay for.
        pixels = max(CHUNK // (len(self.taps) * self.channels), 512, BAND * torch.get_num_threads() // self.slabs)
        for bands in split(range(samples.start * self.bands, samples.stop * self.bands), pixels // self.band):
            yield bands, slice(self.first_pixel(bands.start), self.first_pixel(bands.stop))

    def sample_groups(self) -> list[range]:
        """Whole samples, as many at a time as fill a chunk."""
        return split(range(self.batch), max(CHUNK // (len(self.taps) * self.channels), 512) // self.pixels)


def split(items: range, most: int) -> list[range]:
    """The fewest even pieces of at most `most` items, the first being the longest."""
    step = ceil_div(len(items), ceil_div(len(items), max(most, 1)))
    return [items[start : start + step] for start in range(0, len(items), step)]


@inline
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def prepare(x: Tensor, geometry: list[int]) -> tuple[Tensor, Grid]:
    """`x` in float32 with whole registers of channels, and its grid."""
    x = pad_channels(x.float(), -1)
    batch, height, width, channels = x.shape
    out_height, out_width = map(Geometry(*geometry).output_size, (height, width))
    pixels = out_height * out_width
    band = ceil_div(pixels, ceil_div(pixels, BAND))
    tiling = band, ceil_div(pixels, band), ceil_div(channels, SLAB)
    return x, Grid(batch, height, width, channels, out_height, out_width, *geometry, *tiling)


def pad_channels(tensor: Tensor, dim: int) -> Tensor:
    """Pad the dimension `dim`, counted from the end, with zeros to whole registers."""
    missing = -tensor.shape[dim] % LANES
    return F.pad(tensor, (0, 0) * (-dim - 1) + (0, missing)) if missing else tensor


def to_blocks(tensor: Tensor) -> Tensor:
    """(..., channels, n) to (..., blocks, n, LANES), in which a block of channels has n registers in a row."""
    return pad_channels(tensor, -2).unflatten(-2, (-1, LANES)).mT.contiguous()


def from_blocks(tensor: Tensor, channels: int) -> Tensor:
    return tensor.mT.flatten(-3, -2)[..., :channels, :]


@inline
def task_region(task: int, first_band: int, grid: Grid) -> tuple[int, int, int, int, int, int]:
    """A task's band, its sample, its range of pixels in that sample, and its range of channels."""
    band, slab = divmod(task, grid.slabs)
    sample, index = divmod(first_band + band, grid.bands)
    start, stop = index * grid.band, min((index + 1) * grid.band, grid.out_height * grid.out_width)
    return first_band + band, sample, start, stop, slab * SLAB, min((slab + 1) * SLAB, grid.channels)


@inline
def locate(
    table: Pointers, x: Floats, zeros: Floats, grid: Grid, sample: int, start: int, count: int, taps: Count
) -> None:
    """Point `table` at every tap of `count` output pixels, or at `zeros` where a tap is in the padding."""
    row, column = divmod(start, grid.out_width)
    size = int(math.sqrt(len(taps)))  # unlike grid.size, known when compiling
    for _ in range(count):
        for i in range(size):
            y = row * grid.stride - grid.padding + i * grid.dilation
            line = x + (sample * grid.height + y) * grid.width * grid.channels
            for j in range(size):
                at = column * grid.stride - grid.padding + j * grid.dilation
                table[j] = line + at * grid.channels if 0 <= y < grid.height and 0 <= at < grid.width else zeros
            table += size
        row, column = (row + 1, 0) if column + 1 == grid.out_width else (row, column + 1)


@inline
def filtered(weights: Floats, patch: Pointers, lane: int, taps: Count) -> tuple[Vectors, Vectors]:
    """A patch through `taps` filters, and its plain sum. `weights` has a row for each tap, then the shifts."""
    row = len(taps) * LANES
    result, summed = load(weights + len(taps) * row, taps), full(0.0, ONE)
    for tap in range(len(taps)):
        value = load(patch[tap] + lane, ONE)
        result += load(weights + tap * row, taps) * value
        summed += value
    return result, summed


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
def _gather_patches(task: int, dx: Floats, columns: Floats, grid: Grid, first_sample: int) -> None:
    sample, y = divmod(task, grid.height)
    sources = stack_pointers(grid.size * grid.size)
    lines = stack_pointers(grid.size)
    pixel = grid.size * grid.size * grid.channels
    rows = 0
    for i in range(grid.size):
        row, off = divmod(y + grid.padding - i * grid.dilation, grid.stride)
        if off == 0 and 0 <= row < grid.out_height:
            lines[rows] = (
                columns + (sample * grid.out_height + row) * grid.out_width * pixel + i * grid.size * grid.channels
            )
            rows += 1
    dx += (first_sample * grid.height + task) * grid.width * grid.channels
    for at in range(grid.width):
        count = 0
        for j in range(grid.size):
            column, off = divmod(at + grid.padding - j * grid.dilation, grid.stride)
            if off == 0 and 0 <= column < grid.out_width:
                for i in range(rows):
                    sources[count + i] = lines[i] + column * pixel + j * grid.channels
                count += rows
        for channel in range(0, grid.channels, LANES):
            summed = full(0.0, ONE)
            for i in range(count):
                summed += load(sources[i] + channel, ONE)
            store(dx + at * grid.channels + channel, summed)


def gather_patches(dx: Tensor, columns: Tensor, grid: Grid, samples: range) -> None:
    """Give each input pixel of `samples` the sum of the column entries that stand for it."""
    _gather_patches(len(samples) * grid.height, dx, columns, grid, samples.start)
