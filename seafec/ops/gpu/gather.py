# mypy: ignore-errors
"""The input's gradient: each pixel gathers from both branches, so nothing is scattered."""

import triton
import triton.language as tl

from seafec.ops.gpu.launch import at, eights, kernel, load
from seafec.ops.gpu.scales import cell_bounds, scale_at


@triton.jit
def reader(position, tap, outputs, stride, padding, dilation):
    """Along one side, the output whose `tap` reads `position`, and whether there is one."""
    reach = position + padding - tap * dilation
    return reach // stride, (reach >= 0) & (reach % stride == 0) & (reach < outputs * stride)


@kernel
def input_gradient(
    x_grad, strips, pooled_grads, batch, channels, padded, height, width, out_height, out_width, stride, padding,
    dilation, margin, CHANNELS_LAST: tl.constexpr, SIZE: tl.constexpr, SCALES: tl.constexpr, GRID: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    """Works on tiles of `LANES` pixels by 32 channels, which either layout stores in whole sectors."""
    pixel = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    channel = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    image, y, x = pixel // (height * width), pixel // width % height, pixel % width
    padded, total = eights(padded), tl.zeros([LANES, 32], tl.float32)
    valid = (image < batch) & (channel < padded)
    if strips is not None:
        written = x < 0
        for tap in tl.static_range(SIZE):
            written |= reader(x, tap, out_width, stride, padding, dilation)[1]
        for tap in tl.static_range(SIZE):
            row, exists = reader(y, tap, out_height, stride, padding, dilation)
            place = at((image * out_height + row) * width + x, SIZE * padded, tap * padded + channel)
            total += load(strips + place, valid & written & exists)
    if pooled_grads is not None:
        tall, broad, padded_y, padded_x = height + 2 * margin, width + 2 * margin, y + margin, x + margin
        pooled = valid & (padded_y >= 0) & (padded_y < tall) & (padded_x >= 0) & (padded_x < broad)
        for index in range(len(SCALES)):
            first, high, wide, size = scale_at(index, batch, out_height, out_width, SCALES, GRID)
            # Windows do not overlap, but a grid's cells do.
            for down in range(tl.cdiv(size, tall) + 1 if GRID else 1):
                cell_y = down + (padded_y * size // tall if GRID else padded_y // (size * stride))
                top, bottom = cell_bounds(cell_y, tall, size, stride, GRID)
                for across in range(tl.cdiv(size, broad) + 1 if GRID else 1):
                    cell_x = across + (padded_x * size // broad if GRID else padded_x // (size * stride))
                    left, right = cell_bounds(cell_x, broad, size, stride, GRID)
                    place = at(first + (image * high + cell_y) * wide + cell_x, padded, channel)
                    grads = load(pooled_grads + place, pooled & (top <= padded_y) & (left <= padded_x))
                    total += grads * (1 / tl.maximum((bottom - top) * (right - left), 1))
    valid = (pixel < batch * height * width) & (channel < channels)
    if CHANNELS_LAST:
        tl.store(x_grad + at(pixel, channels, channel), total, valid)
    else:
        tl.store(x_grad + at(image * channels + channel, height * width, pixel % (height * width)), total, valid)
