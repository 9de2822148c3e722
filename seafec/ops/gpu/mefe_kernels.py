# mypy: ignore-errors
"""MEFE's kernels. A stream takes every `streams`-th row of a map, which is pooled or has the output's size.

`norm` is the table of a kernel's norm, and `weight` has a row for each tap of its filter. Both are zero in padding.
"""

import triton
import triton.language as tl

from seafec.ops.gpu.launch import at, eights, kernel, lanes, load, store_sums
from seafec.ops.gpu.norms import add_moment, load_norm, normalize, through_statistics
from seafec.ops.gpu.scales import (
    blur_share,
    cell_bounds,
    hat,
    load_window,
    quad_lanes,
    relu,
    scale_at,
    scale_lanes,
    source_of,
    upsample,
)


@kernel
def pool(
    x, pooled, streams, batch, channels, height, width, out_height, out_width, stride, margin,
    SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    stream, channel, live = lanes(streams, channels, LANES)
    first, high, wide, size = scale_at(tl.program_id(1), batch, out_height, out_width, SCALES, GRID)
    tall, broad = height + 2 * margin, width + 2 * margin
    for start in range(0, batch * high * wide, streams):
        row = start + stream
        valid, total = live & (row < batch * high * wide), tl.zeros([LANES], tl.float32)
        top, bottom = cell_bounds(row // wide % high, tall, size, stride, GRID)
        left, right = cell_bounds(row % wide, broad, size, stride, GRID)
        for down in range(tl.cdiv(tall, size) + 1 if GRID else tl.minimum(size * stride, tall)):
            y, line_sum = top + down - margin, tl.zeros([LANES], tl.float32)
            line = (row // (high * wide) * height + y) * width - margin
            inside = valid & (top + down < bottom) & (y >= 0) & (y < height)
            for across in tl.range(tl.cdiv(broad, size) + 1 if GRID else size * stride, loop_unroll_factor=4):
                column = left + across
                mask = inside & (column < right) & (column >= margin) & (column < width + margin)
                line_sum += load(x + at(line + column, channels, channel), mask)
            total += line_sum
        tl.store(pooled + at(first + row, channels, channel), total / ((bottom - top) * (right - left)), valid)


@kernel
def map_moments(
    source, partial, streams, rows, batch, out_height, out_width, pitch,
    POOLED: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    sizes, pitch = (batch, out_height, out_width), eights(pitch)
    stream, column, live, scale = scale_lanes(streams, pitch, sizes, SCALES, GRID, LANES)
    first, own_rows = (scale[0], batch * scale[1] * scale[2]) if POOLED else (0, rows)
    count, zero = tl.zeros([LANES, 1], tl.float32), tl.zeros([LANES, 4], tl.float32)
    moments = zero, zero
    for start in tl.range(0, rows, streams, loop_unroll_factor=4):
        valid = live & (start + stream < own_rows)
        count += tl.where(valid, 1.0, 0.0)
        moments = add_moment(moments, load(source + at(first + start + stream, pitch, column), valid), count, valid)
    store_sums(partial, (count + zero, moments[0], moments[1]), stream, 3, pitch, column, live)


@kernel
def depthwise(
    source, target, weight, norm, streams, rows, batch, out_height, out_width, pitch,
    POOLED: tl.constexpr, NINE: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A 3x3 convolution: of a pooled map after its norm and ReLU, or of the edges."""
    sizes, pitch = (batch, out_height, out_width), eights(pitch)
    stream, column, live, scale = scale_lanes(streams, pitch, sizes, SCALES, GRID, LANES)
    first, high, wide = (scale[0], scale[1], scale[2]) if POOLED else (0, out_height, out_width)
    weights, terms = [tl.load(weight + tap * pitch + column) for tap in tl.tuple(NINE)], load_norm(norm, pitch, column)
    for start in range(0, rows, streams):
        row = start + stream
        valid, total = live & (row < batch * high * wide), tl.zeros([LANES, 4], tl.float32)
        values, masks = load_window(source + column, first, row, valid, high, wide, pitch, 1)
        for tap in tl.static_range(9):
            value = tl.where(masks[tap], relu(normalize(values[tap], terms)), 0.0) if POOLED else values[tap]
            total += weights[tap] * value
        tl.store(target + at(first + row, pitch, column), total, valid)


@kernel
def find_edges(
    context, target, norm, streams, rows, batch, out_height, out_width, pitch,
    CELLS: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Straight from the cells: features rounded to 16 bits would lose most of their small differences."""
    sizes, pitch = (batch, out_height, out_width), eights(pitch)
    stream, column, live, scale = scale_lanes(streams, pitch, sizes, SCALES, GRID, LANES)
    terms = load_norm(norm, pitch, column)
    for start in range(0, rows, streams):
        row = start + stream
        valid = live & (row < rows)
        edges = upsample(context + column, terms, row, valid, scale, sizes, pitch, CELLS, GRID, True)
        tl.store(target + at(row, pitch, column), edges, valid)


@kernel
def enhance(
    context, source, target, upstream, partial, norm, context_norm, streams, rows, batch, out_height, out_width, pitch,
    first_row, depth, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """`features + sigmoid(norm(source))`. With `upstream`, also the gradients of beta, gamma and log(MEFE's weight)."""
    sizes, pitch = (batch, out_height, out_width), eights(pitch)
    stream, column, live, scale = scale_lanes(streams, pitch, sizes, SCALES, GRID, LANES)
    terms, context_terms = load_norm(norm, pitch, column), load_norm(context_norm, pitch, column)
    betas = tl.zeros([LANES, 4], tl.float32)
    gammas, logs = betas, betas
    for start in range(0, rows, streams):
        row = start + stream
        valid, place = live & (row < rows), at(row, pitch, column)
        value = load(source + place, valid)
        gate, pixel = tl.sigmoid(normalize(value, terms)), first_row + row
        feature = upsample(context + column, context_terms, pixel, valid, scale, sizes, pitch, (0, 1), GRID, False)
        if upstream is not None:
            incoming = load(upstream + place, valid)
            grad = incoming * gate * (1 - gate)
            betas, gammas, logs = betas + grad, gammas + grad * (value - terms[0]), logs + incoming * (gate + feature)
        tl.store(target + at(row, eights(depth), column), gate + feature, valid)
    if upstream is not None:
        store_sums(partial, (betas, gammas * terms[3], logs), stream, 3, pitch, column, live)


@kernel
def norm_gradient(
    upstream, source, target, sums, norm, streams, rows, batch, out_height, out_width, pitch,
    POOLED: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The gradient of a norm's input, which is zero in other scales' rows. The last includes the sigmoid."""
    sizes, pitch = (batch, out_height, out_width), eights(pitch)
    stream, column, live, scale = scale_lanes(streams, pitch, sizes, SCALES, GRID, LANES)
    first, count = (scale[0], batch * scale[1] * scale[2]) if POOLED else (0, rows)
    terms = load_norm(norm, pitch, column)
    offset, slope = through_statistics(terms, tl.load(sums + column), tl.load(sums + pitch + column))
    for start in range(0, rows, streams):
        row = start + stream
        own, place = live & (row >= first) & (row < first + count), at(row, pitch, column)
        value, grad = load(source + place, own), load(upstream + place, own)
        if not POOLED:
            gate = tl.sigmoid(normalize(value, terms))
            grad *= gate * (1 - gate)
        grad = (grad - offset - slope * (value - terms[0])) * terms[1]
        tl.store(target + place, tl.where(own, grad, 0.0), live & (row < rows))


@triton.jit
def blurred(values, shares, first: tl.constexpr, step: tl.constexpr):
    return shares[0] * values[first] + shares[1] * values[first + step] + shares[2] * values[first + 2 * step]


@kernel
def edge_gradients(
    upstream, target, context, weight, partial, norm, streams, rows, batch, out_height, out_width, pitch,
    NINE: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Back through the edges' convolution and the blur: adds to the features' gradient, and sums the filter's."""
    sizes, pitch = (batch, out_height, out_width), eights(pitch)
    stream, column, live, scale = scale_lanes(streams, pitch, sizes, SCALES, GRID, LANES)
    weights, terms = [tl.load(weight + tap * pitch + column) for tap in tl.tuple(NINE)], load_norm(norm, pitch, column)
    sums = [tl.zeros([LANES, 4], tl.float32) for _ in tl.tuple(NINE)]
    for start in range(0, rows, streams):
        row = start + stream
        valid, pointers = live & (row < rows), target + at(row, pitch, column)
        feature = upsample(context + column, terms, row, valid, scale, sizes, pitch, (0, 1), GRID, False)
        window = load_window(upstream + column, 0, row, valid, out_height, out_width, pitch, 2)[0]
        downs = [blur_share(row // out_width % out_height + offset, out_height) for offset in (-1, 0, 1)]
        acrosses = [blur_share(row % out_width + offset, out_width) for offset in (-1, 0, 1)]
        along, total, new_sums = [], load(pointers, valid), []
        for place in tl.static_range(15):
            along += [blurred(window, acrosses, place // 3 * 5 + place % 3, 1)]
        for tap in tl.static_range(9):
            # What this pixel's feature receives through one tap: as its own edge, less its share in nine blurs.
            grad = window[18 - tap // 3 * 5 - tap % 3] - blurred(along, downs, 8 - tap, 3)
            total += weights[tap] * grad
            new_sums += [sums[tap] + feature * grad]
        sums = new_sums
        tl.store(pointers, total, valid)
    store_sums(partial + 2 * pitch, sums, stream, 11, pitch, column, live)


@kernel
def upsample_gradient(
    upstream, context, target, partial, norm, streams, batch, out_height, out_width, pitch, share,
    SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each cell gathers from the pixels that read it, back through the ReLU. Sums beta's and gamma's gradients."""
    stream, column, live, _ = quad_lanes(streams, share, LANES)
    column, pitch = column + tl.program_id(1) * eights(share), eights(pitch)
    first, high, wide, size = scale_at(tl.program_id(1), batch, out_height, out_width, SCALES, GRID)
    terms, zero = load_norm(norm, pitch, column), tl.zeros([LANES, 4], tl.float32)
    betas, gammas = zero, zero
    # Along each side, so many cells span so many pixels. A pixel reads the cells whose centres are within one cell.
    cells, tall, broad = (size, out_height, out_width) if GRID else (1, size, size)
    for start in range(0, batch * high * wide, streams):
        row = start + stream
        valid, total = live & (row < batch * high * wide), zero
        cell_y, cell_x = row // wide % high, row % wide
        top = tl.maximum((2 * cell_y - 1) * tall + cells, 0) // (2 * cells)
        left = tl.maximum((2 * cell_x - 1) * broad + cells, 0) // (2 * cells)
        for down in range(tl.minimum(tl.cdiv(2 * tall, cells), out_height)):
            line, line_sum = (row // (high * wide) * out_height + top + down) * out_width, zero
            for across in tl.range(tl.minimum(tl.cdiv(2 * broad, cells), out_width), loop_unroll_factor=4):
                inside = valid & (top + down < out_height) & (left + across < out_width)
                weight = hat(source_of(left + across, out_width, wide, size, GRID), cell_x)
                line_sum += weight * load(upstream + at(line + left + across, pitch, column), inside)
            total += hat(source_of(top + down, out_height, high, size, GRID), cell_y) * line_sum
        value = load(context + at(first + row, pitch, column), valid)
        grad = tl.where(normalize(value, terms) <= 0, 0.0, total)
        betas, gammas = betas + grad, gammas + grad * (value - terms[0])
        tl.store(target + at(first + row, pitch, column), grad, valid)
    store_sums(partial, (betas, gammas * terms[3]), stream, 11, pitch, column, live)


@kernel
def spread_gradients(
    upstream, source, target, weight, partial, norm, streams, rows, batch, out_height, out_width, pitch,
    NINE: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Back through the pooled map's 3x3 convolution and ReLU. Sums beta's, gamma's and the filter's gradients."""
    sizes, pitch = (batch, out_height, out_width), eights(pitch)
    stream, column, live, scale = scale_lanes(streams, pitch, sizes, SCALES, GRID, LANES)
    first, high, wide, _ = scale
    weights, terms = [tl.load(weight + tap * pitch + column) for tap in tl.tuple(NINE)], load_norm(norm, pitch, column)
    zero = tl.zeros([LANES, 4], tl.float32)
    sums, betas, gammas = [zero for _ in tl.tuple(NINE)], zero, zero
    for start in range(0, rows, streams):
        row = start + stream
        valid, place = live & (row < batch * high * wide), at(first + row, pitch, column)
        window = load_window(upstream + column, first, row, valid, high, wide, pitch, 1)[0]
        value, grad = load(source + place, valid), zero
        active = relu(normalize(value, terms))
        for tap in tl.static_range(9):
            grad += weights[tap] * window[8 - tap]
        sums, grad = [sums[tap] + active * window[8 - tap] for tap in tl.tuple(NINE)], tl.where(active <= 0, 0.0, grad)
        betas, gammas = betas + grad, gammas + grad * (value - terms[0])
        tl.store(target + place, grad, valid)
    store_sums(partial, [betas, gammas * terms[3]] + sums, stream, 11, pitch, column, live)  # noqa: RUF005
