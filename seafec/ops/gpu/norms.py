# mypy: ignore-errors
"""MEFE's BatchNorms, with the ReLU or the sigmoid after each. Sums are float64 and carry their own count."""

import triton
import triton.language as tl

from seafec.ops.gpu import segments
from seafec.ops.gpu.common import branch_weights, column_sums, octets
from seafec.ops.gpu.plan import kernel
from seafec.ops.gpu.segments import load, store


@triton.jit
def total_sums(partial, rows, index, scales, channel, each, ROWS: tl.constexpr):
    """One scale's three sums, over the programs that wrote them."""
    pitch, row = octets(each + 7), tl.arange(0, 4)
    entry = tl.reshape((index * 3 + row[None, :]) * pitch + channel[:, None], [channel.shape[0] * 4])
    mask = tl.reshape((row < 3)[None, :] & (channel < each)[:, None], [channel.shape[0] * 4])
    sums = column_sums(partial + entry, mask, rows, scales * 3 * pitch, ROWS)
    even, odd = tl.split(tl.reshape(sums, [channel.shape[0], 2, 2]))
    first, count = tl.split(even)
    return first, tl.split(odd)[0], tl.maximum(count, 1.0)


@kernel()
def fold_norms(
    affine, batch_statistics, partial, gamma, beta, running_mean, running_var, first_norm, rows, batched, each,
    norm_start, norm_width, EPS: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Fill `affine` for the norms from `first_norm` on. Those with a bit in `batched` use the sums in `partial`."""
    channel, pitch = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), octets(each + 7)
    norm, mask = first_norm + tl.program_id(1), channel < each
    feature = norm_start + norm * each + channel
    mean = tl.load(running_mean + feature, mask, 0.0).to(tl.float32)
    variance = tl.load(running_var + feature, mask, 1.0).to(tl.float32)
    if partial is not None:  # noqa: SIM102, since this test is made when compiling and the next when running
        if (batched >> tl.program_id(1)) & 1:
            first, second, count = total_sums(partial, rows, tl.program_id(1), tl.num_programs(1), channel, each, ROWS)
            squares = segments.relu(second - first * first / count)
            mean, variance = (first / count).to(tl.float32), (squares / count).to(tl.float32)
            unbiased = (squares / tl.maximum(count - 1, 1.0)).to(tl.float32)
            tl.store(batch_statistics + feature, mean, mask)
            tl.store(batch_statistics + norm_width + feature, unbiased, mask)
    for i in tl.static_range(len(EPS)):
        variance += tl.where(i == norm, EPS[i], 0.0)
    inverse = tl.where(mask, 1 / tl.sqrt(variance), 0.0)
    gain = tl.load(gamma + feature, mask, 0.0).to(tl.float32) * inverse
    rows_of_affine = gain, tl.load(beta + feature, mask, 0.0).to(tl.float32) - gain * mean, mean, inverse
    for i in tl.static_range(4):
        tl.store(affine + (norm * 4 + i) * pitch + channel, rows_of_affine[i], channel < pitch)


@triton.jit
def through_activation(upstream, values, norm, SIGMOID: tl.constexpr):
    """The gradient at the norm's output, the norm's standardised input, and the activation's output."""
    normed, standard = segments.normed(values, norm), (values - norm[2]) * norm[3]
    if SIGMOID:
        active = tl.sigmoid(normed)
        grads = upstream * active * (1 - active)
    else:
        active, grads = segments.relu(normed), tl.where(normed <= 0, 0.0, upstream)
    return grads, standard, active


@kernel("upstream", "source", "affine", "features")
def norm_gradient_sums(
    upstream, source, affine, features, partial, logit, start, batch, out_height, out_width, each,
    SCALES: tl.constexpr, GRID: tl.constexpr, FULL: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Partial sums of the gradients of beta and gamma. The last norm also turns `features` into what `fuse` read."""
    first, high, wide, _ = segments.segment(tl.program_id(2), batch, out_height, out_width, SCALES, GRID, FULL)
    channel, pitch = segments.channel_block(each, CHANNELS)
    norm, weight = segments.norm_rows(affine, tl.program_id(2), channel, pitch), branch_weights(logit, start, True)[1]
    betas, gammas, count = tl.zeros([ROWS, CHANNELS], tl.float32), tl.zeros([ROWS, CHANNELS], tl.float32), 0
    for begin in range(tl.program_id(0) * ROWS, batch * high * wide, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        offsets, exists = segments.offsets(first, row, channel, pitch), row < batch * high * wide
        above = load(upstream + offsets, exists, channel < pitch)
        grads, standard, active = through_activation(above, load(source + offsets, exists, channel < pitch), norm, FULL)
        betas, gammas = betas + grads, gammas + grads * standard
        count += tl.minimum(batch * high * wide - begin, ROWS)
        if FULL:
            enhanced = load(features + offsets, exists, channel < pitch) + active
            store(features + offsets, enhanced * weight, exists, channel < pitch)
    segments.store_sums(partial, tl.sum(betas, 0), tl.sum(gammas, 0), count, channel, pitch)


@kernel()
def fold_norm_gradients(
    partial, shared, means, gamma_grad, beta_grad, first_norm, rows, batched, each, norm_start,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The gradients of beta and gamma, and in `means` their means over the batch, which `shared` may widen."""
    channel, pitch, index = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), octets(each + 7), tl.program_id(1)
    betas, gammas, count = total_sums(partial, rows, index, tl.num_programs(1), channel, each, ROWS)
    feature = norm_start + (first_norm + index) * each + channel
    tl.store(beta_grad + feature, betas.to(tl.float32), channel < each)
    tl.store(gamma_grad + feature, gammas.to(tl.float32), channel < each)
    if shared is not None:
        betas, gammas, count = total_sums(shared, 1, index, tl.num_programs(1), channel, each, ROWS)
    is_batched = (batched >> index) & 1 == 1
    tl.store(means + index * 2 * pitch + channel, tl.where(is_batched, betas / count, 0.0), channel < pitch)
    tl.store(means + (index * 2 + 1) * pitch + channel, tl.where(is_batched, gammas / count, 0.0), channel < pitch)


@kernel("upstream", "source", "affine", "means", "target")
def norm_backward(
    upstream, source, affine, means, target, batch, out_height, out_width, each,
    SCALES: tl.constexpr, GRID: tl.constexpr, FULL: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The gradient of the norm's input."""
    index = tl.program_id(2)
    first, high, wide, _ = segments.segment(index, batch, out_height, out_width, SCALES, GRID, FULL)
    channel, pitch = segments.channel_block(each, CHANNELS)
    norm = segments.norm_rows(affine, index, channel, pitch)
    beta_mean = tl.load(means + index * 2 * pitch + channel, channel < pitch)[None, :]
    gamma_mean = tl.load(means + (index * 2 + 1) * pitch + channel, channel < pitch)[None, :]
    for begin in range(tl.program_id(0) * ROWS, batch * high * wide, tl.num_programs(0) * ROWS):
        row = begin + tl.arange(0, ROWS)
        offsets, exists = segments.offsets(first, row, channel, pitch), row < batch * high * wide
        above = load(upstream + offsets, exists, channel < pitch)
        values = load(source + offsets, exists, channel < pitch)
        grads, standard, _active = through_activation(above, values, norm, FULL)
        store(target + offsets, (grads - beta_mean - standard * gamma_mean) * norm[0], exists, channel < pitch)
