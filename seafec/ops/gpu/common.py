# mypy: ignore-errors
"""Kernels and device functions that both branches use.

Inside the op a map is (pixels, pitch): channels innermost, padded with zeros to a multiple of 8. No kernel uses
atomics. Programs write partial sums that a later launch adds in a fixed order, so results repeat bit for bit.
"""

import triton
import triton.language as tl

from seafec.ops.gpu.plan import kernel


@triton.jit
def octets(pitch):
    """`pitch` itself, in a form that tells the compiler that it may load eight channels at once."""
    return pitch // 8 * 8


@triton.jit
def operand(values, dtype: tl.constexpr, PRECISION: tl.constexpr):
    """Float32 `values` as one side of a product."""
    if dtype == tl.float32 and PRECISION == "tf32":
        # Tensor cores truncate to TF32 where cuDNN rounds. This adds the half step that is lost on average.
        values *= 1.00035
    return values.to(dtype)


@triton.jit
def dot(left, right, total, PRECISION: tl.constexpr):
    if PRECISION == "ieee":  # the interpreter, which cannot multiply bfloat16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def branch_weights(logit, start, NORMED: tl.constexpr):
    """The weights of SCARF and of MEFE, and alpha."""
    if logit is None:
        scarf, mefe, alpha = 1.0, 1.0, 1.0
    else:
        begin = tl.load(start).to(tl.float32)
        alpha = tl.sigmoid(begin + tl.load(logit).to(tl.float32))
        scarf, mefe = alpha if NORMED else alpha / tl.sigmoid(begin), 1 - alpha
    return scarf, mefe, alpha


@triton.jit
def column_sums(pointers, mask, rows, stride, ROWS: tl.constexpr):
    """The sums of `rows` rows, `stride` apart, that start at a vector of pointers."""
    total = tl.zeros([ROWS, pointers.shape[0]], pointers.dtype.element_ty)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(pointers[None, :] + row.to(tl.int64) * stride, (row < rows) & mask[None, :], 0.0)
    return tl.sum(total, 0)


@kernel()
def sum_rows(partial, target, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(target + column, column_sums(partial + column, column < columns, rows, columns, ROWS), column < columns)


@kernel()
def sum_branch_rows(
    partial, target, weights, shares, logit, start, rows, columns, is_scarf, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """`sum_rows` for a branch's last matrix. Alpha scales that matrix, so its gradient gives a share of the logit's."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = column_sums(partial + column, column < columns, rows, columns, ROWS)
    tl.store(target + column, total, column < columns)
    alpha = branch_weights(logit, start, True)[2]
    share = tl.sum(total * tl.load(weights + column, column < columns, 0.0).to(tl.float32))
    tl.store(shares + tl.program_id(0), share * (is_scarf - alpha))


@triton.jit
def image_tile(pixels, PIXELS: tl.constexpr):
    """This program's image, and its pixels within that image."""
    tiles = tl.cdiv(pixels, PIXELS)
    return tl.program_id(0) // tiles, tl.program_id(0) % tiles * PIXELS + tl.arange(0, PIXELS)


@triton.jit
def tensor_offsets(image, pixel, channel, pixels, channels, CHANNELS_LAST: tl.constexpr):
    """Where a (pixel, channel) tile lies in a caller's tensor."""
    start = image.to(tl.int64) * pixels * channels
    if CHANNELS_LAST:
        offsets = start + pixel[:, None].to(tl.int64) * channels + channel[None, :]
    else:
        offsets = start + channel[None, :].to(tl.int64) * pixels + pixel[:, None]
    return offsets


@kernel("source", "target", "channels")
def arrange(
    source, target, pixels, channels, CHANNELS_LAST: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    """A caller's tensor as a map, in the dtype of `target`."""
    image, pixel = image_tile(pixels, PIXELS)
    channel, pitch = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), octets(channels + 7)
    offsets = tensor_offsets(image, pixel, channel, pixels, channels, CHANNELS_LAST)
    values = tl.load(source + offsets, (pixel < pixels)[:, None] & (channel < channels)[None, :], 0.0)
    offsets = tensor_offsets(image, pixel, channel, pixels, pitch, True)
    tl.store(target + offsets, values.to(tl.float32), (pixel < pixels)[:, None] & (channel < pitch)[None, :])
