"""Maps as the kernels want them: float32, channels-last, with channels padded to whole registers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops.cpu.launch import Address, kernel
from seafec.ops.cpu.simd import (
    LANES,
    ONE,
    SQUARE,
    Floats,
    ceil_div,
    inline,
    load,
    load_square,
    load_strided,
    padded,
    procedure,
    stack,
    store,
    store_first,
    store_strided,
    transposed,
)
from seafec.ops.pages import empty_map

PIXELS = 256  # of a task
HUGE = 2**20  # floats, from which NumPy asks for huge pages


def scratch(*shape: int) -> Tensor:
    """An uninitialised temporary."""
    return torch.empty(shape, dtype=torch.float32, device="cpu") if math.prod(shape) < HUGE else empty_map(shape)


def to_rows(x: Tensor) -> Tensor:
    """(N, C, H, W) in any layout to (N, H, W, padded C)."""
    x, (batch, channels, height, width) = x.float(), x.shape
    if x.stride(3) == 1 and x.stride(2) == width and width > 1:
        rows, tasks = scratch(batch, height, width, padded(channels)), batch * ceil_div(height * width, PIXELS)
        _from_planes(tasks, rows, Address(x.data_ptr()), x.stride(0), x.stride(1), channels, height * width)
        return rows
    rows = x.permute(0, 2, 3, 1)
    return (F.pad(rows, (0, -channels % LANES)) if channels % LANES else rows).contiguous()


def from_rows(rows: Tensor, channels: int, channels_last: bool) -> Tensor:
    """A new (N, channels, H, W) from (N, H, W, padded C)."""
    batch, height, width, pitch = rows.shape
    out = new_map(batch, channels, height, width, channels_last)
    pixels = height * width
    _to_map(batch * ceil_div(pixels, PIXELS), Address(out.data_ptr()), rows, pitch, channels, pixels, channels_last)
    return out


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
def _from_planes(
    task: int, rows: Floats, x: Floats, sample_step: int, plane_step: int, channels: int, pixels: int
) -> None:
    sample, first, count = _stretch(task, pixels)
    pitch = padded(channels)
    for low in range(0, channels, 2 * LANES):  # few enough planes at a time for the prefetcher to follow
        source = x + sample * sample_step + low * plane_step + first
        transpose(
            rows + (sample * pixels + first) * pitch + low,
            pitch,
            source,
            plane_step,
            min(2 * LANES, channels - low),
            count,
        )


@kernel
def _to_map(task: int, out: Floats, rows: Floats, pitch: int, channels: int, pixels: int, channels_last: int) -> None:
    sample, first, count = _stretch(task, pixels)
    first += sample * pixels
    write_rows(out, rows + first * pitch, pitch, first, count, 0, channels, channels, pixels, channels_last)
