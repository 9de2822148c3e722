"""SCARF's loops over pixels. A block of channels has its weights in rows of `taps` registers, as `pack` lays them."""

from seafec.ops.cpu.launch import kernel
from seafec.ops.cpu.layout import transpose
from seafec.ops.cpu.patches import RUN, SLAB, Grid, add_outer_products, filtered, locate, task_region
from seafec.ops.cpu.prefetch import prefetch
from seafec.ops.cpu.simd import (
    LANES,
    LOG2E,
    ONE,
    Count,
    Floats,
    Pointers,
    Vectors,
    accumulate,
    clear,
    exp2,
    full,
    inline,
    load,
    load_strided,
    maximum,
    minimum,
    sqrt,
    stack,
    stack_pointers,
    store,
    store_strided,
    total,
    where_positive,
)

# The rows that follow one for each tap of the patch.
SHIFTS, ATTEND, HIGHEST, LOWEST, EXTRA_ROWS = range(5)


@inline
def block_of(weights: Floats, channel: int, taps: Count) -> Floats:
    return weights + channel * (len(taps) + EXTRA_ROWS) * len(taps)


@inline
def _row(block: Floats, name: int, taps: Count) -> Floats:
    return block + (len(taps) + name) * len(taps) * LANES


@kernel
def pack(
    task: int, weights: Floats, expand: Floats, attend: Floats, shifts: Floats, norms: Floats, norms_step: int,
    eps: float, normed: int, channels: int, taps: Count,
) -> None:  # fmt: skip
    """Fold in the norm, whose weight, bias, mean and variance lie `norms_step` apart, or else add the identity."""
    count, row, first = len(taps), len(taps) * LANES, task * LANES * len(taps)
    block, lanes = block_of(weights, task * LANES, taps), min(LANES, channels - task * LANES)
    staged = stack(4 * row)
    if normed:
        for index in range(4):
            transpose(staged + index * row, LANES, norms + index * norms_step + first, count, lanes, count)
        gain = load(staged, taps) / sqrt(load(staged + 3 * row, taps) + max(eps, 1e-37))
        store(_row(block, SHIFTS, taps), load(staged + row, taps) - load(staged + 2 * row, taps) * gain)
    else:
        gain = full(1.0, taps)
        transpose(_row(block, SHIFTS, taps), LANES, shifts + first, count, lanes, count)
    for tap in range(count):
        transpose(block + tap * LANES, row, expand + (first + tap) * count, count * count, lanes, count)
        if not normed:
            accumulate(block + tap * (row + LANES), full(1.0, ONE))
    for tap in range(count):
        store(block + tap * row, load(block + tap * row, taps) * gain)
    logits = _row(block, ATTEND, taps)
    transpose(logits, LANES, attend + first, count, lanes, count)
    store(logits, load(logits, taps) * (LOG2E / count))  # so that it turns a patch's sum into a power of two
    highest = lowest = load(logits, ONE)
    for tap in range(count):
        highest, lowest = (
            maximum(load(logits + tap * LANES, ONE), highest),
            minimum(load(logits + tap * LANES, ONE), lowest),
        )
    store(_row(block, HIGHEST, taps), highest + full(0.0, taps))
    store(_row(block, LOWEST, taps), lowest + full(0.0, taps))


@inline
def features_and_attention(
    block: Floats, patch: Pointers, lane: int, slope: float, taps: Count
) -> tuple[Vectors, Vectors, Vectors]:
    """The features, the softmax over taps, and the patch's sum."""
    z, summed = filtered(block, patch, lane, taps)
    largest = maximum(load(_row(block, HIGHEST, taps), ONE) * summed, load(_row(block, LOWEST, taps), ONE) * summed)
    scores = exp2(load(_row(block, ATTEND, taps), taps) * summed - largest)
    return _prelu(z, slope), scores * (1.0 / total(scores)), summed


@inline
def _prelu(z: Vectors, slope: float) -> Vectors:
    return z + minimum(z, 0.0) * (slope - 1)


@kernel
def sum_features(task: int, sums: Floats, x: Floats, weights: Floats, slope: float, grid: Grid, taps: Count) -> None:
    """Each band's sum of the features, as (bands, blocks, taps, LANES)."""
    band, _, start, stop, low, high = task_region(task, 0, grid)
    table = stack_pointers((stop - start) * len(taps))
    locate(table, x + low, clear(stack(SLAB), SLAB), grid, start, stop - start, taps)
    for channel in range(low, high, LANES):
        target = clear(sums + (band * grid.pitch + channel) * len(taps), len(taps) * LANES)
        for pixel in range(stop - start):
            z, _ = filtered(block_of(weights, channel, taps), table + pixel * len(taps), channel - low, taps)
            accumulate(target, _prelu(z, slope))


