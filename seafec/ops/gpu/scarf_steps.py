"""SCARF's launches and tile sizes."""

import torch

from seafec.ops.gpu import scarf, scarf_backward
from seafec.ops.gpu.buffers import BLOCK, PITCH, round_up
from seafec.ops.gpu.plan import INTERPRETED, Plan
from seafec.ops.gpu.steps import block_size, share_out, shared_sums, sum_branch_rows, sum_rows
from seafec.ops.spec import ceil_div

#: The lines of one program: 128 threads. The interpreter's time goes by programs, whatever their size.
LINES = 32 if INTERPRETED else 8
#: `tap_gradients` stages this many pixels of a line at once, in products this many columns wide.
STEPS, COLUMNS = 8, 64
#: `projection_gradient`'s tile: the pixels of a warp and the most output channels. Then its warps on a multiprocessor.
WARP_PIXELS, OUTPUTS, WARPS = 8, 128, 8
#: The features of one program of the channel gate.
FEATURES = 64


def forward(plan: Plan) -> None:
    """Fill `table`, `projection` and `gates`."""
    spec, blocks = plan["spec"], ceil_div(plan["channels"], BLOCK)
    moments = None
    if spec.normed and spec.batched[0]:
        programs, columns = share_out(plan, _line_groups(plan), blocks, 4), _moment_count(plan)
        partial = plan.allocate(programs * LINES * columns, torch.float64)
        plan.launch(scarf.patch_moments, (programs, blocks), partial=partial, LINES=LINES)
        moments = sum_rows(plan, partial, programs * LINES, columns, plan["moments"])
        if spec.shared[0]:
            moments = shared_sums(plan, moments, 1, columns, spec.shared[:1])
    plan.launch(
        scarf.fold, (blocks * BLOCK,), moments=moments, scarf_eps=spec.eps[0] if spec.normed else 0.0, num_warps=1
    )
    plan.launch(scarf.pad_projection, (ceil_div(spec.outputs, 32), blocks), OUTPUTS=32)
    rows = plan["out_height"] * plan["phases"]
    partial = plan.allocate(plan["batch"] * rows * spec.channels * plan["K"])
    plan.launch(scarf.feature_sums, (_line_groups(plan), blocks), partial=partial, LINES=LINES)
    plan.launch(scarf.gate, _gate_grid(plan), partial=partial, rows=rows, ROWS=32, FEATURES=FEATURES)


def backward(plan: Plan) -> None:
    """Fill `strips` and the parameters' gradients."""
    spec, blocks, taps = plan["spec"], ceil_div(plan["channels"], BLOCK), plan["K"]
    strips = plan["batch"] * plan["out_height"] * plan["SIZE"] * plan["width"] * round_up(spec.channels, PITCH)
    plan.values.update(
        strips=plan.allocate(strips, spec.dtype), mean_grads=plan.allocate(plan["batch"] * blocks * BLOCK * taps)
    )
    with plan.temporaries():
        _projection_and_gate(plan)

    programs, columns = share_out(plan, _line_groups(plan), blocks, 2), blocks * BLOCK * (taps * taps + 2 * taps + 1)
    staging = plan.allocate(programs * blocks * LINES * STEPS * taps * BLOCK, spec.dtype)
    partial = plan.allocate(programs * LINES * columns)
    plan.launch(
        scarf_backward.tap_gradients, (programs, blocks), staging=staging, partial=partial, LINES=LINES, STEPS=STEPS,
        COLUMNS=COLUMNS, OUTPUTS=128 // spec.dtype.itemsize, num_stages=2,
    )  # fmt: skip
    sums = everyones = sum_rows(plan, partial, programs * LINES, columns)

    batched = spec.normed and spec.batched[0]
    count = plan["moments"].at(_moment_count(plan) - BLOCK)
    if batched and spec.shared[0]:
        everyones = shared_sums(plan, sums, 1, columns, spec.shared[:1])
        count = shared_sums(plan, count, 1, 1, spec.shared[:1])
    corrections, slope_grads = plan.allocate(columns), plan.allocate(spec.channels)
    plan.launch(
        scarf_backward.fold_gradient, (spec.channels,), sums=sums, shared_sums=everyones, shared_count=count,
        moments=plan["moments"] if batched else None, corrections=corrections, slope_grads=slope_grads,
        beta_grad=plan["beta_grad" if spec.normed else "shift_grad"], num_warps=1,
    )  # fmt: skip
    sum_rows(plan, slope_grads, spec.channels, 1, plan["slope_grad"])
    if batched:
        plan.launch(scarf_backward.correct_strips, (_line_groups(plan), blocks), corrections=corrections, LINES=LINES)


def _projection_and_gate(plan: Plan) -> None:
    spec, blocks, batch = plan["spec"], ceil_div(plan["channels"], BLOCK), plan["batch"]
    outputs = block_size(spec.outputs, 64, OUTPUTS)
    warps = outputs // 16
    pixels = warps * WARP_PIXELS
    tiles, output_blocks = ceil_div(plan["out_height"] * plan["out_width"], pixels), ceil_div(spec.outputs, outputs)
    slots = max(WARPS // warps * plan["processors"] // (blocks * output_blocks), 1)
    parts = min(max(slots // batch, 1), tiles)
    programs = ceil_div(batch * parts, ceil_div(batch * parts, slots))
    partial = plan.allocate(programs * spec.parameter_sizes()["project"])
    gate_partial = plan.allocate(batch * parts * output_blocks * spec.channels * plan["K"])
    plan.launch(
        scarf_backward.projection_gradient, (programs, blocks, output_blocks), partial=partial,
        gate_partial=gate_partial, parts=parts, PIXELS=pixels, OUTPUTS=outputs, num_warps=warps, num_stages=1,
    )  # fmt: skip
    sum_branch_rows(plan, partial, programs, "project")
    grid = _gate_grid(plan)
    partial = plan.allocate(grid[0] * grid[1] * spec.span)
    plan.launch(
        scarf_backward.gate_gradient, grid, gate_partial=gate_partial, partial=partial, rows=parts * output_blocks,
        lag=programs * output_blocks, ROWS=8, FEATURES=FEATURES,
    )  # fmt: skip
    sum_rows(plan, partial, grid[0] * grid[1], spec.span, plan["eca_grad"])


def _line_groups(plan: Plan) -> int:
    return ceil_div(plan["batch"] * plan["out_height"] * plan["phases"], LINES)


def _moment_count(plan: Plan) -> int:
    return round_up(plan["channels"], BLOCK) * (plan["K"] + 1) * (plan["K"] + 2) // 2


def _gate_grid(plan: Plan) -> tuple[int, int]:
    return plan["batch"], ceil_div(round_up(plan["channels"], BLOCK) * plan["K"], FEATURES - plan["span"] + 1)
