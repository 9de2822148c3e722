"""MEFE's 1x1 convolutions and their gradients, for all scales in one launch.

Scale s has the matrix at `weights + s * scale_step`, whose rows are `row_step` apart.
"""

import triton.language as tl

from seafec.ops.gpu import segments
from seafec.ops.gpu.common import branch_weights, dot, octets, operand
from seafec.ops.gpu.plan import kernel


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
    column, source_pitch, pitch = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), octets(depth + 7), octets(count + 7)
    weights += tl.program_id(2) * scale_step
    moments = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for begin in range(tl.program_id(0) * ROWS, batch * high * wide, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        total, exists = tl.zeros([ROWS, COLUMNS], tl.float32), row < batch * high * wide
        for near in range(0, depth, DEPTH):
            inner = near + tl.arange(0, DEPTH)
            pointer = source + segments.offsets(first * per_scale, row, inner, source_pitch)
            values = tl.load(pointer, exists[:, None] & (inner < source_pitch)[None, :], 0.0)
            entry = inner[:, None] * row_step + column[None, :] if BACKWARD else column[None, :] * row_step + inner[:, None]
            matrix = segments.load(weights + entry, inner < depth, column < count)
            total = dot(operand(values, values.dtype, PRECISION), operand(matrix, values.dtype, PRECISION), total, PRECISION)
        if logit is not None:
            total *= branch_weights(logit, start, True)[1]
        tl.store(target + segments.offsets(first, row, column, pitch), total, exists[:, None] & (column < pitch)[None, :])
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
        grads = tl.load(upstream + segments.offsets(first * per_scale, row, outer, pitch), exists & (outer < pitch)[None, :], 0.0)
        values = tl.load(source + segments.offsets(first, row, inner, source_pitch), exists & (inner < source_pitch)[None, :], 0.0)
        total = dot(tl.trans(grads), values, total, PRECISION)
    partial += tl.program_id(0) * tl.num_programs(2) * count * depth + tl.program_id(2) * scale_step
    tl.store(partial + outer[:, None] * row_step + inner[None, :], total, (outer < count)[:, None] & (inner < depth)[None, :])
