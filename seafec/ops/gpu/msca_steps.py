"""A whole MSCA block in inference: its launches and tile sizes. Its width must be a multiple of 32."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seafec.ops.gpu import msca
from seafec.ops.gpu.buffers import PITCH, round_up
from seafec.ops.gpu.plan import PLANS, Buffer, Plan, dense, layout_of
from seafec.ops.gpu.steps import as_map, block_size, multiprocessors, precision, share_out
from seafec.ops.msea import MSCA_TENSORS, Settings
from seafec.ops.spec import ceil_div

PIXELS = 128


class Call(NamedTuple):
    """All that a plan depends on."""

    shape: tuple[int, ...]
    outputs: int
    channels_last: bool
    #: Of the products, of the input, and of each weight and bias.
    dtypes: tuple[torch.dtype, ...]
    settings: Settings
    precision: str
    device: torch.device


def forward(x: Tensor, tensors: list[Tensor], dtype: torch.dtype, settings: Settings) -> Tensor:
    """The block's output in the layout of `x`, from its `MSCA_TENSORS`."""
    channels_last, (batch, _, height, width), outputs = x.stride(1) == 1, x.shape, tensors[-1].shape[0]
    dtypes = dtype, x.dtype, *[tensor.dtype for tensor in tensors]
    plan = forward_plan(Call(x.shape, outputs, channels_last, dtypes, settings, precision(dtype), x.device))
    layout = layout_of(channels_last)
    y = torch.empty((batch, outputs, height, width), dtype=dtype, device=x.device, memory_format=layout)
    arenas = {name: tensor.contiguous() for name, tensor in zip(MSCA_TENSORS, tensors, strict=True)}
    plan.run(x.device, x=dense(x, layout), y=y, **arenas)
    return y


@lru_cache(PLANS)
def forward_plan(call: Call) -> Plan:
    (batch, channels, height, width), outputs, (dtype, x_dtype, *dtypes) = call.shape, call.outputs, call.dtypes
    plan = Plan(
        dtype=dtype, processors=multiprocessors(call.device), batch=batch, height=height, width=width,
        channels=channels, outputs=outputs, CHANNELS_LAST=call.channels_last, PRECISION=call.precision,
        **{name: Buffer(name, 0, kind) for name, kind in zip(MSCA_TENSORS, dtypes, strict=True)},
    )  # fmt: skip
    source = as_map(plan, Buffer("x", 0, x_dtype), height * width, channels, call.channels_last)
    pitch = round_up(channels, PITCH)
    spacing = max(pitch * outputs // 2, 9 * outputs * outputs // 8)
    matrices, filters = plan.allocate(6 * spacing, dtype), plan.allocate(74 * outputs)
    programs = ceil_div(max(spacing, 49 * outputs), 512)
    plan.launch(msca.pad_matrices, (programs,), matrices=matrices, filters=filters, spacing=spacing, BLOCK=512)

    scales, ping, pong = (plan.allocate(batch * height * width * outputs, dtype) for _ in range(3))
    depth, target = channels, scales
    for index, (count, size) in enumerate([(outputs // 2, 1), (outputs // 4, 3), (outputs // 4, 3)]):
        conv = {"depth": depth, "count": count, "SIZE": size, "source_pitch": pitch}
        sums = _convolve(plan, source, matrices.at(index * spacing), ping, summed=True, **conv)
        block, (eps, slope) = block_size(count, 8, 32), call.settings[index]
        plan.launch(
            msca.activate, (batch * sums["programs"], ceil_div(count, block)), source=ping, gamma=plan[f"norm{index}"],
            beta=plan[f"norm{index}_bias"], target=target, count=count, eps=float(eps), slope=float(slope), **sums,
            PIXELS=4096 // block, CHANNELS=block,
        )  # fmt: skip
        source, pitch, depth, target = target, outputs, count, target.at(count)

    _convolve(plan, scales, matrices.at(3 * spacing), ping, bias=plan["attend_in_bias"], RELU=True)
    _depthwise(plan, ping, filters, plan["wide_bias"], pong, 5, 1)
    _depthwise(plan, pong, filters.at(25 * outputs), plan["dilated_bias"], ping, 7, 3)
    _convolve(plan, ping, matrices.at(4 * spacing), pong, bias=plan["attend_out_bias"], factor=scales)
    sums = _convolve(plan, pong, matrices.at(5 * spacing), ping, True, bias=plan["project_bias"], residual=scales)

    hidden, gates = plan.allocate(batch * outputs // 4), plan.allocate(batch * outputs)
    for name, source_vector, target, depth, count in (
        ("squeeze", None, hidden, outputs, outputs // 4),
        ("expand", hidden, gates, outputs // 4, outputs),
    ):
        plan.launch(
            msca.excite, (batch, count // 8), hidden=source_vector, weights=plan[name], bias=plan[f"{name}_bias"],
            target=target, depth=depth, count=count, **sums, DEPTH=block_size(depth, 32, 128), COLUMNS=8,
        )  # fmt: skip
    grid = batch * ceil_div(height * width, PIXELS), outputs // 32
    y = Buffer("y", 0, dtype)
    plan.launch(msca.gated_sum, grid, refined=ping, scales=scales, gates=gates, y=y, PIXELS=PIXELS, CHANNELS=32)
    return plan


def _convolve(
    plan: Plan, source: Buffer, matrix: Buffer, target: Buffer, summed: bool = False, **values: Any
) -> dict[str, Any]:
    """Launch a conv, by default a 1x1 of the block's width, and return the arguments that describe its sums."""
    sizes = dict.fromkeys(("depth", "count", "source_pitch"), plan["outputs"])
    values = {**sizes, "SIZE": 1, "RELU": False, "bias": None, "factor": None, "residual": None, **values}
    batch, count, columns = plan["batch"], values["count"], block_size(values["count"], 16, 64)
    blocks, tiles = ceil_div(count, columns), ceil_div(plan["height"] * plan["width"], PIXELS)
    # Every program of the next kernel adds up all of an image's sums, so there are not many.
    programs = min(share_out(plan, tiles, batch * blocks, 16), 128 if summed else tiles)
    partial = plan.allocate(batch * programs * 2 * count, torch.float64) if summed else None
    depth = block_size(values["depth"], 16, 128 // source.dtype.itemsize)
    plan.launch(
        msca.convolve, (batch * programs, blocks), source=source, matrix=matrix, target=target, partial=partial,
        programs=programs, **values, PIXELS=PIXELS, DEPTH=depth, COLUMNS=columns,
    )  # fmt: skip
    return {"partial": partial, "programs": programs}


def _depthwise(
    plan: Plan, source: Buffer, filters: Buffer, bias: Buffer, target: Buffer, size: int, dilation: int
) -> None:
    run, lines = 4, 32 if source.dtype.itemsize == 2 else 16
    runs = plan["height"] * ceil_div(plan["width"], run * dilation) * dilation
    plan.launch(
        msca.depthwise, (plan["batch"] * ceil_div(runs, lines), plan["outputs"] // 32), source=source, filters=filters,
        bias=bias, target=target, SIZE=size, DILATION=dilation, RUN=run, LINES=lines, CHANNELS=32,
    )  # fmt: skip
