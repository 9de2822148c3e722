"""An MSCA block after its first conv as one program, in inference.

No normalised map is written on its own: the kernel that needs one makes it a tile at a time, in the core's cache.
"""

from functools import lru_cache

import torch
from torch import Tensor

from seafec.ops.cpu.msea import depthwise_conv, instance_norm, msca_kernels, pointwise_conv
from seafec.ops.cpu.msea.instance_norm import Bands
from seafec.ops.cpu.msea.msca_kernels import Tiles
from seafec.ops.cpu.runtime.codegen import LANES
from seafec.ops.cpu.runtime.launch import Place, addresses
from seafec.ops.cpu.runtime.layout import Strides, to_rows
from seafec.ops.cpu.runtime.matmul import PANEL
from seafec.ops.cpu.runtime.program import PROGRAMS, Program
from seafec.ops.cpu.runtime.sums import add_up
from seafec.ops.msea import MSCA_TENSORS, Settings
from seafec.ops.pages import empty_map
from seafec.ops.spec import ceil_div

TILE, COLUMNS = 512, 64  # the most pixels and columns in a 3x3 conv's task


def msca_fits(width: int) -> bool:
    return width % LANES == 0 and width >= PANEL


def msca_forward(raw: Tensor, tensors: list[Tensor], settings: Settings) -> Tensor:
    """The block's output from its first conv's. Maps are (N, H, W, C), and all is float32."""
    y, inputs = empty_map((*raw.shape[:3], 2 * raw.shape[3])), [tensor.contiguous() for tensor in (raw, *tensors)]
    _plan(y.shape, settings, torch.get_num_threads()).run(addresses([y, *inputs]))
    return y


@lru_cache(PROGRAMS)
def _plan(shape: torch.Size, settings: Settings, threads: int) -> Program:
    program, (batch, height, width, channels) = Program(threads), shape
    y, raws, pixels = program.place(), [program.place()], height * width
    given = {name: program.place() for name in MSCA_TENSORS}

    def affine(name: str) -> list[Place]:
        return [given[name], given[f"{name}_bias"]]

    def packed(name: str) -> Place:
        count, product = (
            ceil_div(channels, PANEL),
            pointwise_conv.Pointwise(0, channels, channels, 1, pointwise_conv.NONE),
        )
        panels = program.scratch(count * (channels + 1) * PANEL)
        program.launch(pointwise_conv.pack, count, panels, *affine(name), product)
        return panels

    norms: list[Place] = []
    for index, (eps, slope) in enumerate(settings):
        bands = Bands.of(pixels, channels // (4 if index else 2))
        statistics = program.scratch(batch * 2 * bands.channels)
        moments = program.scratch(batch * bands.each * 2 * bands.channels)
        program.launch(instance_norm.band_moments, batch * bands.each, moments, raws[index], bands)
        program.launch(instance_norm.pool_moments, batch, statistics, moments, float(eps), bands)
        norms += (norm := [raws[index], statistics, *affine(f"norm{index}")])
        if index < 2:
            weight = given[("second", "third")[index]]
            raws.append(_convolve_3x3(program, norm, float(slope), weight, bands, shape))

    each = program.even_tasks(ceil_div(pixels, pointwise_conv.BAND), pixels)
    bands, slopes = Bands(pixels, channels, each), [float(slope) for _, slope in settings]
    attention, other = (program.scratch(batch * pixels * channels) for _ in range(2))
    program.launch(msca_kernels.open_attention, batch * each, attention, y, norms, slopes, packed("attend_in"), bands)
    for target, source, name, size, dilation in (other, attention, "wide", 5, 1), (attention, other, "dilated", 7, 3):
        tiling = depthwise_conv.Tiling.of(shape, size, dilation)
        program.launch(depthwise_conv.convolve, batch * tiling.tasks, target, source, *affine(name), tiling)
    sums, means, gates = (program.scratch(count * batch * channels) for count in (each, 1, 1))
    weights = packed("attend_out"), packed("project")
    program.launch(msca_kernels.close_attention, batch * each, attention, sums, y, *weights, batch, bands)
    add_up(program, means, sums, each, batch * channels)
    program.launch(msca_kernels.excite, batch, gates, means, *affine("squeeze"), *affine("expand"), bands)
    program.launch(msca_kernels.add_gated, batch * each, y, attention, gates, bands)
    return program


def _convolve_3x3(
    program: Program, norm: list[Place], slope: float, weight: Place, bands: Bands, shape: torch.Size
) -> Place:
    (batch, height, width, _), inputs, outputs = shape, bands.channels, shape[3] // 4
    across = ceil_div(width, COLUMNS)
    down = program.even_tasks(ceil_div(bands.pixels, across * TILE), height)
    by_tap = to_rows(program, weight, Strides(9 * inputs, 9, 1), outputs, inputs, 9)
    raw, tiles = program.scratch(batch * bands.pixels * outputs), Tiles(height, width, outputs, down, across)
    program.launch(msca_kernels.convolve_3x3, batch * down * across, raw, norm, slope, by_tap, bands, tiles)
    return raw
