"""SCARF's loops. A block of channels has its weights in rows of `taps` registers, as `pack` lays them out."""

import math

from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.patches import RUN, Grid, add_outer_products, filtered, locate, task_region
from seafec.ops.cpu.simd import (
    LANES,
    LOG2E,
    ONE,
    Count,
    Floats,
    Vectors,
    accumulate,
    exp2,
    full,
    inline,
    load,
    load_strided,
    maximum,
    minimum,
    stack,
    stack_pointers,
    store,
    store_strided,
    total,
    where_positive,
)

# The rows after one for each tap of the patch.
SHIFTS, ATTEND, HIGHEST, LOWEST, EXTRA_ROWS = range(5)


@inline
def _block(weights: Floats, channel: int, taps: Count) -> Floats:
    return weights + channel * (len(taps) + EXTRA_ROWS) * len(taps)


@inline
def _row(block: Floats, name: int, taps: Count) -> Floats:
    return block + (len(taps) + name) * len(taps) * LANES


@kernel
def pack(
    task: int, weights: Floats, filters: Floats, shifts: Floats, attend: Floats, channels: int, taps: Count
) -> None:
    count, block = len(taps), _block(weights, task * LANES, taps)
    for row in range(count + EXTRA_ROWS):
        store(block + row * count * LANES, full(0.0, taps))
    for lane in range(min(LANES, channels - task * LANES)):
        first = (task * LANES + lane) * count
        highest, lowest = -math.inf, math.inf
        for t in range(count):
            for j in range(count):
                block[(j * count + t) * LANES + lane] = filters[(first + t) * count + j]
            _row(block, SHIFTS, taps)[t * LANES + lane] = shifts[first + t]
            # So that it turns a patch's sum into a power of two.
            logit = attend[first + t] * (LOG2E / count)
            _row(block, ATTEND, taps)[t * LANES + lane] = logit
            highest, lowest = max(highest, logit), min(lowest, logit)
        _row(block, HIGHEST, taps)[lane], _row(block, LOWEST, taps)[lane] = highest, lowest


@inline
def _prelu(z: Vectors, slope: float) -> Vectors:
    return z + minimum(z, 0.0) * (slope - 1)


@inline
def _softmax(block: Floats, summed: Vectors, taps: Count) -> Vectors:
    largest = maximum(load(_row(block, HIGHEST, taps), ONE) * summed, load(_row(block, LOWEST, taps), ONE) * summed)
    scores = exp2(load(_row(block, ATTEND, taps), taps) * summed - largest)
    return scores * (1.0 / total(scores))


@kernel
def sum_features(
    task: int, sums: Floats, x: Floats, zeros: Floats, weights: Floats, slope: float, grid: Grid, taps: Count
) -> None:
    """Add each band's features to `sums`, (bands, blocks, taps, LANES)."""
    band, sample, start, stop, low, high = task_region(task, 0, grid)
    table = stack_pointers(RUN * len(taps))
    for run in range(start, stop, RUN):
        count = min(RUN, stop - run)
        locate(table, x + low, zeros, grid, sample, run, count, taps)
        for channel in range(low, high, LANES):
            for pixel in range(count):
                z, _ = filtered(_block(weights, channel, taps), table + pixel * len(taps), channel - low, taps)
                accumulate(sums + (band * grid.channels + channel) * len(taps), _prelu(z, slope))


@kernel
def fill_columns(
    task: int, columns: Floats, x: Floats, zeros: Floats, weights: Floats, gate: Floats, slope: float,
    grid: Grid, first_band: int, first_pixel: int, taps: Count,
) -> None:  # fmt: skip
    """attention * features * gate."""
    _, sample, start, stop, low, high = task_region(task, first_band, grid)
    table, width = stack_pointers(RUN * len(taps)), len(taps) * grid.channels
    columns += (sample * grid.out_height * grid.out_width - first_pixel) * width
    for run in range(start, stop, RUN):
        count = min(RUN, stop - run)
        locate(table, x + low, zeros, grid, sample, run, count, taps)
        for channel in range(low, high, LANES):
            block, gates = _block(weights, channel, taps), gate + sample * width + channel * len(taps)
            for pixel in range(count):
                z, summed = filtered(block, table + pixel * len(taps), channel - low, taps)
                values = _prelu(z, slope) * load(gates, taps) * _softmax(block, summed, taps)
                store_strided(columns + (run + pixel) * width + channel, values, grid.channels)


