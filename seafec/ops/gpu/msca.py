# mypy: ignore-errors
"""MSCA's kernels, for inference. Axis 0 of a grid counts `programs` for each image, and axis 1 blocks of channels."""

import triton
import triton.language as tl

from seafec.ops.gpu import segments
from seafec.ops.gpu.common import column_sums, dot, image_tile, octets, operand, tensor_offsets
from seafec.ops.gpu.plan import kernel
from seafec.ops.gpu.segments import load, store


@kernel()
def pad_matrices(
    first, second, third, attend_in, attend_out, project, wide, dilated, matrices, filters, channels, outputs, spacing,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The dense convs as (taps, outputs, pitch) matrices, `spacing` apart, and the depthwise as (taps, outputs)."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    weights = first, second, third, attend_in, attend_out, project
    depths = channels, outputs // 2, outputs // 4, outputs, outputs, outputs
    counts = outputs // 2, outputs // 4, outputs // 4, outputs, outputs, outputs
    for i in tl.static_range(6):
        taps, pitch = 9 if i == 1 or i == 2 else 1, octets(depths[i] + 7)
        inner, outer, tap = index % pitch, index // pitch % counts[i], index // (pitch * counts[i])
        values = tl.load(weights[i] + (outer * depths[i] + inner) * taps + tap, (tap < taps) & (inner < depths[i]), 0.0)
        matrix = operand(values.to(tl.float32), matrices.dtype.element_ty, PRECISION)
        tl.store(matrices + i * spacing + index, matrix, tap < taps)
    channel, tap = index % outputs, index // outputs
    tl.store(filters + index, tl.load(wide + channel * 25 + tap, tap < 25).to(tl.float32), tap < 25)
    tl.store(filters + 25 * outputs + index, tl.load(dilated + channel * 49 + tap, tap < 49).to(tl.float32), tap < 49)


@kernel("source", "matrix", "factor", "residual", "target")
def convolve(
    source, matrix, bias, factor, residual, target, partial, height, width, depth, count, source_pitch, programs,
    SIZE: tl.constexpr, RELU: tl.constexpr, PIXELS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """`(conv(source) + bias) * factor + residual`. `partial` gets (images, programs, 2, count) sums and squares."""
    pixels, column = height * width, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first = (tl.program_id(0) // programs).to(tl.int64) * pixels
    depth_pitch, pitch, chunks = octets(depth + 7), octets(count), tl.cdiv(depth, DEPTH)
    moments = segments.no_moments(COLUMNS)
    for begin in range(tl.program_id(0) % programs * PIXELS, pixels, programs * PIXELS):
        pixel, total = begin + tl.arange(0, PIXELS), tl.zeros([PIXELS, COLUMNS], tl.float32)
        y, x = pixel // width, pixel % width
        for chunk in range(SIZE * SIZE * chunks):
            tap, inner = chunk % (SIZE * SIZE), chunk // (SIZE * SIZE) * DEPTH + tl.arange(0, DEPTH)
            inside, distance = segments.neighbours(y, x, tap // SIZE - SIZE // 2, tap % SIZE - SIZE // 2, height, width)
            pointer = source + segments.offsets(first, pixel + distance, inner, octets(source_pitch))
            values = tl.load(pointer, inside[:, None] & (inner < depth_pitch)[None, :], 0.0)
            entries = matrix + (tap * count + column)[None, :] * depth_pitch + inner[:, None]
            weights = tl.load(entries, (inner < depth_pitch)[:, None] & (column < pitch)[None, :], 0.0)
            total = dot(operand(values, values.dtype, PRECISION), weights, total, PRECISION)
        offsets = segments.offsets(first, pixel, column, pitch)
        if bias is not None:
            total += tl.load(bias + column, column < count, 0.0).to(tl.float32)[None, :]
        if RELU:
            total = segments.relu(total)
        if factor is not None:
            total *= load(factor + offsets, pixel < pixels, column < pitch)
        if residual is not None:
            total += load(residual + offsets, pixel < pixels, column < pitch)
        store(target + offsets, total, pixel < pixels, column < pitch)
        if partial is not None:
            moments = segments.add_moments(moments, total, pixel < pixels)
    if partial is not None:
        seen, mean = moments[0].to(tl.float64), moments[1].to(tl.float64)
        partial += tl.program_id(0).to(tl.int64) * 2 * count + column
        tl.store(partial, seen * mean, column < count)
        tl.store(partial + count, moments[2] + seen * mean * mean, column < count)


@triton.jit
def image_means(partial, image, programs, channel, count, pixels, POWER: tl.constexpr):
    """The mean of each channel (POWER 1) or of its square (2), from `convolve`'s sums."""
    partial += (image.to(tl.int64) * programs * 2 + (POWER - 1)) * count + channel
    return column_sums(partial, channel < count, programs, 2 * count, 2048 // channel.shape[0]) / pixels


@kernel("source", "target")
def activate(
    source, partial, gamma, beta, target, height, width, count, outputs, programs, eps, slope,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """An instance norm and a leaky ReLU, into `count` of the `outputs` channels of `target`."""
    image, pixels, pitch = tl.program_id(0) // programs, height * width, octets(count)
    channel, first = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), image.to(tl.int64) * pixels
    mean = image_means(partial, image, programs, channel, count, pixels, 1)
    square = image_means(partial, image, programs, channel, count, pixels, 2)
    variance = segments.relu(square - mean * mean).to(tl.float32)
    gain = tl.load(gamma + channel, channel < count, 0.0).to(tl.float32) / tl.sqrt(variance + eps)
    shift = tl.load(beta + channel, channel < count, 0.0).to(tl.float32)
    for begin in range(tl.program_id(0) % programs * PIXELS, pixels, programs * PIXELS):
        pixel = begin + tl.arange(0, PIXELS)
        values = load(source + segments.offsets(first, pixel, channel, pitch), pixel < pixels, channel < pitch)
        values = (values - mean.to(tl.float32)[None, :]) * gain[None, :] + shift[None, :]
        pointer = target + segments.offsets(first, pixel, channel, octets(outputs))
        store(pointer, tl.where(values < 0, values * slope, values), pixel < pixels, channel < pitch)


@kernel("source", "filters", "target")
def depthwise(
    source, filters, bias, target, height, width, outputs,
    SIZE: tl.constexpr, DILATION: tl.constexpr, RUN: tl.constexpr, LINES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A depthwise conv. Each thread takes RUN pixels of a row, DILATION apart, which share most of their loads."""
    runs, pitch = tl.cdiv(width, RUN * DILATION) * DILATION, octets(outputs)
    image, line = image_tile(height * runs, LINES)
    y, left = line // runs, line % runs // DILATION * (RUN * DILATION) + line % DILATION
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    corner = segments.offsets(image.to(tl.int64) * height * width, y * width + left, channel, pitch)
    totals = ()
    for _ in tl.static_range(RUN):
        totals += (tl.zeros([LINES, CHANNELS], tl.float32) + tl.load(bias + channel).to(tl.float32)[None, :],)
    for i in range(SIZE):
        down, values = (i - SIZE // 2) * DILATION, ()
        for j in tl.static_range(RUN + SIZE - 1):
            inside, distance = segments.neighbours(y, left, down, (j - SIZE // 2) * DILATION, height, width)
            values += (tl.load(source + corner + distance * pitch, inside[:, None], 0.0).to(tl.float32),)
        for j in tl.static_range(SIZE):
            weights, new_totals = tl.load(filters + (i * SIZE + j) * pitch + channel)[None, :], ()
            for step in tl.static_range(RUN):
                new_totals += (totals[step] + weights * values[step + j],)
            totals = new_totals
    for step in tl.static_range(RUN):
        mask = (y < height) & (left + step * DILATION < width)
        tl.store(target + corner + step * DILATION * pitch, totals[step], mask[:, None])


@kernel()
def excite(
    partial, hidden, weights, bias, target, height, width, depth, count, programs,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One layer of the squeeze-and-excite gate: from `partial`'s means with a ReLU, or from `hidden` with a sigmoid."""
    image, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.load(bias + column).to(tl.float32)
    for near in range(0, depth, DEPTH):
        inner = near + tl.arange(0, DEPTH)
        if hidden is None:
            values = image_means(partial, image, programs, inner, depth, height * width, 1).to(tl.float32)
        else:
            values = tl.load(hidden + image * depth + inner, inner < depth, 0.0)
        matrix = load(weights + column[:, None] * depth + inner[None, :], column < count, inner < depth)
        total += tl.sum(matrix * values[None, :], 1)
    tl.store(target + image * count + column, segments.relu(total) if hidden is None else tl.sigmoid(total))


@kernel("refined", "scales", "gates", "y", "outputs")
def gated_sum(
    refined, scales, gates, y, height, width, outputs,
    CHANNELS_LAST: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    pixels = height * width
    image, pixel = image_tile(pixels, PIXELS)
    channel, mask = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), (pixel < pixels)[:, None]
    offsets = tensor_offsets(image, pixel, channel, pixels, outputs, True)
    values = tl.load(refined + offsets, mask).to(tl.float32) * tl.load(gates + image * outputs + channel)[None, :]
    values += tl.load(scales + offsets, mask).to(tl.float32)
    tl.store(y + tensor_offsets(image, pixel, channel, pixels, outputs, CHANNELS_LAST), values, mask)
