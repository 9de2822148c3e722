"""What the launch lists of both branches share: a plan's named values, and sums over programs and processes."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from triton import next_power_of_2

from seafec.ops.gpu import common
from seafec.ops.gpu.buffers import PITCH, kept_buffers, round_up
from seafec.ops.gpu.plan import INTERPRETED, Buffer, Plan
from seafec.ops.spec import Spec, ceil_div


class Call(NamedTuple):
    """All that a plan depends on."""

    spec: Spec
    shape: tuple[int, ...]
    channels_last: bool
    x_dtype: torch.dtype
    packed_dtype: torch.dtype
    precision: str
    device: torch.device


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def precision(dtype: torch.dtype) -> str:
    """How tensor cores multiply. Where convolutions may not use TF32, three TF32 products stand for one in float32."""
    if INTERPRETED:
        return "ieee"
    return "tf32" if dtype != torch.float32 or _convolutions_use_tf32() else "tf32x3"


def _convolutions_use_tf32() -> bool:
    if hasattr(torch.backends.cudnn, "conv"):  # from torch 2.9, where the older flag raises once this one is set
        return torch.backends.cudnn.conv.fp32_precision == "tf32"
    return torch.backends.cudnn.allow_tf32


def start_plan(call: Call) -> Plan:
    """An empty plan that names the sizes, the parameters, their gradients and the kept buffers."""
    spec, (batch, _, height, width) = call.spec, call.shape
    size, stride, padding, dilation = spec.geometry
    out_height, out_width = spec.geometry.output_size(height), spec.geometry.output_size(width)
    plan = Plan(
        spec=spec, dtype=spec.dtype, processors=multiprocessors(call.device), batch=batch, height=height, width=width,
        out_height=out_height, out_width=out_width, channels=spec.channels, outputs=spec.outputs, groups=spec.groups,
        stride=stride, padding=padding, dilation=dilation, margin=spec.geometry.margin(),
        phases=dilation // math.gcd(stride, dilation), span=spec.span, each=spec.each, scales=len(spec.scales),
        norm_start=spec.normed * spec.channels * size * size, norm_width=sum(spec.norm_widths()),
        SIZE=size, K=size * size, SIDE=next_power_of_2(size * size), NORMED=spec.normed, SCALES=spec.scales,
        SHIFT=min(stride // math.gcd(stride, dilation), size), GRID=spec.grid, EPS=spec.eps[spec.normed :],
        CHANNELS_LAST=call.channels_last, PRECISION=call.precision,
        batch_statistics=Buffer("statistics", 0, call.packed_dtype),
        **dict.fromkeys(("table", "gates", "projection", "mixed")),
    )  # fmt: skip
    sizes = spec.parameter_sizes() | spec.buffer_sizes()
    for (name, count), offset in zip(sizes.items(), accumulate(sizes.values(), initial=0), strict=False):
        for key, arena in ((name, "packed"), (f"{name}_grad", "packed_grad")):
            plan.values[key] = Buffer(arena, 0, call.packed_dtype).at(offset) if count else None
    for name, (count, dtype) in kept_buffers(spec, batch, out_height, out_width).items():
        plan.values[name] = plan.allocate(count, dtype, "kept")
    return plan


def as_map(plan: Plan, source: Buffer, pixels: int, channels: int, channels_last: bool) -> Buffer:
    """A caller's tensor in the layout and dtype that the kernels read: itself, if it has them."""
    dtype = plan["dtype"]
    if channels_last and source.dtype == dtype and channels % PITCH == 0:
        return source
    target = plan.allocate(plan["batch"] * pixels * round_up(channels, PITCH), dtype)
    block = block_size(channels, 16, 64)
    plan.launch(
        common.arrange, (plan["batch"] * ceil_div(pixels, 64), ceil_div(channels, block)), source=source, target=target,
        pixels=pixels, channels=channels, CHANNELS_LAST=channels_last, PIXELS=64, CHANNELS=block,
    )  # fmt: skip
    return target


def block_size(size: int, least: int, most: int) -> int:
    return min(max(next_power_of_2(size), least), most)


def share_out(plan: Plan, tiles: int, others: int, per_processor: int) -> int:
    """How many programs share `tiles` tiles evenly, so that with `others` on the other axes the GPU is just full."""
    most = max(per_processor * plan["processors"] // others, 1)
    return ceil_div(tiles, ceil_div(tiles, most))


def _sum_tile(columns: int) -> dict[str, int]:
    """Few columns come with many rows."""
    width = 4096 if INTERPRETED else 8 if columns < 4096 else 64 if columns < 2**17 else 512
    return {"ROWS": max(2048 // width, 4), "COLUMNS": width}


def sum_rows(plan: Plan, partial: Buffer, rows: int, columns: int, target: Buffer | None = None) -> Buffer:
    target, tile = target or plan.allocate(columns, partial.dtype), _sum_tile(columns)
    grid = (ceil_div(columns, tile["COLUMNS"]),)
    plan.launch(common.sum_rows, grid, partial=partial, target=target, rows=rows, columns=columns, **tile)
    return target


def logit_shares(plan: Plan, name: str) -> int:
    """How many shares of the logit's gradient come from `project` or `fuse`."""
    columns = plan["spec"].parameter_sizes()[name]
    return ceil_div(columns, _sum_tile(columns)["COLUMNS"])


def sum_branch_rows(plan: Plan, partial: Buffer, rows: int, name: str) -> None:
    """Finish the gradient of `project` or `fuse`."""
    columns, target, is_scarf = plan["spec"].parameter_sizes()[name], plan[f"{name}_grad"], name == "project"
    if plan["logit"] is None:
        sum_rows(plan, partial, rows, columns, target)
        return
    plan.launch(
        common.sum_branch_rows, (logit_shares(plan, name),), partial=partial, target=target, weights=plan[name],
        shares=plan["shares"].at(0 if is_scarf else logit_shares(plan, "project")), rows=rows, columns=columns,
        is_scarf=int(is_scarf), **_sum_tile(columns),
    )  # fmt: skip


def shared_sums(plan: Plan, partial: Buffer, rows: int, columns: int, groups: Sequence[str]) -> Buffer:
    """`sum_rows`, and then over the processes of a group for each equal part of the columns."""
    sums = sum_rows(plan, partial, rows, columns)
    groups = groups[:1] if len(set(groups)) == 1 else groups
    for index, group in enumerate(groups):
        if group:
            plan.call(_all_reduce, sums.at(index * columns // len(groups)), columns // len(groups), group)
    return sums


def _all_reduce(values: Tensor, count: int, group: str) -> None:
    dist.all_reduce(values[:count], group=dist.distributed_c10d._resolve_process_group(group))  # type: ignore[arg-type]
