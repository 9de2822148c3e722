"""Maps as the kernels want them: float32 rows, one for each pixel, with channels padded to whole registers."""

from typing import NamedTuple

import torch
from torch import Tensor

from seafec.ops.cpu.runtime.launch import Place, kernel
from seafec.ops.cpu.runtime.lowering import inline, procedure
from seafec.ops.cpu.runtime.program import Program
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    SQUARE,
    Floats,
    ceil_div,
    load,
    load_first,
    load_square,
    load_strided,
    padded,
    stack,
    store,
    store_first,
    store_strided,
    transposed,
)

PIXELS = 256  # of a task


class Strides(NamedTuple):
    """Of a map in which either the pixels or the channels lie side by side."""

    sample: int
    channel: int
    pixel: int


def readable(x: Tensor) -> tuple[Tensor, Strides]:
    """(N, C, H, W) in float32. A slice of the channels, in either layout, is not copied."""
    x = x if x.dtype is torch.float32 else x.float()
    sample, channel, row, column = x.stride()
    _, channels, height, width = x.shape
    if row == width * column and 1 in (channel, column):
        return x, Strides(sample, channel, column)
    return x.contiguous(), Strides(channels * height * width, height * width, 1)


def to_rows(program: Program, x: Place, strides: Strides, batch: int, channels: int, pixels: int) -> Place:
    if channels % LANES == 0 and strides == (pixels * channels, 1, channels):
        return x
    rows = program.scratch(batch * pixels * padded(channels))
    program.launch(_to_rows, batch * ceil_div(pixels, PIXELS), rows, x, strides, channels, pixels)
    return rows


def from_rows(program: Program, out: Place, rows: Place, batch: int, channels: int, pixels: int, last: bool) -> None:
    program.launch(_to_map, batch * ceil_div(pixels, PIXELS), out, rows, channels, pixels, last)


def new_map(batch: int, channels: int, height: int, width: int, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((batch, channels, height, width), dtype=torch.float32, device="cpu", memory_format=layout)


@procedure
def transpose(target: Floats, target_step: int, source: Floats, source_step: int, rows: int, columns: int) -> None:
    """Write `columns` rows of `target`, each padded with zeros to whole registers."""
    edge = stack(LANES * LANES)
    for column in range(0, columns, LANES):
        for row in range(0, rows, LANES):
            start, to = source + row * source_step + column, target + column * target_step + row
            if row + LANES <= rows and column + LANES <= columns:
                store_strided(to, transposed(load_strided(start, SQUARE, source_step)), target_step)
            else:
                store(edge, transposed(load_square(start, source_step, rows - row, columns - column)))
                for index in range(min(LANES, columns - column)):
                    store(to + index * target_step, load(edge + index * LANES, ONE))


@inline
def unblock(target: Floats, target_step: int, block: Floats, block_step: int, channels: int, count: int) -> None:
    """Give each of a block's first `channels` lanes a row of `count` values, one from each register."""
    for lane in range(min(channels, LANES)):
        for index in range(count):
            target[lane * target_step + index] = block[index * block_step + lane]


@procedure
def write_rows(
    out: Floats, rows: Floats, pitch: int, first: int, count: int, low: int, high: int,
    channels: int, pixels: int, channels_last: int,
) -> None:  # fmt: skip
    """Put `count` rows at the batch's pixel `first`, as channels `low` to `high` of a map in either layout."""
    if channels_last:
        for row in range(count):
            for channel in range(low, high, LANES):
                values = load(rows + row * pitch + (channel - low), ONE)
                store_first(out + (first + row) * channels + channel, values, high - channel)
        return
    planes, row = stack(LANES * PIXELS), 0
    while row < count:
        sample, pixel = divmod(first + row, pixels)
        run = min(count - row, pixels - pixel, PIXELS)
        for channel in range(low, high, LANES):
            transpose(planes, PIXELS, rows + row * pitch + (channel - low), pitch, run, LANES)
            for lane in range(min(LANES, high - channel)):
                target = out + (sample * channels + channel + lane) * pixels + pixel
                for index in range(0, run, LANES):
                    store_first(target + index, load(planes + lane * PIXELS + index, ONE), run - index)
        row += run


@inline
def _stretch(task: int, pixels: int) -> tuple[int, int, int]:
    sample, index = divmod(task, ceil_div(pixels, PIXELS))
    return sample, index * PIXELS, min(PIXELS, pixels - index * PIXELS)


@kernel
def _to_rows(task: int, rows: Floats, x: Floats, strides: Strides, channels: int, pixels: int) -> None:
    sample, first, count = _stretch(task, pixels)
    pitch = padded(channels)
    rows, x = rows + (sample * pixels + first) * pitch, x + sample * strides.sample + first * strides.pixel
    if strides.channel == 1:
        for pixel in range(count):
            for low in range(0, channels, LANES):
                store(rows + pixel * pitch + low, load_first(x + pixel * strides.pixel + low, channels - low))
    else:
        for low in range(0, channels, 2 * LANES):  # few enough planes at a time for the prefetcher to follow
            transpose(
                rows + low, pitch, x + low * strides.channel, strides.channel, min(2 * LANES, channels - low), count
            )


@kernel
def _to_map(task: int, out: Floats, rows: Floats, channels: int, pixels: int, channels_last: int) -> None:
    sample, first, count = _stretch(task, pixels)
    first, pitch = first + sample * pixels, padded(channels)
    write_rows(out, rows + first * pitch, pitch, first, count, 0, channels, channels, pixels, channels_last)
