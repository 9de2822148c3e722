# mypy: ignore-errors
"""The last kernel of each pass, in which the two branches meet."""

import triton.language as tl

from seafec.ops.gpu import segments, taps
from seafec.ops.gpu.common import branch_weights, dot, image_tile, octets, operand, tensor_offsets
from seafec.ops.gpu.plan import kernel
from seafec.ops.gpu.segments import load, store


@kernel("projection", "features", "mixed", "affine", "y", "outputs")
def output(
    x, table, gates, projection, features, mixed, affine, fuse, logit, start, y, batch, height, width, out_height,
    out_width, channels, outputs, each, scales, stride, padding, dilation,
    SIZE: tl.constexpr, CHANNELS_LAST: tl.constexpr, PIXELS: tl.constexpr, OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """One tile of the layer's output. SCARF's taps and MEFE's channels feed the same sum of products."""
    K: tl.constexpr = SIZE * SIZE
    dtype: tl.constexpr = y.dtype.element_ty
    pixels = out_height * out_width
    image, pixel = image_tile(pixels, PIXELS)
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    total = tl.zeros([PIXELS, OUTPUTS], tl.float32)
    if table is not None:
        sizes = height, width, out_width, channels, stride, padding, dilation
        blocks, lane = tl.cdiv(channels, 16), tl.arange(0, 16)
        for block in range(blocks):
            weights = taps.table_start(table, block, K) + lane
            image_gates = taps.block_start(gates, image * blocks + block, K) + lane
            matrices = taps.block_start(projection, column * blocks + block, K)[None, :] + lane[:, None]
            patch = taps.tile_patch(x, image, pixel, block * 16 + lane, sizes, SIZE)
            patch_sum, level = taps.softmax_terms(patch, weights, K)
            for tap in range(K):
                matrix = tl.load(matrices + tap * 16, (column < outputs)[None, :], 0.0)
                values = taps.weighted_tap(patch, patch_sum, level, weights, image_gates, tap, K)
                total = dot(operand(values, dtype, PRECISION), matrix, total, PRECISION)
    if features is not None:
        pitch, weight = octets(each + 7), branch_weights(logit, start, True)[1]
        for chunk in range(scales * tl.cdiv(each, 32)):
            index, channel = chunk % scales, chunk // scales * 32 + tl.arange(0, 32)
            offsets = segments.offsets((index * batch + image).to(tl.int64) * pixels, pixel, channel, pitch)
            norm = segments.norm_rows(affine, index, channel, pitch)
            active = tl.sigmoid(segments.normed(load(mixed + offsets, pixel < pixels, channel < pitch), norm))
            enhanced = (load(features + offsets, pixel < pixels, channel < pitch) + active) * weight
            entries = fuse + (column[None, :] * scales + index) * each + channel[:, None]
            fusion = load(entries, channel < each, column < outputs)
            total = dot(operand(enhanced, dtype, PRECISION), operand(fusion, dtype, PRECISION), total, PRECISION)
    target = y + tensor_offsets(image, pixel, column, pixels, outputs, CHANNELS_LAST)
    store(target, total, pixel < pixels, column < outputs)


@kernel("strips", "pooled_grads", "x_grad", "channels")
def input_gradient(
    strips, pooled_grads, x_grad, batch, height, width, out_height, out_width, channels, stride, padding, dilation,
    margin, SIZE: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Each pixel gathers from the rows of SCARF's patches and the cells of MEFE's pools that hold it."""
    image, pixel = image_tile(height * width, PIXELS)
    channel, pitch = segments.channel_block(channels, CHANNELS)
    y, x, exists = pixel // width, pixel % width, pixel < height * width
    total = tl.zeros([PIXELS, CHANNELS], tl.float32)
    if strips is not None:
        reached = pixel < 0
        for j in tl.static_range(SIZE):
            left = x + padding - j * dilation
            reached |= (left >= 0) & (left % stride == 0) & (left < out_width * stride)
        for i in tl.static_range(SIZE):
            top = y + padding - i * dilation
            inside = exists & reached & (top >= 0) & (top % stride == 0) & (top < out_height * stride)
            strip = ((image * out_height + top // stride) * SIZE + i).to(tl.int64) * width + x
            total += load(strips + segments.offsets(0, strip, channel, pitch), inside, channel < pitch)
    if pooled_grads is not None:
        tall, broad, y, x = height + 2 * margin, width + 2 * margin, y + margin, x + margin
        kept = exists & (y >= 0) & (y < tall) & (x >= 0) & (x < broad)
        for index in tl.static_range(len(SCALES)):
            first, high, wide, _ = segments.segment(index, batch, out_height, out_width, SCALES, GRID, False)
            window = SCALES[index] * stride
            # Windows do not overlap, but the cells of a grid may.
            for down in range(tl.cdiv(high, tall) + 1 if GRID else 1):
                cell_y = (y * high // tall if GRID else y // window) + down
                upper, lower = segments.pool_range(cell_y, high, tall, window, GRID)
                for across in range(tl.cdiv(wide, broad) + 1 if GRID else 1):
                    cell_x = (x * wide // broad if GRID else x // window) + across
                    west, east = segments.pool_range(cell_x, wide, broad, window, GRID)
                    offsets = segments.offsets(first, (image * high + cell_y) * wide + cell_x, channel, pitch)
                    grads = load(pooled_grads + offsets, kept & (upper <= y) & (west <= x), channel < pitch)
                    total += grads * (1.0 / tl.maximum((lower - upper) * (east - west), 1))[:, None]
    target = x_grad + tensor_offsets(image, pixel, channel, height * width, channels, CHANNELS_LAST)
    store(target, total, exists, channel < channels)
