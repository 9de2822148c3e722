# mypy: ignore-errors
"""BatchNorm, for both branches. A norm's table has the five rows of `load_norm`, and a column for each feature."""

import triton
import triton.language as tl
from torch import Tensor

from seafec.ops.gpu.launch import Pass, at, channel_at, kernel, load


def fold(
    step: Pass, table: Tensor, moments: Tensor | None, first: int, count: int, each: int, filters: Tensor | None = None
) -> None:
    """Fill `table` and `statistics` for `count` norms of `each` features, from the norm at index `first`.

    `moments` is (streams, 3, pitch): each thread's count, mean and sum of squared deviations. SCARF's norm also goes
    into its `filters`.
    """
    own = {"first": sum(step.widths[:first]), "EPS": step.eps[first:][:count], "BATCHED": step.batched[first:][:count]}
    sums = {"moments": moments, "streams": 0 if moments is None else len(moments), "pitch": table.shape[1]}
    step.launch(fold_norms, table.shape[1], table=table, filters=filters, each=each, LANES=4, **own, **sums)


@kernel
def fold_norms(
    table, statistics, filters, moments, gamma, beta, running_mean, running_var, streams, pitch, first, each,
    norm_width, EPS: tl.constexpr, BATCHED: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    column, share = tl.program_id(0) * LANES + tl.arange(0, LANES), pitch // len(EPS)
    channel, real = channel_at(column, each, share)
    feature, live = first + channel, real & (column < pitch)
    eps, batched = tl.full([LANES], 1.0, tl.float32), column < 0
    for index in tl.static_range(len(EPS)):
        eps = tl.where(column // share == index, EPS[index], eps)
        if BATCHED[index]:
            batched |= column // share == index
    mean, variance = load(running_mean + feature, live), load(running_var + feature, live)
    unbiased, portion = variance, tl.zeros([LANES], tl.float32)
    if moments is not None:
        # In float64, the mean's square cancels without loss even where a map is flat.
        counts = tl.zeros([256, LANES], tl.float64)
        sums, squares = counts, counts
        for start in range(0, streams, 256):
            stream = start + tl.arange(0, 256)[:, None]
            pointers, mask = moments + at(stream, 3 * pitch, column[None, :]), (stream < streams) & live[None, :]
            count, centre = load(pointers, mask).to(tl.float64), load(pointers + pitch, mask).to(tl.float64)
            counts, sums = counts + count, sums + count * centre
            squares += count * centre * centre + load(pointers + 2 * pitch, mask).to(tl.float64)
        total = tl.maximum(tl.sum(counts, 0), 1.0)
        average = tl.sum(sums, 0) / total
        deviations = tl.abs(tl.sum(squares, 0) - total * average * average)
        mean = tl.where(batched, average.to(tl.float32), mean)
        variance = tl.where(batched, (deviations / total).to(tl.float32), variance)
        unbiased = tl.where(batched, (deviations / tl.maximum(total - 1, 1.0)).to(tl.float32), unbiased)
        portion = tl.where(batched, 1 / total.to(tl.float32), 0.0)
    tl.store(statistics + feature, mean, live)
    tl.store(statistics + norm_width + feature, unbiased, live)
    inverse = 1 / tl.sqrt(variance + eps)
    row = mean, load(gamma + feature, live) * inverse, load(beta + feature, live), inverse, portion
    for index in tl.static_range(5):
        tl.store(table + index * pitch + column, tl.where(live, row[index], 0.0), column < pitch)
    if filters is not None:
        for index in tl.static_range(3):
            slot = filter_slot(column // len(TAPS), column % len(TAPS), len(TAPS) + index, TAPS)
            tl.store(filters + slot, row[index], live)


@triton.jit
def filter_slot(channel, tap, index, TAPS: tl.constexpr):
    """Where `filters` holds a tap's weights and then its mean, gain and beta, which fill whole quads.

    The order is (channel // 32, tap, quad, channel % 32, 4): a thread loads quads at constant offsets from one address.
    """
    return (channel // 32 * len(TAPS) + tap) * 32 * (len(TAPS) + 3) + index // 4 * 128 + channel % 32 * 4 + index % 4


@triton.jit
def load_norm(table, pitch, column):
    """The mean, the gain, beta, 1 / deviation, and one value's share in the statistics (0 for running ones)."""
    return [tl.load(table + index * pitch + column) for index in (0, 1, 2, 3, 4)]


@triton.jit
def normalize(values, norm):
    return (values - norm[0]) * norm[1] + norm[2]


@triton.jit
def through_statistics(norm, beta_grad, gamma_grad):
    """The batch statistics take `offset + slope * (value - mean)` from the gradient at the norm's output."""
    return beta_grad * norm[4], gamma_grad * norm[4] * norm[3]


@triton.jit
def add_moment(moments, values, count, valid):
    """Welford's step, which does not cancel where the mean dwarfs the deviation. `count` includes the new values."""
    mean, squares = moments
    portion = tl.where(valid, 1 / tl.maximum(count, 1.0), 0.0)
    deviation = values - mean
    return mean + deviation * portion, squares + deviation * tl.where(valid, 1 - portion, 0.0) * deviation
