# mypy: ignore-errors
"""SCARF's forward kernels, up to the channel gate. `taps` explains the table and the lines."""

import triton
import triton.language as tl

from seafec.ops.gpu import taps
from seafec.ops.gpu.common import branch_weights, column_sums, operand
from seafec.ops.gpu.plan import kernel


@kernel()
def patch_moments(
    x, partial, batch, height, width, out_height, out_width, channels, stride, padding, dilation, phases,
    SIZE: tl.constexpr, SHIFT: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """Float64 sums of the products of (patch, 1) with itself, which give any filter's batch statistics."""
    K: tl.constexpr = SIZE * SIZE
    PAIRS: tl.constexpr = K * (K + 1) // 2
    sizes = batch, height, width, out_height, channels, stride, padding, dilation, phases
    slot, lane = taps.lanes(LINES)
    block, lines = tl.program_id(1), batch * out_height * phases
    channel, count = block * 16 + lane, tl.zeros([LINES * 16], tl.float32)
    # Float32 sums keep their precision around one of the channel's values, whatever its mean.
    source, _ = taps.line_source(x, slot * 0 + out_height // 2 * phases, channel, sizes, SIZE)
    pivot = taps.slide((), source, slot * 0 + width // 2, SIZE, SIZE)[K // 2 - SIZE // 2]
    sums, products = taps.repeated(count, K), taps.repeated(count, PAIRS)
    for first in range(tl.program_id(0) * LINES, lines, tl.num_programs(0) * LINES):
        line = first + slot
        source, column = taps.line_source(x, line, channel, sizes, SIZE)
        patch = taps.slide((), source, column, SIZE, SIZE)
        for step in range(0, out_width, phases):
            column += phases * stride
            following = taps.slide(patch, source, column, SIZE, SHIFT)
            live = ((line < lines) & (step + line % phases < out_width)).to(tl.float32)
            centred, new_sums, new_products = (), (), ()
            for j in tl.static_range(K):
                centred += (patch[j] * live - pivot * live,)
                new_sums += (sums[j] + centred[j],)
                for i in tl.static_range(j + 1):
                    new_products += (products[j * (j + 1) // 2 + i] + centred[i] * centred[j],)
            patch, sums, products, count = following, new_sums, new_products, count + live
    row = tl.program_id(0) * LINES + slot
    partial = taps.block_start(partial, row * tl.num_programs(1) + block, PAIRS + K + 1) + lane
    centre, total = pivot.to(tl.float64), count.to(tl.float64)
    raw_sums, raw_products = (), ()
    for j in tl.static_range(K):
        raw_sums += (sums[j].to(tl.float64) + total * centre,)
        for i in tl.static_range(j + 1):
            raw_products += (products[j * (j + 1) // 2 + i].to(tl.float64) + centre * (raw_sums[j] + sums[i]),)
    taps.store_rows(partial, raw_products + raw_sums + (total,))


@triton.jit
def filter_moments(moments, expand, channel, K: tl.constexpr, SIDE: tl.constexpr):
    """A channel's count, its patch sums (j), and the sums of each tap's raw output times the patch (tap, j)."""
    PAIRS: tl.constexpr = K * (K + 1) // 2
    moments = taps.block_start(moments, channel // 16, PAIRS + K + 1) + channel % 16
    index = tl.arange(0, SIDE)
    crossed = tl.zeros([SIDE, SIDE], tl.float64)
    for i in tl.static_range(K):
        low, high = tl.minimum(index, i), tl.maximum(index, i)
        products = tl.load(moments + (high * (high + 1) // 2 + low) * 16, index < K, 0.0)
        weights = tl.load(expand + (channel * K + index) * K + i, index < K, 0.0).to(tl.float32)
        crossed += weights.to(tl.float64)[:, None] * products[None, :]
    return tl.load(moments + (PAIRS + K) * 16), tl.load(moments + (PAIRS + index) * 16, index < K, 0.0), crossed


@kernel()
def fold(
    table, statistics, batch_statistics, moments, expand, attend, slope, shift, gamma, beta, running_mean, running_var,
    channels, norm_width, scarf_eps, K: tl.constexpr, SIDE: tl.constexpr, NORMED: tl.constexpr,
):  # fmt: skip
    """One channel's column of the table. With `moments`, the norm uses the batch's statistics."""
    slot = tl.program_id(0)
    # The slots that pad the last block repeat a channel, and meet zeros in the projection.
    channel, tap = tl.minimum(slot, channels - 1), tl.arange(0, SIDE)
    feature, mask = channel * K + tap, tap < K
    square = mask[:, None] & mask[None, :]
    filters = tl.load(expand + feature[:, None] * K + tap[None, :], square, 0.0).to(tl.float32)
    leak = tl.load(slope).to(tl.float32)
    if NORMED:
        if moments is not None:
            count, sums, crossed = filter_moments(moments, expand, channel, K, SIDE)
            mean = tl.sum(filters.to(tl.float64) * sums[None, :], 1) / count
            variance = tl.sum(filters.to(tl.float64) * crossed, 1) / count - mean * mean
            variance = tl.where(variance < 0, 0.0, variance)
            tl.store(batch_statistics + feature, mean.to(tl.float32), mask)
            tl.store(batch_statistics + norm_width + feature, (variance * count / (count - 1)).to(tl.float32), mask)
        else:
            mean = tl.load(running_mean + feature, mask, 0.0).to(tl.float32).to(tl.float64)
            variance = tl.load(running_var + feature, mask, 1.0).to(tl.float32).to(tl.float64)
        inverse = 1 / tl.sqrt(variance + scarf_eps)
        tl.store(statistics + feature * 2, mean, mask)
        tl.store(statistics + feature * 2 + 1, inverse, mask)
        gain = tl.load(gamma + feature, mask, 0.0).to(tl.float32) * inverse.to(tl.float32)
        shifts = tl.load(beta + feature, mask, 0.0).to(tl.float32) - gain * mean.to(tl.float32)
        filters *= gain[:, None]
    else:
        filters, leak = filters + (tap[:, None] == tap[None, :]).to(tl.float32), leak + 1
        shifts = tl.load(shift + feature, mask, 0.0).to(tl.float32)
    logits = tl.load(attend + channel * K + tl.minimum(tap, K - 1)).to(tl.float32) * (1.4426950408889634 / K)
    table = taps.table_start(table, slot // 16, K) + slot % 16
    tl.store(table + (tap[:, None] * K + tap[None, :]) * 16, filters, square)
    tl.store(table + (K * K + tap) * 16, shifts, mask)
    tl.store(table + (K * K + K + tap) * 16, logits, mask)
    tl.store(table + (K * K + 2 * K) * 16, tl.max(logits))
    tl.store(table + (K * K + 2 * K + 1) * 16, tl.min(logits))
    tl.store(table + (K * K + 2 * K + 2) * 16, leak)


@triton.jit
def project_offsets(output, channel, outputs, channels, groups, K: tl.constexpr):
    """Where tap 0 of an (output, channel) tile lies in the layer's grouped weight, and which entries exist."""
    each = channels // groups
    offsets = output[:, None].to(tl.int64) * (K * each) + (channel % each)[None, :]
    same = (output // (outputs // groups))[:, None] == (channel // each)[None, :]
    return offsets, same & (output < outputs)[:, None] & (channel < channels)[None, :]


@kernel()
def pad_projection(
    projection, project, outputs, channels, groups, K: tl.constexpr, OUTPUTS: tl.constexpr, PRECISION: tl.constexpr
):
    """The projection as a dense (outputs, blocks, K, 16) matrix in the dtype of the products."""
    block, output, lane = tl.program_id(1), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, 16)
    offsets, mask = project_offsets(output, block * 16 + lane, outputs, channels, groups, K)
    target = taps.block_start(projection, output * tl.num_programs(1) + block, K)[:, None] + lane[None, :]
    for tap in tl.static_range(K):
        weights = tl.load(project + offsets + tap * (channels // groups), mask, 0.0).to(tl.float32)
        weights = operand(weights, projection.dtype.element_ty, PRECISION)
        tl.store(target + tap * 16, weights, (output < outputs)[:, None])


@kernel()
def feature_sums(
    x, table, partial, batch, height, width, out_height, out_width, channels, stride, padding, dilation, phases,
    SIZE: tl.constexpr, SHIFT: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """Each line's sums of the features, as (lines, channels, K)."""
    K: tl.constexpr = SIZE * SIZE
    sizes = batch, height, width, out_height, channels, stride, padding, dilation, phases
    slot, lane = taps.lanes(LINES)
    line, channel = tl.program_id(0) * LINES + slot, tl.program_id(1) * 16 + lane
    table = taps.table_start(table, tl.program_id(1), K) + lane
    weights, slope = taps.load_rows(table, K * K + K), tl.load(table + (K * K + 2 * K + 2) * 16)
    source, column = taps.line_source(x, line, channel, sizes, SIZE)
    patch = taps.slide((), source, column, SIZE, SIZE)
    sums = taps.repeated(tl.zeros([LINES * 16], tl.float32), K)
    for step in range(0, out_width, phases):
        column += phases * stride
        following = taps.slide(patch, source, column, SIZE, SHIFT)
        live = (step + line % phases < out_width).to(tl.float32)
        values, new_sums = taps.filtered(patch, weights, K), ()
        for tap in tl.static_range(K):
            new_sums += (sums[tap] + values[tap] * tl.where(values[tap] > 0, live, live * slope),)
        patch, sums = following, new_sums
    partial += (line.to(tl.int64) * channels + channel) * K
    for tap in tl.static_range(K):
        tl.store(partial + tap, sums[tap], (line < batch * out_height * phases) & (channel < channels))


@triton.jit
def gate_window(eca, features, span, FEATURES: tl.constexpr):
    """This program's features with a halo, which of them exist, which are its own, and ECA's (out, in) matrix."""
    index, half = tl.arange(0, FEATURES), span // 2
    feature = tl.program_id(1) * (FEATURES - 2 * half) - half + index
    tap = index[None, :] - index[:, None] + half
    band = tl.load(eca + tap, (tap >= 0) & (tap < span), 0.0).to(tl.float32)
    return feature, (feature >= 0) & (feature < features), (index >= half) & (index < FEATURES - half), band


@triton.jit
def gate_offsets(image, feature, channels, K: tl.constexpr):
    """Where features, counted as (channel, tap), lie in an (images, blocks, K, 16) buffer."""
    channel = feature // K
    return ((image.to(tl.int64) * tl.cdiv(channels, 16) + channel // 16) * K + feature % K) * 16 + channel % 16


@kernel()
def gate(
    partial, gates, gate_terms, eca, logit, start, rows, out_height, out_width, channels, span,
    K: tl.constexpr, NORMED: tl.constexpr, ROWS: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """One image's channel gates times SCARF's weight. `gate_terms` keeps the means and one minus the sigmoids."""
    image, features = tl.program_id(0).to(tl.int64), channels * K
    feature, exists, own, band = gate_window(eca, features, span, FEATURES)
    means = column_sums(partial + image * rows * features + feature, exists, rows, features, ROWS)
    means /= out_height * out_width
    logits = tl.sum(band * means[None, :], 1)
    weight = 2 * branch_weights(logit, start, NORMED)[0]
    padded = own & (feature < tl.cdiv(channels, 16) * 16 * K)
    tl.store(gates + gate_offsets(image, feature, channels, K), weight * tl.sigmoid(logits), padded)
    gate_terms += image * 2 * features + feature
    tl.store(gate_terms, means, own & exists)
    tl.store(gate_terms + features, tl.sigmoid(-logits), own & exists)
