# mypy: ignore-errors
"""One launch lays the weights out for cuBLAS and the kernels, and one brings their gradients back.

Each matrix becomes dense, with groups on its diagonal and MEFE's channels padded for tensor cores. The blend's two
weights are multiplied in here, so no other kernel knows of them.
"""

import triton
import triton.language as tl

from seafec.ops.gpu.launch import at, kernel, load
from seafec.ops.gpu.norms import filter_slot


@triton.jit
def blend_weights(logit, start, shift):
    """The weights of SCARF and of MEFE, and alpha."""
    if logit is None:
        scarf, mefe, alpha = 1.0, 1.0, 1.0
    else:
        alpha = tl.sigmoid(tl.load(start) + tl.load(logit))
        scarf, mefe = alpha if shift is None else alpha / tl.sigmoid(tl.load(start)), 1 - alpha
    return scarf, mefe, alpha


@triton.jit
def to_dense(blocks, dense, scale, rows, columns, groups, dense_rows, dense_columns, pitch, LANES: tl.constexpr):
    for start in range(tl.program_id(0) * LANES, dense_rows * dense_columns, tl.num_programs(0) * LANES):
        index = start + tl.arange(0, LANES)
        row = index // dense_columns
        column = index % dense_columns - row // (rows // groups) * columns
        values = load(blocks + row * columns + column, (row < rows) & (column >= 0) & (column < columns))
        tl.store(dense + row * pitch + index % dense_columns, values * scale, row < dense_rows)


@triton.jit
def from_dense(dense, blocks, scale, rows, columns, groups, copies, pitch, LANES: tl.constexpr):
    for start in range(tl.program_id(0) * LANES, rows * columns, tl.num_programs(0) * LANES):
        index = start + tl.arange(0, LANES)
        row, total = index // columns, tl.zeros([LANES], tl.float32)
        for copy in range(copies):
            place = at(copy * rows + row, pitch, row // (rows // groups) * columns + index % columns)
            total += load(dense + place, row < rows)
        tl.store(blocks + index, total * scale, row < rows)


@triton.jit
def transpose(sums, target, rows, columns, pitch, LANES: tl.constexpr):
    for start in range(tl.program_id(0) * LANES, rows * columns, tl.num_programs(0) * LANES):
        index = start + tl.arange(0, LANES)
        live = index < rows * columns
        tl.store(target + index, load(sums + index % rows * pitch + index // rows, live), live)


@triton.jit
def total_of(values, count, LANES: tl.constexpr):
    total = tl.zeros([LANES], tl.float32)
    for start in range(0, count, LANES):
        total += load(values + start + tl.arange(0, LANES), start + tl.arange(0, LANES) < count)
    return tl.sum(total)


@kernel
def arrange(
    project, expand, shift, fuse, mix, reduce, logit, start, matrix, filters, mix_matrix,
    reduce_matrix, channels, outputs, groups, grouped, each, pitch, depth, TAPS: tl.constexpr, SCALES: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    scarf_weight, mefe_weight, _ = blend_weights(logit, start, shift)
    if project is not None:
        taps: tl.constexpr = len(TAPS)
        features = channels * taps
        to_dense(
            project, matrix + pitch, scarf_weight, outputs, grouped * taps, groups, outputs, features, depth, LANES
        )
    if filters is not None:
        for first in range(tl.program_id(0) * LANES, features, tl.num_programs(0) * LANES):
            feature = first + tl.arange(0, LANES)
            channel, tap, live = feature // taps, feature % taps, feature < features
            for source in range(taps):
                values = load(expand + feature * taps + source, live)
                if shift is not None:  # stored as offsets from picking one tap each
                    values += tl.where(tap == source, 1.0, 0.0)
                tl.store(filters + filter_slot(channel, tap, source, TAPS), values, live)
            if shift is not None:  # the kept structure's bias is a norm that only shifts
                tl.store(filters + filter_slot(channel, tap, taps, TAPS), 0.0, live)
                tl.store(filters + filter_slot(channel, tap, taps + 1, TAPS), 1.0, live)
                tl.store(filters + filter_slot(channel, tap, taps + 2, TAPS), load(shift + feature, live), live)
    if fuse is not None:
        width = each * len(SCALES)
        to_dense(fuse, matrix, mefe_weight, outputs, width, 1, outputs, pitch, depth, LANES)
        to_dense(mix, mix_matrix, 1.0, width, each, len(SCALES), pitch, pitch, pitch, LANES)
        to_dense(reduce, reduce_matrix, 1.0, width, channels, 1, pitch, channels, channels, LANES)


@kernel
def collect(
    project_sums, tap_sums, eca_sums, norm_grads, fuse_sums, mix_sums, reduce_sums, reduced_sums, context_sums,
    mixed_sums, project_grad, expand_grad, attend_grad, eca_grad, slope_grad, shift_grad, fuse_grad, mix_grad,
    edge_grad, reduce_grad, spread_grad, logit_grad, gamma_grad, beta_grad, logit, start, shift, slices, eca_parts,
    span, channels, outputs, groups, each, pitch, norm_width, TAPS: tl.constexpr, SCALES: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    scarf_weight, mefe_weight, alpha = blend_weights(logit, start, shift)
    taps: tl.constexpr = len(TAPS)
    width, features = each * len(SCALES), channels * taps
    if project_sums is not None:
        from_dense(
            project_sums, project_grad, scarf_weight, outputs, features // groups, groups, slices, features, LANES
        )
        transpose(tap_sums + 2 * channels, expand_grad, taps * taps, channels, channels, LANES)
        transpose(tap_sums + (2 + taps * taps) * channels, attend_grad, taps, channels, channels, LANES)
        transpose(norm_grads, beta_grad if shift is None else shift_grad, 1, features, features, LANES)
        if shift is None:
            transpose(norm_grads + features, gamma_grad, 1, features, features, LANES)
        if tl.program_id(0) == 0:
            tl.store(slope_grad, total_of(tap_sums, channels, LANES))
            for index in range(span):
                tl.store(eca_grad + index, total_of(eca_sums + index * eca_parts, eca_parts, LANES))
            if logit is not None:
                scarf_share = total_of(tap_sums + channels, channels, LANES)
                tl.store(logit_grad, (1 - alpha) * scarf_share - alpha * total_of(mixed_sums + 2 * pitch, width, LANES))
    if fuse_sums is not None:
        from_dense(fuse_sums, fuse_grad, mefe_weight, outputs, width, 1, 1, pitch, LANES)
        from_dense(mix_sums, mix_grad, 1.0, width, each, len(SCALES), 1, pitch, LANES)
        from_dense(reduce_sums, reduce_grad, 1.0, width, channels, 1, 1, channels, LANES)
        transpose(context_sums + 2 * pitch, edge_grad, 9, width, pitch, LANES)
        transpose(reduced_sums + 2 * pitch, spread_grad, 9, width, pitch, LANES)
        by_norm = reduced_sums, context_sums, mixed_sums
        for norm in tl.static_range(3):
            transpose(by_norm[norm], beta_grad + norm_width - (3 - norm) * width, 1, width, pitch, LANES)
            transpose(by_norm[norm] + pitch, gamma_grad + norm_width - (3 - norm) * width, 1, width, pitch, LANES)