@kernel
def attention_backward(
    task: int, columns: Floats, grads: Floats, summed_grads: Floats, gate_sums: Floats, attend_sums: Floats,
    x: Floats, zeros: Floats, weights: Floats, gate: Floats, slope: float,
    grid: Grid, first_band: int, first_pixel: int, taps: Count,
) -> None:  # fmt: skip
    """Refill `columns`, and turn their `grads` into those of the features, the patch sums, the gate and `attend`."""
    band, sample, start, stop, low, high = task_region(task, first_band, grid)
    table, width = stack_pointers(RUN * len(taps)), len(taps) * grid.channels
    origin = sample * grid.out_height * grid.out_width - first_pixel
    for run in range(start, stop, RUN):
        count = min(RUN, stop - run)
        locate(table, x + low, zeros, grid, sample, run, count, taps)
        for channel in range(low, high, LANES):
            block, gates = _block(weights, channel, taps), gate + sample * width + channel * len(taps)
            partial = band * width + channel * len(taps)
            for pixel in range(count):
                z, summed = filtered(block, table + pixel * len(taps), channel - low, taps)
                features, attention = _prelu(z, slope), _softmax(block, summed, taps)
                at = (origin + run + pixel) * width + channel
                weighted = load_strided(grads + at, taps, grid.channels) * attention
                store_strided(columns + at, features * load(gates, taps) * attention, grid.channels)
                store_strided(grads + at, weighted * load(gates, taps), grid.channels)
                d_gate = weighted * features
                accumulate(gate_sums + partial, d_gate)
                shares = d_gate * load(gates, taps)
                d_logits = shares - attention * total(shares)
                accumulate(attend_sums + partial, d_logits * summed)
                d_summed = total(d_logits * load(_row(block, ATTEND, taps), taps)) * (1 / LOG2E)
                store(summed_grads + (origin + run + pixel) * grid.channels + channel, d_summed)


@kernel
def features_backward(
    task: int, grads: Floats, weight_sums: Floats, summed_grads: Floats, mean_grads: Floats,
    x: Floats, zeros: Floats, weights: Floats, slope: float, grid: Grid, first_sample: int, taps: Count,
) -> None:  # fmt: skip
    """Turn the features' `grads` into the patches'.

    `weight_sums` is laid out like `weights` for each band, with the slope's gradient in the row of `attend`.
    """
    band, sample, start, stop, low, high = task_region(task, first_sample * grid.bands, grid)
    table, row, width = stack_pointers(RUN * len(taps)), len(taps) * LANES, len(taps) * grid.channels
    patches, staged = stack(RUN * row), stack(RUN * row)
    origin = (sample - first_sample) * grid.out_height * grid.out_width
    for run in range(start, stop, RUN):
        count = min(RUN, stop - run)
        locate(table, x + low, zeros, grid, sample, run, count, taps)
        for channel in range(low, high, LANES):
            block = _block(weights, channel, taps)
            sums = _block(weight_sums, (band - first_sample * grid.bands) * grid.channels + channel, taps)
            through_gate = mean_grads + (sample - first_sample) * width + channel * len(taps)
            for pixel in range(count):
                patch, at = table + pixel * len(taps), (origin + run + pixel) * width + channel
                z, _ = filtered(block, patch, channel - low, taps)
                d_features = load_strided(grads + at, taps, grid.channels) + load(through_gate, taps)
                accumulate(_row(sums, ATTEND, taps), total(d_features * minimum(z, 0.0)))
                dz = where_positive(z, d_features, d_features * slope)
                accumulate(_row(sums, SHIFTS, taps), dz)
                store(staged + pixel * row, dz)
                d_summed = load(summed_grads + (origin + run + pixel) * grid.channels + channel, ONE)
                for tap in range(len(taps)):
                    store(patches + pixel * row + tap * LANES, load(patch[tap] + (channel - low), ONE))
                    store(grads + at + tap * grid.channels, total(load(block + tap * row, taps) * dz) + d_summed)
            add_outer_products(sums, patches, staged, count, taps)
