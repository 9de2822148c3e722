# mypy: ignore-errors
"""SCARF's backward kernels, in the order that they run. Each rebuilds the taps from the input."""

import triton.language as tl

from seafec.ops.gpu import taps
from seafec.ops.gpu.common import column_sums, dot, octets, operand
from seafec.ops.gpu.plan import kernel
from seafec.ops.gpu.scarf import filter_moments, gate_offsets, gate_window, project_offsets


@kernel("upstream")
def projection_gradient(
    x, table, gates, projection, upstream, partial, gate_partial, batch, height, width, out_height, out_width,
    channels, outputs, groups, stride, padding, dilation, parts,
    SIZE: tl.constexpr, PIXELS: tl.constexpr, OUTPUTS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Partial sums of the projection's gradient, over a run of images that are each cut into `parts`.

    A gate scales one column of the projection for one image, so what an image adds to that column's gradient,
    times the column, is the gradient of the gate's logarithm. That goes to `gate_partial`.
    """
    K: tl.constexpr = SIZE * SIZE
    sizes = height, width, out_width, channels, stride, padding, dilation
    block, blocks, lane = tl.program_id(1), tl.num_programs(1), tl.arange(0, 16)
    channel, output = block * 16 + lane, tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS)
    pixels, pitch = out_height * out_width, octets(outputs + 7)
    table = taps.table_start(table, block, K) + lane
    projection = taps.block_start(projection, output * blocks + block, K)[:, None] + lane[None, :]
    totals = taps.repeated(tl.zeros([OUTPUTS, 16], tl.float32), K)
    for item in range(tl.program_id(0), batch * parts, tl.num_programs(0)):
        image = item // parts
        image_gates = taps.block_start(gates, image * blocks + block, K) + lane
        for first in range(item % parts * PIXELS, pixels, parts * PIXELS):
            pixel = first + tl.arange(0, PIXELS)
            pointer = upstream + (image * pixels + pixel).to(tl.int64)[None, :] * pitch + output[:, None]
            grads = tl.load(pointer, (pixel < pixels)[None, :] & (output < pitch)[:, None], 0.0)
            patch = taps.tile_patch(x, image, pixel, channel, sizes, SIZE)
            total, level = taps.softmax_terms(patch, table, K)
            new_totals = ()
            for tap in tl.static_range(K):
                values = taps.weighted_tap(patch, total, level, table, image_gates, tap, K)
                new_totals += (dot(grads, operand(values, grads.dtype, PRECISION), totals[tap], PRECISION),)
            totals = new_totals
        # These are running sums over this program's items. `gate_gradient` takes their differences.
        row = tl.cast(item, tl.int64) * tl.num_programs(2) + tl.program_id(2)
        for tap in tl.static_range(K):
            weights = tl.load(projection + tap * 16, (output < outputs)[:, None], 0.0).to(tl.float32)
            running = tl.sum(totals[tap] * weights, 0)
            tl.store(gate_partial + (row * channels + channel) * K + tap, running, channel < channels)
    offsets, mask = project_offsets(output, channel, outputs, channels, groups, K)
    partial += tl.program_id(0).to(tl.int64) * outputs * K * (channels // groups) + offsets
    for tap in tl.static_range(K):
        tl.store(partial + tap * (channels // groups), totals[tap], mask)


@kernel()
def gate_gradient(
    gate_partial, gate_terms, eca, mean_grads, partial, rows, lag, out_height, out_width, channels, span,
    K: tl.constexpr, ROWS: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """What the gate adds to the gradient of each of an image's features, and partial sums of ECA's gradient.

    An image has `rows` running sums, and each includes the one `lag` rows before it.
    """
    image, features = tl.program_id(0).to(tl.int64), channels * K
    feature, exists, own, band = gate_window(eca, features, span, FEATURES)
    earlier = tl.maximum(image * rows - lag, 0)
    earlier_rows = (image * rows + rows - lag - earlier).to(tl.int32)
    grads = column_sums(gate_partial + image * rows * features + feature, exists, rows, features, ROWS)
    grads -= column_sums(gate_partial + earlier * features + feature, exists, earlier_rows, features, ROWS)
    gate_terms += image * 2 * features + feature
    grads *= tl.load(gate_terms + features, exists, 0.0)
    spread = tl.where(exists, tl.sum(band * grads[:, None], 0) / (out_height * out_width), 0.0)
    padded = own & (feature < tl.cdiv(channels, 16) * 16 * K)
    tl.store(mean_grads + gate_offsets(image, feature, channels, K), spread, padded)
    partial += (image * tl.num_programs(1) + tl.program_id(1)) * span
    for tap in range(span):
        other = feature + tap - span // 2
        means = tl.load(gate_terms + tap - span // 2, own & (other >= 0) & (other < features), 0.0)
        tl.store(partial + tap, tl.sum(grads * means))


@kernel("upstream", "projection", "staging")
def tap_gradients(
    x, table, gates, mean_grads, projection, upstream, staging, strips, partial, batch, height, width, out_height,
    out_width, channels, outputs, stride, padding, dilation, phases,
    SIZE: tl.constexpr, SHIFT: tl.constexpr, LINES: tl.constexpr, STEPS: tl.constexpr, COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Partial sums of the table's gradient, and the input's gradient summed along each row of the patch.

    Tensor cores turn STEPS pixels of each line into the gradients of their taps, and hand them to the walking
    threads through this program's own tile of `staging`, which is small enough to stay in the cache.
    """
    K: tl.constexpr = SIZE * SIZE
    SUMS: tl.constexpr = K * K + 2 * K + 1
    sizes = batch, height, width, out_height, channels, stride, padding, dilation, phases
    slot, lane = taps.lanes(LINES)
    block, blocks, lines = tl.program_id(1), tl.num_programs(1), batch * out_height * phases
    channel, pitch, zero = block * 16 + lane, octets(outputs + 7), tl.zeros([LINES * 16], tl.float32)
    table = taps.table_start(table, block, K) + lane
    staging = taps.block_start(staging, tl.program_id(0) * blocks + block, LINES * STEPS * K)
    cell = tl.arange(0, LINES * STEPS)
    hidden_zero = batch // (batch + 1)  # keeps the compiler from giving a thread several channels
    sums = taps.repeated(zero, SUMS)
    for first in range(tl.program_id(0) * LINES, lines, tl.num_programs(0) * LINES):
        line = first + slot
        source, column = taps.line_source(x, line, channel, sizes, SIZE)
        target = taps.line_target(strips, line, channel, source, phases, SIZE)
        terms = taps.block_start(0, tl.minimum(line // phases // out_height, batch - 1) * blocks + block, K) + lane
        patch, grads = taps.slide((), source, column, SIZE, SIZE), taps.repeated(zero, K)
        for begin in range(0, out_width, STEPS * phases):
            tile_line = first + cell // STEPS
            across = begin + cell % STEPS * phases + tile_line % phases
            rows = upstream + (tile_line // phases * out_width + across).to(tl.int64) * pitch
            exists = (tile_line < lines) & (across < out_width)
            tl.debug_barrier()
            for left in range(0, K * 16, COLUMNS):
                entry = left + tl.arange(0, COLUMNS)
                tile = tl.zeros([LINES * STEPS, COLUMNS], tl.float32)
                for top in range(0, outputs, OUTPUTS):
                    output = top + tl.arange(0, OUTPUTS)
                    above = tl.load(rows[:, None] + output[None, :], exists[:, None] & (output < pitch)[None, :], 0.0)
                    matrix = taps.block_start(projection, output * blocks + block, K)[:, None] + entry[None, :]
                    matrix = tl.load(matrix, (output < outputs)[:, None] & (entry < K * 16)[None, :], 0.0)
                    tile = dot(above, matrix, tile, PRECISION)
                tl.store(staging + cell[:, None] * (K * 16) + entry[None, :], tile, (entry < K * 16)[None, :])
            tl.debug_barrier()

            weights = taps.load_rows(table, K * K + 2 * K + 3)
            staged = staging + slot * (STEPS * K * 16) + lane + hidden_zero
            for step in range(begin, tl.minimum(begin + STEPS * phases, out_width), phases):
                live = ((line < lines) & (step + line % phases < out_width)).to(tl.float32)
                column_grads = taps.load_rows(staged, K)
                gate_values, gate_grads = taps.load_rows(gates + terms, K), taps.load_rows(mean_grads + terms, K)
                total = patch[0]
                for j in tl.static_range(1, K):
                    total += patch[j]
                peak = tl.maximum(total * weights[K * K + 2 * K], total * weights[K * K + 2 * K + 1])
                scores, scale = (), zero
                for tap in tl.static_range(K):
                    scores += (tl.exp2(total * weights[K * K + K + tap] - peak),)
                    scale += scores[tap]
                scale = K / scale
                values, slope = taps.filtered(patch, weights, K), weights[K * K + 2 * K + 2]
                filter_sums, shift_sums, pulls, pull, slope_sum = (), (), (), zero, sums[SUMS - 1]
                for tap in tl.static_range(K):
                    grad = column_grads[tap] * gate_values[tap] * (scores[tap] * scale)
                    leak = tl.where(values[tap] > 0, 1.0, slope)
                    pulls += (grad * (values[tap] * leak),)
                    pull += pulls[tap]
                    grad += gate_grads[tap] * live
                    slope_sum += grad * tl.minimum(values[tap], 0.0)
                    grad *= leak
                    shift_sums += (sums[K * K + tap] + grad,)
                    new_grads = ()
                    for j in tl.static_range(K):
                        filter_sums += (sums[tap * K + j] + grad * patch[j],)
                        new_grads += (grads[j] + grad * weights[tap * K + j],)
                    grads = new_grads
                attend_sums, total_grad, new_grads = (), zero, ()
                for tap in tl.static_range(K):
                    logit_grad = pulls[tap] - scores[tap] * (pull * scale * (1.0 / K))
                    attend_sums += (sums[K * K + K + tap] + logit_grad * total,)
                    total_grad += logit_grad * weights[K * K + K + tap]
                for j in tl.static_range(K):
                    new_grads += (grads[j] + total_grad * 0.6931471805599453,)
                sums = filter_sums + shift_sums + attend_sums + (slope_sum,)
                following = taps.slide(patch, source, column + phases * stride, SIZE, SHIFT)
                patch, grads = following, taps.emit(new_grads, target, column, SIZE, SHIFT, False)
                column += phases * stride
                staged += K * 16
        taps.emit(grads, target, column, SIZE, SIZE - SHIFT, False)
    partial = taps.block_start(partial, (tl.program_id(0) * LINES + slot) * blocks + block, SUMS) + lane
    taps.store_rows(partial, sums)


@kernel()
def fold_gradient(
    sums, shared_sums, moments, shared_count, statistics, corrections, slope_grads, expand, gamma, expand_grad,
    attend_grad, gamma_grad, beta_grad, K: tl.constexpr, SIDE: tl.constexpr, NORMED: tl.constexpr,
):  # fmt: skip
    """One channel's parameter gradients, from the table's. Without a norm, `beta_grad` is the shifts'.

    With `moments`, each patch also moved the batch's statistics. That adds an affine function of the patch to its
    gradient, which goes to `corrections` in the table's layout.
    """
    SUMS: tl.constexpr = K * K + 2 * K + 1
    channel, tap = tl.program_id(0), tl.arange(0, SIDE)
    feature, mask = channel * K + tap, tap < K
    square, entry = mask[:, None] & mask[None, :], tap[:, None] * K + tap[None, :]
    start = taps.block_start(0, channel // 16, SUMS) + channel % 16
    filter_grads = tl.load(sums + start + entry * 16, square, 0.0).to(tl.float64)
    shift_grads = tl.load(sums + start + (K * K + tap) * 16, mask, 0.0)
    tl.store(beta_grad + feature, shift_grads, mask)
    tl.store(attend_grad + feature, tl.load(sums + start + (K * K + K + tap) * 16, mask, 0.0) / K, mask)
    tl.store(slope_grads + channel, tl.load(sums + start + (SUMS - 1) * 16))
    if NORMED:
        filters = tl.load(expand + channel * K * K + entry, square, 0.0).to(tl.float32).to(tl.float64)
        mean, inverse = tl.load(statistics + feature * 2, mask, 0.0), tl.load(statistics + feature * 2 + 1, mask, 0.0)
        gain = tl.load(gamma + feature, mask, 0.0).to(tl.float32) * inverse
        gamma_grads = inverse * (tl.sum(filters * filter_grads, 1) - mean * shift_grads)
        tl.store(gamma_grad + feature, gamma_grads.to(tl.float32), mask)
        if moments is not None:
            count = tl.load(shared_count)
            level = tl.load(shared_sums + start + (K * K + tap) * 16, mask, 0.0) / count
            tilt = tl.sum(filters * tl.load(shared_sums + start + entry * 16, square, 0.0), 1) / count
            tilt = inverse * inverse * (tilt - mean * level)
            level -= tilt * mean
            _, patch_sums, crossed = filter_moments(moments, expand, channel, K, SIDE)
            filter_grads -= level[:, None] * patch_sums[None, :] + tilt[:, None] * crossed
            corrections = taps.block_start(corrections, channel // 16, K * K + K) + channel % 16
            offsets = -tl.sum((gain * level)[:, None] * filters, 0)
            tl.store(corrections + (K * K + tap) * 16, offsets.to(tl.float32), mask)
            for j in range(K):
                column = tl.load(expand + feature * K + j, mask, 0.0).to(tl.float32)
                row = -tl.sum((gain * tilt * column)[:, None] * filters, 0)
                tl.store(corrections + (j * K + tap) * 16, row.to(tl.float32), mask)
        filter_grads *= gain[:, None]
    tl.store(expand_grad + channel * K * K + entry, filter_grads.to(tl.float32), square)


@kernel()
def correct_strips(
    x, corrections, strips, batch, height, width, out_height, out_width, channels, stride, padding, dilation, phases,
    SIZE: tl.constexpr, SHIFT: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """Add the gradient that passes through the batch's statistics."""
    K: tl.constexpr = SIZE * SIZE
    sizes = batch, height, width, out_height, channels, stride, padding, dilation, phases
    slot, lane = taps.lanes(LINES)
    line, channel = tl.program_id(0) * LINES + slot, tl.program_id(1) * 16 + lane
    weights = taps.load_rows(taps.block_start(corrections, tl.program_id(1), K * K + K) + lane, K * K + K)
    source, column = taps.line_source(x, line, channel, sizes, SIZE)
    target = taps.line_target(strips, line, channel, source, phases, SIZE)
    patch, grads = taps.slide((), source, column, SIZE, SIZE), taps.repeated(tl.zeros([LINES * 16], tl.float32), K)
    for step in range(0, out_width, phases):
        following = taps.slide(patch, source, column + phases * stride, SIZE, SHIFT)
        live = (step + line % phases < out_width).to(tl.float32)
        values, new_grads = taps.filtered(patch, weights, K), ()
        for j in tl.static_range(K):
            new_grads += (grads[j] + values[j] * live,)
        patch, grads = following, taps.emit(new_grads, target, column, SIZE, SHIFT, True)
        column += phases * stride
    taps.emit(grads, target, column, SIZE, SIZE - SHIFT, True)
