# mypy: ignore-errors
"""MEFE's spatial kernels, each beside its transpose. `segments` explains the maps and the grids."""

import triton.language as tl

from seafec.ops.gpu import segments
from seafec.ops.gpu.plan import kernel
from seafec.ops.gpu.segments import load, store


@kernel("x", "pooled")
def pool(
    x, pooled, batch, height, width, out_height, out_width, channels, stride, margin,
    SCALES: tl.constexpr, GRID: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Every scale's averages of the input, which is padded with zeros, or cropped, by `margin`."""
    first, high, wide, scale = segments.segment(tl.program_id(2), batch, out_height, out_width, SCALES, GRID, False)
    channel, pitch = segments.channel_block(channels, CHANNELS)
    for begin in range(tl.program_id(0) * ROWS, batch * high * wide, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        top, bottom = segments.pool_range(row // wide % high, high, height + 2 * margin, scale * stride, GRID)
        left, right = segments.pool_range(row % wide, wide, width + 2 * margin, scale * stride, GRID)
        area, exists = (bottom - top) * (right - left), row < batch * high * wide
        top, bottom = tl.maximum(top - margin, 0), tl.minimum(bottom - margin, height)
        left, right = tl.maximum(left - margin, 0), tl.minimum(right - margin, width)
        corner = x + segments.offsets(0, (row // (high * wide) * height + top) * width + left, channel, pitch)
        total, widest = tl.zeros([ROWS, CHANNELS], tl.float32), tl.max(right - left)
        for down in range(tl.max(bottom - top)):
            for across in range(0, widest, 8):
                for step in tl.static_range(8):
                    inside = exists & (top + down < bottom) & (left + across + step < right)
                    pointer = corner + (down * width + across + step).to(tl.int64) * pitch
                    total += load(pointer, inside, channel < pitch)
        target = pooled + segments.offsets(first, row, channel, pitch)
        store(target, total * (1.0 / area)[:, None], exists, channel < pitch)


@kernel("source", "affine", "target")
def depthwise(
    source, affine, weights, target, partial, batch, out_height, out_width, each,
    SCALES: tl.constexpr, GRID: tl.constexpr, FULL: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A 3x3 filter. With `affine` it follows a norm and a ReLU, and with `partial` it sums its output's moments."""
    index = tl.program_id(2)
    first, high, wide, _ = segments.segment(index, batch, out_height, out_width, SCALES, GRID, FULL)
    channel, pitch = segments.channel_block(each, CHANNELS)
    weights += (index * each + channel) * 9
    moments = segments.no_moments(CHANNELS)
    if affine is not None:
        norm = segments.norm_rows(affine, index, channel, pitch)
    for begin in range(tl.program_id(0) * ROWS, batch * high * wide, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        y, x, exists = row // wide % high, row % wide, row < batch * high * wide
        centre, total = segments.offsets(first, row, channel, pitch), tl.zeros([ROWS, CHANNELS], tl.float32)
        for tap in tl.static_range(9):
            inside, distance = segments.neighbours(y, x, tap // 3 - 1, tap % 3 - 1, high, wide)
            values = load(source + centre + distance * pitch, exists & inside, channel < pitch)
            if affine is not None:
                values = tl.where(inside[:, None], segments.relu(segments.normed(values, norm)), 0.0)
            total += values * tl.load(weights + tap, channel < each, 0.0).to(tl.float32)[None, :]
        store(target + centre, total, exists, channel < pitch)
        if partial is not None:
            moments = segments.add_moments(moments, total, exists)
    if partial is not None:
        segments.store_moments(partial, moments, channel, pitch)


@kernel("upstream", "source", "affine", "target")
def depthwise_backward(
    upstream, source, affine, weights, target, partial, batch, out_height, out_width, each,
    SCALES: tl.constexpr, GRID: tl.constexpr, FULL: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The gradient of what the filter read, after any ReLU, and partial sums of the filter's own."""
    index = tl.program_id(2)
    first, high, wide, _ = segments.segment(index, batch, out_height, out_width, SCALES, GRID, FULL)
    channel, pitch = segments.channel_block(each, CHANNELS)
    weights += (index * each + channel) * 9
    sums = ()
    for _tap in tl.static_range(9):
        sums += (tl.zeros([ROWS, CHANNELS], tl.float32),)
    for begin in range(tl.program_id(0) * ROWS, batch * high * wide, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        y, x, exists = row // wide % high, row % wide, row < batch * high * wide
        centre, total = segments.offsets(first, row, channel, pitch), tl.zeros([ROWS, CHANNELS], tl.float32)
        values, new_sums = load(source + centre, exists, channel < pitch), ()
        if affine is not None:
            values = segments.relu(segments.normed(values, segments.norm_rows(affine, index, channel, pitch)))
        for tap in tl.static_range(9):
            inside, distance = segments.neighbours(y, x, 1 - tap // 3, 1 - tap % 3, high, wide)
            grads = load(upstream + centre + distance * pitch, exists & inside, channel < pitch)
            total += grads * tl.load(weights + tap, channel < each, 0.0).to(tl.float32)[None, :]
            new_sums += (sums[tap] + grads * values,)
        sums = new_sums
        store(target + centre, total, exists, channel < pitch)
    partial += ((tl.program_id(0) * tl.num_programs(2) + index) * each + channel) * 9
    for tap in tl.static_range(9):
        tl.store(partial + tap, tl.sum(sums[tap], 0), channel < each)


@kernel("context", "affine", "features")
def upsample(
    context, affine, features, batch, out_height, out_width, each,
    SCALES: tl.constexpr, GRID: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The context's last norm and ReLU, then bilinear upsampling to the output's size."""
    index, pixels = tl.program_id(2), batch * out_height * out_width
    first, high, wide, scale = segments.segment(index, batch, out_height, out_width, SCALES, GRID, False)
    channel, pitch = segments.channel_block(each, CHANNELS)
    norm = segments.norm_rows(affine, index, channel, pitch)
    for begin in range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        ys = segments.source_cells(row // out_width % out_height, high, segments.zoom(high, out_height, scale, GRID))
        xs = segments.source_cells(row % out_width, wide, segments.zoom(wide, out_width, scale, GRID))
        total = tl.zeros([ROWS, CHANNELS], tl.float32)
        for i in tl.static_range(2):
            for j in tl.static_range(2):
                cell = (row // (out_height * out_width) * high + ys[i]) * wide + xs[j]
                values = load(context + segments.offsets(first, cell, channel, pitch), row < pixels, channel < pitch)
                share = (ys[2] if i else 1 - ys[2]) * (xs[2] if j else 1 - xs[2])
                total += segments.relu(segments.normed(values, norm)) * share[:, None]
        target = features + segments.offsets(index.to(tl.int64) * pixels, row, channel, pitch)
        store(target, total, row < pixels, channel < pitch)


@kernel("upstream", "target")
def upsample_backward(
    upstream, target, batch, out_height, out_width, each,
    SCALES: tl.constexpr, GRID: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Each cell gathers from the pixels that it reached."""
    index, pixels = tl.program_id(2), batch * out_height * out_width
    first, high, wide, scale = segments.segment(index, batch, out_height, out_width, SCALES, GRID, False)
    channel, pitch = segments.channel_block(each, CHANNELS)
    tall, broad = segments.zoom(high, out_height, scale, GRID), segments.zoom(wide, out_width, scale, GRID)
    reach_down = tl.minimum(tl.cdiv(2 * tall[1], tall[0]), out_height).to(tl.int32)
    reach_across = tl.minimum(tl.cdiv(2 * broad[1], broad[0]), out_width).to(tl.int32)
    for begin in range(tl.program_id(0) * ROWS, batch * high * wide, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        y, x, exists = row // wide % high, row % wide, row < batch * high * wide
        # The first pixel whose centre lies past the centre of the cell before.
        top = (tl.maximum((2 * y - 1) * tall[1] + tall[0], 0) // (2 * tall[0])).to(tl.int32)
        left = (tl.maximum((2 * x - 1) * broad[1] + broad[0], 0) // (2 * broad[0])).to(tl.int32)
        corner = (row // (high * wide) * out_height + top) * out_width + left
        corner = upstream + segments.offsets(index.to(tl.int64) * pixels, corner, channel, pitch)
        total = tl.zeros([ROWS, CHANNELS], tl.float32)
        for across in range(0, reach_across, 8):
            shares = ()
            for step in tl.static_range(8):
                column = left + across + step
                shares += (tl.where(exists & (column < out_width), segments.cell_share(column, x, wide, broad), 0.0),)
            for down in range(reach_down):
                share = tl.where(top + down < out_height, segments.cell_share(top + down, y, high, tall), 0.0)
                for step in tl.static_range(8):
                    pointer = corner + (down * out_width + across + step).to(tl.int64) * pitch
                    weight = share * shares[step]
                    total += load(pointer, weight > 0, channel < pitch) * weight[:, None]
        store(target + segments.offsets(first, row, channel, pitch), total, exists, channel < pitch)


@kernel("source", "target")
def edges(
    source, target, batch, out_height, out_width, each,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """What a 3x3 blur removes. If BACKWARD, the transpose of that is added to `target`."""
    pixels = batch * out_height * out_width
    channel, pitch = segments.channel_block(each, CHANNELS)
    for begin in range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        y, x = row // out_width % out_height, row % out_width
        centre = segments.offsets(tl.program_id(2).to(tl.int64) * pixels, row, channel, pitch)
        total = load(source + centre, row < pixels, channel < pitch)
        if BACKWARD:
            total += load(target + centre, row < pixels, channel < pitch)
        for tap in tl.static_range(9):
            inside, distance = segments.neighbours(y, x, tap // 3 - 1, tap % 3 - 1, out_height, out_width)
            if BACKWARD:
                share = segments.blur_share(y + (tap // 3 - 1), x + (tap % 3 - 1), out_height, out_width)
            else:
                share = segments.blur_share(y, x, out_height, out_width)
            total -= load(source + centre + distance * pitch, inside & (row < pixels), channel < pitch) * share[:, None]
        store(target + centre, total, row < pixels, channel < pitch)
