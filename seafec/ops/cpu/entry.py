"""The two passes of `seafec.ops.layer` on the CPU. They compute in float32 whatever the dtype."""

import math
from ctypes import c_float
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from seafec.ops.cpu.mefe import steps as mefe
from seafec.ops.cpu.patches import Grid
from seafec.ops.cpu.plan import LayerPlan, Statistics, side_by_side
from seafec.ops.cpu.projection import Output, project
from seafec.ops.cpu.runtime.launch import addresses, kernel, word
from seafec.ops.cpu.runtime.layout import Strides, from_rows, new_map, readable, to_rows
from seafec.ops.cpu.runtime.program import NOWHERE, PROGRAMS, Program
from seafec.ops.cpu.runtime.simd import Floats
from seafec.ops.cpu.scarf import steps as scarf
from seafec.ops.pages import empty_map
from seafec.ops.spec import Spec


def forward(spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor], save: bool = True) -> list[Tensor]:
    x, strides = readable(x)
    program, shape, statistics_size, saved_size = _plan_forward(
        spec, x.shape, strides, channels_last, save, torch.get_num_threads()
    )
    y, saved = new_map(*shape, channels_last), [empty_map((saved_size,))] if save else []
    statistics = (x.new_zeros if save or any(spec.batched) else x.new_empty)(statistics_size)
    _run(program, spec, tensors, [*saved, x, y, statistics])
    return [y if spec.dtype is torch.float32 else y.to(spec.dtype), statistics, *saved]


infer = partial(forward, save=False)


def backward(
    spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor], saved: list[Tensor], upstream: Tensor
) -> list[Tensor]:
    dtype, (x, strides), (dy, dy_strides) = x.dtype, readable(x), readable(upstream)
    program, size = _plan_backward(spec, x.shape, strides, dy_strides, channels_last, torch.get_num_threads())
    dx, flat = new_map(*x.shape, channels_last), x.new_zeros(size)  # type: ignore[call-arg]
    _run(program, spec, tensors, [saved[0].contiguous(), x, dy, dx, flat])
    return [dx.to(dtype), flat]


def empty_saved(spec: Spec, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(sum(_saved_sizes(spec, x.shape).values()), dtype=torch.float32)]


def _saved_sizes(spec: Spec, shape: torch.Size) -> dict[str, int]:
    sizes = mefe.saved_sizes(spec, shape[0], *map(spec.geometry.output_size, shape[2:])) if spec.scales else {}
    return sizes | (scarf.saved_sizes(spec, shape[0]) if spec.span else {})


def _start_plan(spec: Spec, shape: torch.Size, strides: Strides, save: bool, threads: int) -> LayerPlan:
    grid = Grid.of(shape[0], shape[1], shape[2], shape[3], spec.geometry)
    return LayerPlan(spec, grid, strides, _saved_sizes(spec, shape), save, threads)


@lru_cache(PROGRAMS)
def _plan_forward(
    spec: Spec, shape: torch.Size, strides: Strides, channels_last: bool, save: bool, threads: int
) -> tuple[Program, tuple[int, int, int, int], int, int]:
    """The program, the output's shape, and the sizes of the statistics and of what is saved."""
    plan, width = _start_plan(spec, shape, strides, save, threads), sum(spec.norm_widths())
    program, grid = plan.program, plan.grid
    y, means = program.place(), program.place()
    statistics = Statistics(means, program.scratch(width), means + width)
    features: tuple[Any, ...] = *[NOWHERE] * 4, 0.0, [0], mefe.maps_of(spec, grid)
    columns: tuple[Any, ...] = NOWHERE, NOWHERE, NOWHERE, 0.0, NOWHERE
    if spec.scales:
        features = mefe.forward(plan, statistics)
    if spec.span:
        columns = scarf.forward(plan, statistics)
    output = Output.of(grid.batch * grid.pixels, spec.outputs, spec.groups if spec.span else 0, channels_last, threads)
    program.launch(project, output.tiles * output.parts, y, output, grid, grid.taps, *columns, *features)
    out_shape = grid.batch, spec.outputs, grid.out_height, grid.out_width
    return program, out_shape, 2 * width, sum(_saved_sizes(spec, shape).values())


@lru_cache(PROGRAMS)
def _plan_backward(
    spec: Spec, shape: torch.Size, strides: Strides, dy_strides: Strides, channels_last: bool, threads: int
) -> tuple[Program, int]:
    """The program, and the size of the parameters' gradients, which start at zero."""
    plan, sizes = _start_plan(spec, shape, strides, True, threads), spec.parameter_sizes()
    program, grid = plan.program, plan.grid
    dy = to_rows(program, program.place(), dy_strides, grid.batch, spec.outputs, grid.pixels)
    out, grads, pixels = program.place(), side_by_side(program.place(), sizes), grid.height * grid.width
    in_place = channels_last and grid.pitch == grid.channels and spec.scales
    dx = out if in_place else program.scratch(grid.batch * pixels * grid.pitch, zeroed=not spec.scales)
    if spec.scales:
        mefe.backward(plan, dy, dx, grads)
    if spec.span:
        scarf.backward(plan, dy, dx, grads)
    if "logit" in plan.weights:
        fuse = grads["fuse"], plan.weights["fuse"], sizes["fuse"]
        program.launch(_blend_backward, 1, grads["logit"], *fuse, plan.mefe_scale)
    if not in_place:
        from_rows(program, out, dx, grid.batch, grid.channels, pixels, channels_last)
    return program, sum(sizes.values())


def _run(program: Program, spec: Spec, tensors: list[Tensor], maps: list[Tensor]) -> None:
    weights = [t if t.dtype is torch.float32 and t.is_contiguous() else t.float().contiguous() for t in tensors]
    if [weight.numel() for weight in weights] != spec.tensor_sizes():
        raise RuntimeError("a weight inside the layer was replaced by one of another size")
    starts = addresses(weights + maps)
    program.run([*map(word, _numbers(spec, spec.by_name(starts))), *starts])


def _numbers(spec: Spec, starts: dict[str, Any]) -> tuple[float, float, float]:
    """The activation's slope, and the weights of SCARF and MEFE."""

    def read(name: str) -> float:
        return c_float.from_address(starts[name]).value  # on a cold cache, `item` takes as long as a small kernel

    slope = read("slope") + (not spec.normed) if spec.span else 0.0
    if "logit" not in starts:
        return slope, 1.0, 1.0
    alpha, first = (0.5 + 0.5 * math.tanh(logit / 2) for logit in (read("start") + read("logit"), read("start")))
    return slope, alpha if spec.normed else alpha / first, 1 - alpha


@kernel
def _blend_backward(task: int, d_logit: Floats, d_fuse: Floats, fuse: Floats, size: int, mefe_scale: float) -> None:
    """`d_logit` arrives as the gradient of the logarithm of SCARF's weight. MEFE's is `fuse` times its own."""
    d_mefe = 0.0
    for index in range(size):
        d_mefe += d_fuse[index] * fuse[index]
    d_logit[0] = mefe_scale * d_logit[0] - (1 - mefe_scale) * d_mefe
