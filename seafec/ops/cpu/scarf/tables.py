"""SCARF's small weights as its kernels read them, and the way back for their gradients.

A block of channels has a row of `taps` registers for each tap of the patch, and then the rows named below.
"""

from seafec.ops.cpu.patches import Grid
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.layout import transpose, unblock
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.simd import (
    LANES,
    LOG2E,
    ONE,
    Count,
    Floats,
    Pointers,
    accumulate,
    full,
    load,
    maximum,
    minimum,
    sqrt,
    stack,
    store,
    total,
)

SHIFTS, ATTEND, HIGHEST, LOWEST, GAIN, MEAN, INVERSE, EXTRA_ROWS = range(8)
SLOPE = HIGHEST  # in a table of gradients, where it is one register


@inline
def block_of(table: Floats, channel: int, taps: Count) -> Floats:
    return table + channel * (len(taps) + EXTRA_ROWS) * len(taps)


@inline
def named_row(block: Floats, name: int, taps: Count) -> Floats:
    return block + (len(taps) + name) * len(taps) * LANES


@inline
def stage_tap_filters(rows: Floats, expand: Floats, lanes: int, taps: Count) -> Floats:
    """A block's filters as they are, with a row for each tap of the patch."""
    count = len(taps)
    for tap in range(count):
        transpose(rows + tap * LANES, count * LANES, expand + tap * count, count * count, lanes, count)
    return rows


@kernel
def pack(
    task: int, table: Floats, expand: Floats, attend: Floats, norm: Pointers, eps: float, normed: int, channels: int,
    taps: Count,
) -> None:  # fmt: skip
    """Fold in the norm's weight, bias, mean and variance. Without one, `norm` is the shifts, on the identity."""
    count, row, first = len(taps), len(taps) * LANES, task * LANES * len(taps)
    block, lanes = block_of(table, task * LANES, taps), min(LANES, channels - task * LANES)
    stage_tap_filters(block, expand + first * count, lanes, taps)
    shifts, gains = named_row(block, SHIFTS, taps), named_row(block, GAIN, taps)
    means, inverses = named_row(block, MEAN, taps), named_row(block, INVERSE, taps)
    for index in range(4 if normed else 1):
        target = (gains, shifts, means, inverses)[index] if normed else shifts
        transpose(target, LANES, norm[index] + first, count, lanes, count)
    for at in range(0, row, LANES):
        if normed:
            inverse = 1.0 / sqrt(load(inverses + at, ONE) + max(eps, 1e-37))
            gain = load(gains + at, ONE) * inverse
            store(shifts + at, load(shifts + at, ONE) - load(means + at, ONE) * gain)
            for tap in range(count):
                store(block + tap * row + at, load(block + tap * row + at, ONE) * gain)
        else:
            inverse = gain = full(1.0, ONE)
            store(means + at, full(0.0, ONE))
            accumulate(block + at * count + at, gain)
        store(gains + at, gain)
        store(inverses + at, inverse)
    logits = named_row(block, ATTEND, taps)
    transpose(logits, LANES, attend + first, count, lanes, count)
    store(logits, load(logits, taps) * (LOG2E / count))  # so that it turns a patch's sum into a power of two
    highest = lowest = load(logits, ONE)
    for at in range(0, row, LANES):
        highest, lowest = maximum(load(logits + at, ONE), highest), minimum(load(logits + at, ONE), lowest)
    store(named_row(block, HIGHEST, taps), highest + full(0.0, taps))
    store(named_row(block, LOWEST, taps), lowest + full(0.0, taps))


@kernel
def unpack_gradients(
    task: int, d_expand: Floats, d_attend: Floats, d_gamma: Floats, d_beta: Floats, affine: Floats,
    d_table: Floats, table: Floats, expand: Floats, moments: Floats, normed: int, batched: int, grid: Grid, taps: Count,
) -> None:  # fmt: skip
    """Share a block's gradients out, using up `d_table`.

    Through a batch's statistics, each patch also gets an affine map of itself. That goes in `affine`, as filters.
    """
    count, row, first = len(taps), len(taps) * LANES, task * LANES * len(taps)
    block, grads = block_of(table, task * LANES, taps), block_of(d_table, task * LANES, taps)
    lanes, d_shifts, staged = min(LANES, grid.channels - task * LANES), named_row(grads, SHIFTS, taps), stack(row)
    filters = stage_tap_filters(stack(count * row), expand + first * count, lanes, taps)
    unblock(d_beta + first, count, d_shifts, LANES, lanes, count)
    store(staged, load(named_row(grads, ATTEND, taps), taps) * (1 / count))
    unblock(d_attend + first, count, staged, LANES, lanes, count)
    if normed:
        gain, inverse = load(named_row(block, GAIN, taps), taps), load(named_row(block, INVERSE, taps), taps)
        d_gain = load(d_shifts, taps) * load(named_row(block, MEAN, taps), taps) * -1.0
        for at in range(0, count * row, row):
            d_gain += load(grads + at, taps) * load(filters + at, taps)
            store(grads + at, load(grads + at, taps) * gain)
        store(staged, d_gain * inverse)
        unblock(d_gamma + first, count, staged, LANES, lanes, count)
        if batched:
            moments, affine = moments + first * (count + 1), affine + first * (count + 1)
            d_mean, d_spread = load(d_shifts, taps) * gain * -1.0, d_gain * gain * inverse * inverse * -1.0
            each, patch_mean = 1 / (grid.batch * grid.pixels), moments + count * row
            for tap in range(count):
                at, shift = tap * row, total(d_mean * load(filters + tap * row, taps)) * each
                d_filters = d_spread * load(moments + at, taps)
                accumulate(grads + at, d_filters + d_mean * load(patch_mean + tap * LANES, ONE))
                for other in range(count):
                    weight = total(d_spread * load(filters + at, taps) * load(filters + other * row, taps)) * each
                    store(affine + other * row + tap * LANES, weight)
                    shift -= weight * load(patch_mean + other * LANES, ONE)
                store(affine + count * row + tap * LANES, shift)
    for tap in range(count):
        unblock(d_expand + (first + tap) * count, count * count, grads + tap * LANES, row, lanes, count)
