# mypy: ignore-errors
"""One launch lays the weights out for cuBLAS and the kernels, and one brings their gradients back.

Each matrix becomes dense, with groups on its diagonal and each of MEFE's scales padded with zeros. The blend's two
weights are multiplied in here, so no other kernel knows of them.
"""

import triton
import triton.language as tl

from seafec.ops.gpu.launch import at, channel_at, kernel, load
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
def column_of(channel, padding):
    """The inverse of `channel_at`. `padding` is (each, share), or (1, 1) for none."""
    return channel // padding[0] * padding[1] + channel % padding[0]


@triton.jit
def to_dense(blocks, dense, scale, rows, columns, groups, down, across, pitch, LANES: tl.constexpr):
    """`blocks` is (rows, columns), and `down` and `across` are the paddings of `dense`."""
    dense_rows, dense_columns = column_of(rows, down), column_of(columns * groups, across)
    for start in range(tl.program_id(0) * LANES, dense_rows * dense_columns, tl.num_programs(0) * LANES):
        index = start + tl.arange(0, LANES)
        row, real_row = channel_at(index // dense_columns, down[0], down[1])
        column, real = channel_at(index % dense_columns, across[0], across[1])
        column -= row // (rows // groups) * columns
        real &= real_row & (row < rows) & (column >= 0) & (column < columns)
        values = load(blocks + row * columns + column, real) * scale
        tl.store(
            dense + index // dense_columns * pitch + index % dense_columns, values, index < dense_rows * dense_columns
        )


@triton.jit
def from_dense(dense, blocks, scale, rows, columns, groups, down, across, copies, pitch, LANES: tl.constexpr):
    for start in range(tl.program_id(0) * LANES, rows * columns, tl.num_programs(0) * LANES):
        index = start + tl.arange(0, LANES)
        row, total = index // columns, tl.zeros([LANES], tl.float32)
        column = column_of(row // (rows // groups) * columns + index % columns, across)
        for copy in range(copies):
            total += load(dense + at(copy * rows + column_of(row, down), pitch, column), row < rows)
        tl.store(blocks + index, total * scale, row < rows)


@triton.jit
def transpose(sums, target, rows, columns, across, pitch, LANES: tl.constexpr):
    for start in range(tl.program_id(0) * LANES, rows * columns, tl.num_programs(0) * LANES):
        index = start + tl.arange(0, LANES)
        live = index < rows * columns
        tl.store(target + index, load(sums + index % rows * pitch + column_of(index // rows, across), live), live)


@triton.jit
def total_of(values, count, LANES: tl.constexpr):
    total = tl.zeros([LANES], tl.float32)
    for start in range(0, count, LANES):
        total += load(values + start + tl.arange(0, LANES), start + tl.arange(0, LANES) < count)
    return tl.sum(total)


@kernel
def arrange(
    project, expand, shift, fuse, mix, reduce, spread, edge, logit, start, matrix, filters, mix_matrix, reduce_matrix,
    map_filters, channels, outputs, groups, grouped, each, share, pitch, depth, TAPS: tl.constexpr,
    SCALES: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    scarf_weight, mefe_weight, _ = blend_weights(logit, start, shift)
    taps: tl.constexpr = len(TAPS)
    width, features, padding = each * len(SCALES), channels * taps, (each, share)
    if project is not None:
        to_dense(project, matrix + pitch, scarf_weight, outputs, grouped * taps, groups, (1, 1), (1, 1), depth, LANES)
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
        to_dense(fuse, matrix, mefe_weight, outputs, width, 1, (1, 1), padding, depth, LANES)
        to_dense(mix, mix_matrix, 1.0, width, each, len(SCALES), padding, padding, pitch, LANES)
        to_dense(reduce, reduce_matrix, 1.0, width, channels, 1, padding, (1, 1), channels, LANES)
        for first in range(tl.program_id(0) * LANES, 9 * pitch, tl.num_programs(0) * LANES):
            index = first + tl.arange(0, LANES)
            channel, real = channel_at(index % pitch, each, share)
            place, live = channel * 9 + index // pitch, index < 9 * pitch
            tl.store(map_filters + index, load(spread + place, real & live), live)
            tl.store(map_filters + 9 * pitch + index, load(edge + place, real & live), live)


@kernel
def collect(
    project_sums, tap_sums, eca_sums, norm_grads, fuse_sums, mix_sums, reduce_sums, reduced_sums, context_sums,
    mixed_sums, project_grad, expand_grad, attend_grad, eca_grad, slope_grad, shift_grad, fuse_grad, mix_grad,
    edge_grad, reduce_grad, spread_grad, logit_grad, gamma_grad, beta_grad, logit, start, shift, slices, eca_parts,
    span, channels, outputs, groups, each, share, pitch, norm_width, TAPS: tl.constexpr, SCALES: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    scarf_weight, mefe_weight, alpha = blend_weights(logit, start, shift)
    taps: tl.constexpr = len(TAPS)
    width, features, padding = each * len(SCALES), channels * taps, (each, share)
    if project_sums is not None:
        from_dense(
            project_sums,
            project_grad,
            scarf_weight,
            outputs,
            features // groups,
            groups,
            (1, 1),
            (1, 1),
            slices,
            features,
            LANES,
        )
        transpose(tap_sums + 2 * channels, expand_grad, taps * taps, channels, (1, 1), channels, LANES)
        transpose(tap_sums + (2 + taps * taps) * channels, attend_grad, taps, channels, (1, 1), channels, LANES)
        transpose(norm_grads, beta_grad if shift is None else shift_grad, 1, features, (1, 1), features, LANES)
        if shift is None:
            transpose(norm_grads + features, gamma_grad, 1, features, (1, 1), features, LANES)
        if tl.program_id(0) == 0:
            tl.store(slope_grad, total_of(tap_sums, channels, LANES))
            for index in range(span):
                tl.store(eca_grad + index, total_of(eca_sums + index * eca_parts, eca_parts, LANES))
            if logit is not None:
                scarf_share = total_of(tap_sums + channels, channels, LANES)
                tl.store(logit_grad, (1 - alpha) * scarf_share - alpha * total_of(mixed_sums + 2 * pitch, pitch, LANES))
    if fuse_sums is not None:
        from_dense(fuse_sums, fuse_grad, mefe_weight, outputs, width, 1, (1, 1), padding, 1, pitch, LANES)
        from_dense(mix_sums, mix_grad, 1.0, width, each, len(SCALES), padding, padding, 1, pitch, LANES)
        from_dense(reduce_sums, reduce_grad, 1.0, width, channels, 1, padding, (1, 1), 1, channels, LANES)
        transpose(context_sums + 2 * pitch, edge_grad, 9, width, padding, pitch, LANES)
        transpose(reduced_sums + 2 * pitch, spread_grad, 9, width, padding, pitch, LANES)
        by_norm = reduced_sums, context_sums, mixed_sums
        for norm in tl.static_range(3):
            transpose(by_norm[norm], beta_grad + norm_width - (3 - norm) * width, 1, width, padding, pitch, LANES)
            transpose(
                by_norm[norm] + pitch, gamma_grad + norm_width - (3 - norm) * width, 1, width, padding, pitch, LANES
            )
