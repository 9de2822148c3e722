"""How MEFE's maps are laid out, and where one scale's pixels fall in another's.

A pooled map is (cells, pitch), with every sample of the first scale, then of the second, and so on. A map at the
output's size is (pixels, scales, pitch).
"""

from typing import NamedTuple

from seafec.ops.cpu.runtime.layout import transpose
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.matmul import Product
from seafec.ops.cpu.runtime.simd import LANES, Floats, Integers, ceil_div, padded

TILE = 24  # the side of a task's part of a full-size map


class Maps(NamedTuple):
    batch: int
    height: int
    width: int
    scales: int
    each: int  # the channels of one scale
    pitch: int  # the same, padded to whole registers
    grid: int
    tiles_down: int
    tiles_across: int


@inline
def pooled_size(size: int, scale: int, grid: int) -> int:
    return scale if grid else ceil_div(size, scale)


@inline
def pooled_map(scales: Integers, index: int, sample: int, maps: Maps) -> tuple[int, int, int]:
    """The first cell of one sample at one scale, and its numbers of rows and columns."""
    first, rows, columns = 0, 0, 0
    for other in range(index + 1):
        first += maps.batch * rows * columns
        rows, columns = (
            pooled_size(maps.height, scales[other], maps.grid),
            pooled_size(maps.width, scales[other], maps.grid),
        )
    return first + sample * rows * columns, rows, columns


@inline
def source(at: int, ratio: float, cells: int) -> tuple[int, int, float]:
    """The two cells that bilinear upsampling blends at `at`, and the weight of the second."""
    position = max((at + 0.5) * ratio - 0.5, 0.0)
    first = int(position)
    return first, min(first + 1, cells - 1), position - first


@inline
def ratios(scale: int, maps: Maps) -> tuple[float, float]:
    """Cells for each pixel, down and across."""
    return (scale / maps.height, scale / maps.width) if maps.grid else (1 / scale, 1 / scale)


@inline
def stage_filters(staged: Floats, filters: Floats, block: int, each: int, flip: int) -> None:
    """Lay a block of channels' 3x3 filters out as nine registers, turned by 180 degrees if `flip`."""
    target, step = (staged + 8 * LANES, -LANES) if flip else (staged, LANES)
    transpose(target, step, filters + block * 9, 9, min(LANES, each - block), 9)


@inline
def reduce_product(channels: int, maps: Maps) -> Product:
    return Product(maps.each, channels, maps.pitch, padded(channels), channels, 1, 0, 0)


@inline
def mix_product(step: int, maps: Maps) -> Product:
    return Product(maps.each, maps.each, step, step, maps.each, 1, 0, 0)


@inline
def fuse_product(outputs: int, out_step: int, maps: Maps) -> Product:
    width = maps.scales * maps.pitch
    return Product(outputs, maps.each, out_step, width, maps.scales * maps.each, maps.scales, maps.pitch, maps.each)