@inline
def _prefetch_next_run(columns: Floats, grid: Grid, taps: Count) -> None:
    for tap in range(len(taps)):
        prefetch(columns + (RUN * len(taps) + tap) * grid.pitch)


@kernel
def attention_backward(
    task: int, columns: Floats, grads: Floats, summed_grads: Floats, gate_sums: Floats, attend_sums: Floats,
    x: Floats, weights: Floats, gate: Floats, slope: float, grid: Grid, first_band: int, first_pixel: int, taps: Count,
) -> None:  # fmt: skip
    """Fill `columns`, and turn their `grads` into those of the features, the patch sums, the gate and `attend`."""
    band, sample, start, stop, low, high = task_region(task, first_band, grid)
    table, zeros, width = stack_pointers(RUN * len(taps)), clear(stack(SLAB), SLAB), len(taps) * grid.pitch
    for run in range(start, stop, RUN):
        count = min(RUN, stop - run)
        locate(table, x + low, zeros, grid, run, count, taps)
        for channel in range(low, high, LANES):
            block, gates = block_of(weights, channel, taps), gate + sample * width + channel * len(taps)
            partial = band * width + channel * len(taps)
            for pixel in range(count):
                features, attention, summed = features_and_attention(
                    block, table + pixel * len(taps), channel - low, slope, taps
                )
                at = (run + pixel - first_pixel) * width + channel
                _prefetch_next_run(grads + at, grid, taps)
                _prefetch_next_run(columns + at, grid, taps)
                weighted = load_strided(grads + at, taps, grid.pitch) * attention
                store_strided(columns + at, features * load(gates, taps) * attention, grid.pitch)
                store_strided(grads + at, weighted * load(gates, taps), grid.pitch)
                d_gate = weighted * features
                accumulate(gate_sums + partial, d_gate)
                shares = d_gate * load(gates, taps)
                d_logits = shares - attention * total(shares)
                accumulate(attend_sums + partial, d_logits * summed)
                d_summed = total(d_logits * load(_row(block, ATTEND, taps), taps)) * (1 / LOG2E)
                store(summed_grads + (run + pixel - first_pixel) * grid.pitch + channel, d_summed)


@kernel
def features_backward(
    task: int, grads: Floats, weight_sums: Floats, summed_grads: Floats, mean_grads: Floats,
    x: Floats, weights: Floats, slope: float, grid: Grid, first_sample: int, taps: Count,
) -> None:  # fmt: skip
    """Turn the features' `grads` into the patches'.

    `weight_sums` is laid out like `weights` for each band, with the slope's gradient in the row of `attend`.
    """
    band, sample, start, stop, low, high = task_region(task, first_sample * grid.bands, grid)
    row, width, first_pixel = len(taps) * LANES, len(taps) * grid.pitch, first_sample * grid.pixels
    table, zeros, patches, staged = (
        stack_pointers(RUN * len(taps)),
        clear(stack(SLAB), SLAB),
        stack(RUN * row),
        stack(RUN * row),
    )
    for run in range(start, stop, RUN):
        count = min(RUN, stop - run)
        locate(table, x + low, zeros, grid, run, count, taps)
        for channel in range(low, high, LANES):
            block = block_of(weights, channel, taps)
            sums = block_of(weight_sums, (band - first_sample * grid.bands) * grid.pitch + channel, taps)
            through_gate = mean_grads + sample * width + channel * len(taps)
            for pixel in range(count):
                patch, at = table + pixel * len(taps), (run + pixel - first_pixel) * width + channel
                z, _ = filtered(block, patch, channel - low, taps)
                _prefetch_next_run(grads + at, grid, taps)
                d_features = load_strided(grads + at, taps, grid.pitch) + load(through_gate, taps)
                accumulate(_row(sums, ATTEND, taps), total(d_features * minimum(z, 0.0)))
                dz = where_positive(z, d_features, d_features * slope)
                accumulate(_row(sums, SHIFTS, taps), dz)
                store(staged + pixel * row, dz)
                d_summed = load(summed_grads + (run + pixel - first_pixel) * grid.pitch + channel, ONE)
                for tap in range(len(taps)):
                    store(patches + pixel * row + tap * LANES, load(patch[tap] + (channel - low), ONE))
                    store(grads + at + tap * grid.pitch, total(load(block + tap * row, taps) * dz) + d_summed)
            add_outer_products(sums, patches, staged, count, taps)
