"""MEFE's batch norms, over rows of channels.

An `affine` table has, for each of three stages, the rows GAIN, SHIFT, MEAN and INVERSE, each (scales, pitch).
"""

from seafec.ops.cpu.mefe.scales import Maps, pooled_map
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    Floats,
    Integers,
    Pointers,
    Vectors,
    full,
    load,
    load_first,
    maximum,
    share,
    sigmoid,
    sqrt,
    store,
    store_first,
    where_positive,
)
from seafec.ops.cpu.runtime.sums import sum_of_parts

GAIN, SHIFT, MEAN, INVERSE = range(4)
ROWS = 256  # of a task


@kernel
def fold(task: int, affine: Floats, norms: Pointers, eps: Floats, stages: int, maps: Maps) -> None:
    """Fill the table from each stage's and scale's weight, bias, mean and variance."""
    width = maps.scales * maps.pitch
    for entry in range(stages * maps.scales):
        stage, index = divmod(entry, maps.scales)
        for block in range(0, maps.each, LANES):
            norm, count = norms + 4 * entry, maps.each - block
            mean = load_first(norm[2] + block, count)
            inverse = 1.0 / sqrt(load_first(norm[3] + block, count) + max(eps[entry], 1e-37))
            gain = load_first(norm[0] + block, count) * inverse
            target = affine + 4 * stage * width + index * maps.pitch + block
            store(target + GAIN * width, gain)
            store(target + SHIFT * width, load_first(norm[1] + block, count) - mean * gain)
            store(target + MEAN * width, mean)
            store(target + INVERSE * width, inverse)


@inline
def normalized(x: Vectors, affine: Floats, width: int) -> Vectors:
    return x * load(affine + GAIN * width, ONE) + load(affine + SHIFT * width, ONE)


@kernel
def rectify(task: int, out: Floats, cells: Floats, affine: Floats, scales: Integers, maps: Maps) -> None:
    """The norm and the ReLU of a stripe of one sample's pooled maps."""
    sample, stripe = divmod(task, maps.tiles_down)
    for index in range(maps.scales):
        first, rows, columns = pooled_map(scales, index, sample, maps)
        start, stop = share(rows * columns, stripe, maps.tiles_down)
        for cell in range(first + start, first + stop):
            for block in range(0, maps.pitch, LANES):
                at, table = cell * maps.pitch + block, affine + index * maps.pitch + block
                store(out + at, maximum(normalized(load(cells + at, ONE), table, maps.scales * maps.pitch), 0.0))


@kernel
def sum_deviations(task: int, sums: Floats, rows: Floats, count: int, pitch: int) -> None:
    """A task's sums, and its sums of squares about its own means, as (tasks, 2, pitch)."""
    start, stop = task * ROWS, min((task + 1) * ROWS, count)
    for block in range(0, pitch, LANES):
        summed, squares = full(0.0, ONE), full(0.0, ONE)
        for row in range(start, stop):
            summed += load(rows + row * pitch + block, ONE)
        mean = summed * (1 / (stop - start))
        for row in range(start, stop):
            deviation = load(rows + row * pitch + block, ONE) - mean
            squares += deviation * deviation
        store(sums + 2 * task * pitch + block, summed)
        store(sums + (2 * task + 1) * pitch + block, squares)


@kernel
def finish_statistics(
    task: int, means: Floats, variances: Floats, unbiased: Floats, sums: Floats, count: int, pitch: int, maps: Maps
) -> None:
    """Combine one scale's sums in double precision."""
    for channel in range(task * maps.each, (task + 1) * maps.each):
        column = sums + task * (maps.pitch - maps.each) + channel
        mean, squares = 0.0, 0.0
        for start in range(0, count, ROWS):
            mean += column[2 * (start // ROWS) * pitch] / count
        for start in range(0, count, ROWS):
            size, at = min(ROWS, count - start), 2 * (start // ROWS) * pitch
            squares += column[at + pitch] + size * (column[at] / size - mean) ** 2
        means[channel], variances[channel] = mean, squares / count
        unbiased[channel] = squares / max(count - 1, 1)


@inline
def _before_activation(x: Vectors, grad: Vectors, affine: Floats, width: int, gated: int) -> tuple[Vectors, Vectors]:
    """The gradient of the norm's output, and the standardised input."""
    y = normalized(x, affine, width)
    if gated:
        value = sigmoid(y)
        grad = grad * value * (1.0 - value)
    else:
        grad = where_positive(y, grad, full(0.0, ONE))
    return grad, (x - load(affine + MEAN * width, ONE)) * load(affine + INVERSE * width, ONE)


@kernel
def sum_gradients(
    task: int, sums: Floats, rows: Floats, grads: Floats, affine: Floats, width: int, count: int, pitch: int, gated: int
) -> None:
    """The gradients of a norm's weight and bias, as (tasks, 2, pitch), behind a sigmoid if `gated` or a ReLU."""
    for block in range(0, pitch, LANES):
        d_weight, d_bias = full(0.0, ONE), full(0.0, ONE)
        for row in range(task * ROWS, min((task + 1) * ROWS, count)):
            at = row * pitch + block
            grad, standard = _before_activation(
                load(rows + at, ONE), load(grads + at, ONE), affine + block, width, gated
            )
            d_weight, d_bias = d_weight + grad * standard, d_bias + grad
        store(sums + 2 * task * pitch + block, d_weight)
        store(sums + (2 * task + 1) * pitch + block, d_bias)


@kernel
def finish_gradients(
    task: int, d_weight: Floats, d_bias: Floats, totals: Floats, sums: Floats, parts: int, pitch: int, maps: Maps
) -> None:
    """Add up one scale's sums, for `input_gradients` and for the parameters."""
    for row in range(2):
        for block in range(0, maps.pitch, LANES):
            at = row * pitch + task * maps.pitch + block
            summed = sum_of_parts(sums + at, parts, 2 * pitch, LANES)
            store(totals + at, summed)
            store_first((d_bias if row else d_weight) + task * maps.each + block, summed, maps.each - block)


@kernel
def input_gradients(
    task: int, out: Floats, totals: Floats, weight: float,
    rows: Floats, grads: Floats, affine: Floats, width: int, count: int, pitch: int, gated: int,
) -> None:  # fmt: skip
    """`weight` is each row's part in the statistics: 1 / count for a batch's, and 0 for running ones."""
    for row in range(task * ROWS, min((task + 1) * ROWS, count)):
        for block in range(0, pitch, LANES):
            at = row * pitch + block
            grad, standard = _before_activation(
                load(rows + at, ONE), load(grads + at, ONE), affine + block, width, gated
            )
            if weight:
                grad -= (standard * load(totals + block, ONE) + load(totals + pitch + block, ONE)) * weight
            store(out + at, grad * load(affine + GAIN * width + block, ONE))
