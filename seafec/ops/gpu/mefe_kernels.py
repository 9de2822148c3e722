# mypy: ignore-errors
"""MEFE's kernels. A stream takes every `streams`-th row of a map, which is pooled or has the output's size.

`norm_start` is where a kernel's norm begins in `norms`. The context's last norm lies just before the output's.
"""

import triton.language as tl

from seafec.ops.gpu.launch import at, kernel, lanes, load, store_sums
from seafec.ops.gpu.norms import add_moment, load_norm, normalize, through_statistics
from seafec.ops.gpu.scales import (
    blur_share,
    cell_bounds,
    hat,
    load_window,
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
    source, partial, streams, rows, batch, out_height, out_width, each, pitch,
    POOLED: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    stream, column, live, _, scale = scale_lanes(
        streams, pitch, each, (batch, out_height, out_width), SCALES, GRID, LANES
    )
    first, count = (scale[0], batch * scale[1] * scale[2]) if POOLED else (0, rows)
    zero = tl.zeros([LANES], tl.float32)
    moments = zero, zero, zero
    for start in tl.range(0, rows, streams, loop_unroll_factor=4):
        valid = live & (start + stream < count)
        moments = add_moment(moments, load(source + at(first + start + stream, pitch, column), valid), valid)
    store_sums(partial, moments, stream, 3, pitch, column, live)


@kernel
def depthwise(
    source, target, weight, norms, norm_start, streams, rows, batch, out_height, out_width, each, pitch,
    POOLED: tl.constexpr, NINE: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A 3x3 convolution: of a pooled map after its norm and ReLU, or of the edges."""
    sizes = batch, out_height, out_width
    stream, column, live, channel, scale = scale_lanes(streams, pitch, each, sizes, SCALES, GRID, LANES)
    first, high, wide = (scale[0], scale[1], scale[2]) if POOLED else (0, out_height, out_width)
    weights, norm = (
        [tl.load(weight + channel * 9 + tap) for tap in tl.tuple(NINE)],
        load_norm(norms, norm_start + channel),
    )
    for start in range(0, rows, streams):
        row = start + stream
        valid, total = live & (row < batch * high * wide), tl.zeros([LANES], tl.float32)
        values, masks = load_window(source + column, first, row, valid, high, wide, pitch, 1)
        for tap in tl.static_range(9):
            value = tl.where(masks[tap], relu(normalize(values[tap], norm)), 0.0) if POOLED else values[tap]
            total += weights[tap] * value
        tl.store(target + at(first + row, pitch, column), total, valid)


@kernel
def find_edges(
    context, target, norms, norm_start, streams, rows, batch, out_height, out_width, each, pitch,
    CELLS: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Straight from the cells: features rounded to 16 bits would lose most of their small differences."""
    sizes = batch, out_height, out_width
    stream, column, live, channel, scale = scale_lanes(streams, pitch, each, sizes, SCALES, GRID, LANES)
    norm = load_norm(norms, norm_start + channel)
    for start in range(0, rows, streams):
        row = start + stream
        valid = live & (row < rows)
        edges = upsample(context + column, norm, row, valid, scale, sizes, pitch, CELLS, GRID, True)
        tl.store(target + at(row, pitch, column), edges, valid)


@kernel
def enhance(
    context, mixed, target, upstream, partial, norms, norm_start, streams, rows, batch, out_height, out_width, each,
    pitch, first_row, depth, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """`features + sigmoid(norm(mixed))`. With `upstream`, also the gradients of beta, gamma and log(MEFE's weight)."""
    sizes = batch, out_height, out_width
    stream, column, live, channel, scale = scale_lanes(streams, pitch, each, sizes, SCALES, GRID, LANES)
    context_norm = load_norm(norms, norm_start - each * len(SCALES) + channel)
    norm, zero = load_norm(norms, norm_start + channel), tl.zeros([LANES], tl.float32)
    betas, gammas, logs = zero, zero, zero
    for start in range(0, rows, streams):
        row = start + stream
        valid, place = live & (row < rows), at(row, pitch, column)
        value = load(mixed + place, valid)
        gate = tl.sigmoid(normalize(value, norm))
        pixel = first_row + row
        enhanced = gate + upsample(
            context + column, context_norm, pixel, valid, scale, sizes, pitch, (0, 1), GRID, False
        )
        if upstream is not None:
            incoming = load(upstream + place, valid)
            grad = incoming * gate * (1 - gate)
            betas, gammas, logs = betas + grad, gammas + grad * (value - norm[0]), logs + incoming * enhanced
        tl.store(target + at(row, depth, column), enhanced, valid)
    if upstream is not None:
        store_sums(partial, (betas, gammas * norm[3], logs), stream, 3, pitch, column, live)


@kernel
def norm_gradient(
    upstream, source, target, sums, norms, norm_start, streams, rows, batch, out_height, out_width, each, pitch,
    POOLED: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The gradient of a norm's input: zero in padding and in other scales' rows. The last includes the sigmoid."""
    sizes = batch, out_height, out_width
    stream, column, live, channel, scale = scale_lanes(streams, pitch, each, sizes, SCALES, GRID, LANES)
    first, count = (scale[0], batch * scale[1] * scale[2]) if POOLED else (0, rows)
    norm = load_norm(norms, norm_start + channel)
    offset, slope = through_statistics(norm, tl.load(sums + channel), tl.load(sums + pitch + channel))
    for start in range(0, rows, streams):
        row = start + stream
        own, place = live & (column == channel) & (row >= first) & (row < first + count), at(row, pitch, column)
        value, grad = load(source + place, own), load(upstream + place, own)
        if not POOLED:
            gate = tl.sigmoid(normalize(value, norm))
            grad *= gate * (1 - gate)
        grad = (grad - offset - slope * (value - norm[0])) * norm[1]
        tl.store(target + place, tl.where(own, grad, 0.0), live & (row < rows))


@kernel
def edge_gradients(
    upstream, feature_grads, context, edge, partial, norms, norm_start, streams, rows, batch, out_height, out_width,
    each, pitch, NINE: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Back through the edges' convolution and the blur: adds to `feature_grads`, and sums the filter's gradient."""
    sizes = batch, out_height, out_width
    stream, column, live, channel, scale = scale_lanes(streams, pitch, each, sizes, SCALES, GRID, LANES)
    weights, norm = (
        [tl.load(edge + channel * 9 + tap) for tap in tl.tuple(NINE)],
        load_norm(norms, norm_start + channel),
    )
    sums = [tl.zeros([LANES], tl.float32) for _ in tl.tuple(NINE)]
    for start in range(0, rows, streams):
        row = start + stream
        valid, pointers = live & (row < rows), feature_grads + at(row, pitch, column)
        window, total = (
            load_window(upstream + column, 0, row, valid, out_height, out_width, pitch, 2)[0],
            load(pointers, valid),
        )
        feature = upsample(context + column, norm, row, valid, scale, sizes, pitch, (0, 1), GRID, False)
        downs = [blur_share(row // out_width % out_height + offset, out_height) for offset in (-1, 0, 1)]
        acrosses = [blur_share(row % out_width + offset, out_width) for offset in (-1, 0, 1)]
        shares, new_sums = [downs[near // 3] * acrosses[near % 3] for near in tl.tuple(NINE)], []
        for tap in tl.static_range(9):
            # What this pixel's feature receives through one tap: as its own edge, less its share in nine blurs.
            grad = window[18 - tap // 3 * 5 - tap % 3]
            for near in tl.static_range(9):
                grad -= shares[near] * window[12 + (near // 3 - tap // 3) * 5 + near % 3 - tap % 3]
            total += weights[tap] * grad
            new_sums += [sums[tap] + feature * grad]
        sums = new_sums
        tl.store(pointers, total, valid)
    store_sums(partial + 2 * pitch, sums, stream, 11, pitch, column, live)


@kernel
def upsample_gradient(
    upstream, context, target, partial, norms, norm_start, streams, batch, out_height, out_width, each, pitch,
    SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each cell gathers from the pixels that read it, back through the ReLU. Sums beta's and gamma's gradients."""
    stream, column, live = lanes(streams, each, LANES)
    column += tl.program_id(1) * each
    first, high, wide, size = scale_at(tl.program_id(1), batch, out_height, out_width, SCALES, GRID)
    norm, betas, gammas = (
        load_norm(norms, norm_start + column),
        tl.zeros([LANES], tl.float32),
        tl.zeros([LANES], tl.float32),
    )
    # Along each side, so many cells span so many pixels. A pixel reads the cells whose centres are within one cell.
    cells, tall, broad = (size, out_height, out_width) if GRID else (1, size, size)
    for start in range(0, batch * high * wide, streams):
        row = start + stream
        valid, total = live & (row < batch * high * wide), tl.zeros([LANES], tl.float32)
        cell_y, cell_x = row // wide % high, row % wide
        top = tl.maximum((2 * cell_y - 1) * tall + cells, 0) // (2 * cells)
        left = tl.maximum((2 * cell_x - 1) * broad + cells, 0) // (2 * cells)
        for down in range(tl.cdiv(2 * tall, cells)):
            line, line_sum = (row // (high * wide) * out_height + top + down) * out_width, tl.zeros([LANES], tl.float32)
            for across in tl.range(tl.cdiv(2 * broad, cells), loop_unroll_factor=4):
                inside = valid & (top + down < out_height) & (left + across < out_width)
                weight = hat(source_of(left + across, out_width, wide, size, GRID), cell_x)
                line_sum += weight * load(upstream + at(line + left + across, pitch, column), inside)
            total += hat(source_of(top + down, out_height, high, size, GRID), cell_y) * line_sum
        value = load(context + at(first + row, pitch, column), valid)
        grad = tl.where(normalize(value, norm) <= 0, 0.0, total)
        betas, gammas = betas + grad, gammas + grad * (value - norm[0])
        tl.store(target + at(first + row, pitch, column), grad, valid)
    store_sums(partial, (betas, gammas * norm[3]), stream, 11, pitch, column, live)


@kernel
def spread_gradients(
    upstream, reduced, target, spread, partial, norms, norm_start, streams, rows, batch, out_height, out_width, each,
    pitch, NINE: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Back through the pooled map's 3x3 convolution and ReLU. Sums beta's, gamma's and the filter's gradients."""
    sizes = batch, out_height, out_width
    stream, column, live, channel, scale = scale_lanes(streams, pitch, each, sizes, SCALES, GRID, LANES)
    first, high, wide, _ = scale
    weights, norm = (
        [tl.load(spread + channel * 9 + tap) for tap in tl.tuple(NINE)],
        load_norm(norms, norm_start + channel),
    )
    sums = [tl.zeros([LANES], tl.float32) for _ in tl.tuple(NINE)]
    betas, gammas = sums[0], sums[0]
    for start in range(0, rows, streams):
        row = start + stream
        valid, place = live & (row < batch * high * wide), at(first + row, pitch, column)
        window = load_window(upstream + column, first, row, valid, high, wide, pitch, 1)[0]
        value, grad = load(reduced + place, valid), tl.zeros([LANES], tl.float32)
        active = relu(normalize(value, norm))
        for tap in tl.static_range(9):
            grad += weights[tap] * window[8 - tap]
        sums, grad = [sums[tap] + active * window[8 - tap] for tap in tl.tuple(NINE)], tl.where(active <= 0, 0.0, grad)
        betas, gammas = betas + grad, gammas + grad * (value - norm[0])
        tl.store(target + place, grad, valid)
    store_sums(partial, [betas, gammas * norm[3]] + sums, stream, 11, pitch, column, live)  # noqa: RUF005
