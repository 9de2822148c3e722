# mypy: ignore-errors
"""MEFE's 1x1 convolutions and their gradients, for all scales in one launch.

Scale s has the matrix at `weights + s * scale_step`, whose rows are `row_step` apart.
"""

import triton.language as tl

from seafec.ops.gpu import segments
from seafec.ops.gpu.common import branch_weights, dot, octets, operand
from seafec.ops.gpu.plan import kernel
from seafec.ops.gpu.segments import load, store


@kernel("source", "target")
def product(
    source, weights, target, partial, logit, start, batch, out_height, out_width, depth, count, scale_step, row_step,
    per_scale, SCALES: tl.constexpr, GRID: tl.constexpr, FULL: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """From `depth` channels to `count`, by the matrix or, if BACKWARD, its transpose.

    Unless `per_scale`, the scales share one `source`. With `logit`, MEFE's weight scales the result.
    With `partial`, the result's moments are summed.
    """
    first, high, wide, _ = segments.segment(tl.program_id(2), batch, out_height, out_width, SCALES, GRID, FULL)
    column, pitch = segments.channel_block(count, COLUMNS)
    source_pitch, moments = octets(depth + 7), segments.no_moments(COLUMNS)
    weights += tl.program_id(2) * scale_step
    for begin in range(tl.program_id(0) * ROWS, batch * high * wide, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        total, exists = tl.zeros([ROWS, COLUMNS], tl.float32), row < batch * high * wide
        for near in range(0, depth, DEPTH):
            inner = near + tl.arange(0, DEPTH)
            pointer = source + segments.offsets(first * per_scale, row, inner, source_pitch)
            values = tl.load(pointer, exists[:, None] & (inner < source_pitch)[None, :], 0.0)
            if BACKWARD:
                matrix = load(weights + inner[:, None] * row_step + column[None, :], inner < depth, column < count)
            else:
                matrix = load(weights + column[None, :] * row_step + inner[:, None], inner < depth, column < count)
            left, right = operand(values, values.dtype, PRECISION), operand(matrix, values.dtype, PRECISION)
            total = dot(left, right, total, PRECISION)
        if logit is not None:
            total *= branch_weights(logit, start, True)[1]
        store(target + segments.offsets(first, row, column, pitch), total, exists, column < pitch)
        if partial is not None:
            moments = segments.add_moments(moments, total, exists)
    if partial is not None:
        segments.store_moments(partial, moments, column, pitch)


@kernel("upstream", "source")
def matrix_gradient(
    upstream, source, partial, batch, out_height, out_width, depth, count, scale_step, row_step, per_scale,
    SCALES: tl.constexpr, GRID: tl.constexpr, FULL: tl.constexpr, ROWS: tl.constexpr, SIDE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Partial sums of the gradient of `count` by `depth` matrices. Unless `per_scale`, they share one `upstream`."""
    first, high, wide, _ = segments.segment(tl.program_id(2), batch, out_height, out_width, SCALES, GRID, FULL)
    outer = tl.program_id(1) // tl.cdiv(depth, SIDE) * SIDE + tl.arange(0, SIDE)
    inner = tl.program_id(1) % tl.cdiv(depth, SIDE) * SIDE + tl.arange(0, SIDE)
    source_pitch, pitch, total = octets(depth + 7), octets(count + 7), tl.zeros([SIDE, SIDE], tl.float32)
    for begin in range(tl.program_id(0) * ROWS, batch * high * wide, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        exists = (row < batch * high * wide)[:, None]
        above = upstream + segments.offsets(first * per_scale, row, outer, pitch)
        below = source + segments.offsets(first, row, inner, source_pitch)
        grads = tl.load(above, exists & (outer < pitch)[None, :], 0.0)
        total = dot(tl.trans(grads), tl.load(below, exists & (inner < source_pitch)[None, :], 0.0), total, PRECISION)
    partial += tl.program_id(0) * tl.num_programs(2) * count * depth + tl.program_id(2) * scale_step
    store(partial + outer[:, None] * row_step + inner[None, :], total, outer < count, inner < depth)
