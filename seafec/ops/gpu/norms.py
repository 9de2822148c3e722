# mypy: ignore-errors
"""BatchNorm, for both branches. `norms` has a row for each normalised feature, in the order of `Spec`."""

import triton
import triton.language as tl
from torch import Tensor

from seafec.ops.gpu.launch import Pass, at, kernel, load


def fold(step: Pass, moments: Tensor | None, first: int, count: int, each: int, filters: Tensor | None = None) -> None:
    """Fill `norms` and `statistics` for `count` norms of `each` features, from the norm at index `first`.

    `moments` is (streams, 3, pitch): each thread's count, mean and sum of squared deviations. SCARF's norm also goes
    into its `filters`.
    """
    streams, _, pitch = (0, 0, 0) if moments is None else moments.shape
    own = {"first": sum(step.widths[:first]), "EPS": step.eps[first:][:count], "BATCHED": step.batched[first:][:count]}
    sums = {"moments": moments, "streams": streams, "pitch": pitch}
    step.launch(fold_norms, count * each, filters=filters, each=each, LANES=4, **own, **sums)


@kernel
def fold_norms(
    norms, statistics, filters, moments, gamma, beta, running_mean, running_var, streams, pitch, first, each,
    norm_width, EPS: tl.constexpr, BATCHED: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    column = tl.program_id(0) * LANES + tl.arange(0, LANES)
    feature, live = first + column, column < each * len(EPS)
    eps, batched = tl.full([LANES], 1.0, tl.float32), column < 0
    for index in tl.static_range(len(EPS)):
        eps = tl.where(column // each == index, EPS[index], eps)
        if BATCHED[index]:
            batched |= column // each == index
    mean, variance = load(running_mean + feature, live), load(running_var + feature, live)
    unbiased, share = variance, tl.zeros([LANES], tl.float32)
    if moments is not None:
        # In float64, the mean's square cancels without loss even where a map is flat.
        counts = tl.zeros([128, LANES], tl.float64)
        sums, squares = counts, counts
        for start in range(0, streams, 128):
            stream = start + tl.arange(0, 128)[:, None]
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
        share = tl.where(batched, 1 / total.to(tl.float32), 0.0)
    tl.store(statistics + feature, mean, live)
    tl.store(statistics + norm_width + feature, unbiased, live)
    inverse = 1 / tl.sqrt(variance + eps)
    row = mean, load(gamma + feature, live) * inverse, load(beta + feature, live), inverse, share
    for index in tl.static_range(5):
        tl.store(norms + feature * 5 + index, row[index], live)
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
def load_norm(norms, feature):
    """The mean, the gain, beta, 1 / deviation, and one value's share in the statistics (0 for running ones)."""
    return [tl.load(norms + feature * 5 + index) for index in (0, 1, 2, 3, 4)]


@triton.jit
def normalize(values, norm):
    return (values - norm[0]) * norm[1] + norm[2]


@triton.jit
def through_statistics(norm, beta_grad, gamma_grad):
    """The batch statistics take `offset + slope * (value - mean)` from the gradient at the norm's output."""
    return beta_grad * norm[4], gamma_grad * norm[4] * norm[3]


@triton.jit
def add_moment(moments, values, valid):
    """Welford's step, which does not cancel where the mean dwarfs the deviation."""
    count, mean, squares = moments
    count += tl.where(valid, 1.0, 0.0)
    deviation = tl.where(valid, values - mean, 0.0)
    change = deviation / tl.maximum(count, 1.0)
    return count, mean + change, squares + deviation * (deviation - change)
