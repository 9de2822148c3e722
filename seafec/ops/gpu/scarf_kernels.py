# mypy: ignore-errors
"""SCARF's kernels. A stream is a band of one image's output rows, and each pass rebuilds the features from `x`.

A list holds one value for each tap. `columns` has a row for each output pixel, in (group, tap, channel) order.
"""

import triton
import triton.language as tl

from seafec.ops.gpu.launch import at, kernel, lanes, load, store_sums
from seafec.ops.gpu.norms import add_moment, filter_slot, load_norm, normalize, through_statistics


@triton.jit
def load_patch(x, image, row, column, channel, valid, sizes, SIZE: tl.constexpr):
    channels, height, width, stride, padding, dilation = sizes
    patch = []
    for down in tl.static_range(SIZE):
        top = row * stride - padding + down * dilation
        line, inside = x + at((image * height + top) * width, channels, channel), valid & (top >= 0) & (top < height)
        for across in tl.static_range(SIZE):
            left = column * stride - padding + across * dilation
            patch += [load(line + at(left, channels, 0), inside & (left >= 0) & (left < width))]
    return patch


@triton.jit
def load_filter(filters, channel, tap: tl.constexpr, TAPS: tl.constexpr):
    """A tap's weights, and its norm."""
    values = []
    for quad in tl.static_range((len(TAPS) + 3) // 4):
        pointers = filters + filter_slot(channel, 0, 0, TAPS)[:, None] + tl.arange(0, 4)[None, :]
        four = tl.load(pointers + (tap * (len(TAPS) + 3) + 4 * quad) * 32)
        even, odd = tl.split(tl.reshape(four, [channel.shape[0], 2, 2]))
        even, odd = tl.split(even), tl.split(odd)
        values += [even[0], odd[0], even[1], odd[1]]
    return values[: len(TAPS)], values[len(TAPS) :]


@triton.jit
def dot(left, right):
    total = left[0] * right[0]
    for index in tl.static_range(1, len(left)):
        total += left[index] * right[index]
    return total


@triton.jit
def average(values):
    total = values[0]
    for index in tl.static_range(1, len(values)):
        total += values[index]
    return total * (1 / len(values))


@triton.jit
def attention_of(mean, attend):
    """The softmax over the taps, times their number."""
    top = mean * attend[0]
    for tap in tl.static_range(1, len(attend)):
        top = tl.maximum(top, mean * attend[tap])
    scores = [tl.exp(mean * weight - top) for weight in attend]
    scale = 1 / average(scores)
    return [score * scale for score in scores]


@triton.jit
def load_neighbour(values, feature, channels, valid, TAPS: tl.constexpr):
    """The gate's filter runs over features in (channel, tap) order, and sums lie in (tap, channel) order."""
    inside = valid & (feature >= 0) & (feature < channels * len(TAPS))
    return load(values + (feature % len(TAPS) * channels + feature // len(TAPS)), inside)


@triton.jit
def gates_of(image_sums, eca, image, channel, channels, pixels, span, live, TAPS: tl.constexpr):
    sums = image_sums + at(image, 3 * len(TAPS) * channels, 0)
    logits = [tl.zeros_like(channel).to(tl.float32) for _ in tl.tuple(TAPS)]
    for index in range(span):
        weight, first = tl.load(eca + index) / pixels, channel * len(TAPS) + index - span // 2
        logits = [
            logits[tap] + weight * load_neighbour(sums, first + tap, channels, live, TAPS) for tap in tl.tuple(TAPS)
        ]
    return [2 * tl.sigmoid(logit) for logit in logits]


@kernel
def tap_moments(
    x, filters, partial, streams, bands, band_rows, channels, height, width, out_height, out_width, stride, padding,
    dilation, SIZE: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    stream, channel, live = lanes(streams, channels, LANES)
    sizes, zero = (channels, height, width, stride, padding, dilation), tl.zeros([LANES], tl.float32)
    weights, moments = (
        [load_filter(filters, channel, tap, TAPS)[0] for tap in tl.tuple(TAPS)],
        [(zero, zero, zero) for _ in tl.tuple(TAPS)],
    )
    for band_row in range(band_rows):
        row = stream % bands * band_rows + band_row
        valid = live & (row < out_height)
        for column in range(out_width):
            patch = load_patch(x, stream // bands, row, column, channel, valid, sizes, SIZE)
            moments = [add_moment(moments[tap], dot(weights[tap], patch), valid) for tap in tl.tuple(TAPS)]
    for tap in tl.static_range(len(TAPS)):
        store_sums(partial, moments[tap], stream, 3, channels * len(TAPS), channel * len(TAPS) + tap, live)


@kernel
def feature_sums(
    x, filters, slope, kept, partial, streams, bands, band_rows, channels, height, width, out_height,
    out_width, stride, padding, dilation, SIZE: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The sums of the features, for the gate, and of their derivatives by beta and gamma, for its gradient."""
    stream, channel, live = lanes(streams, channels, LANES)
    sizes, leak = (channels, height, width, stride, padding, dilation), tl.load(slope) + kept
    taps, features = (
        [load_filter(filters, channel, tap, TAPS) for tap in tl.tuple(TAPS)],
        [tl.zeros([LANES], tl.float32) for _ in tl.tuple(TAPS)],
    )
    by_beta, by_gamma = features, features
    for band_row in range(band_rows):
        row = stream % bands * band_rows + band_row
        valid = live & (row < out_height)
        for column in range(out_width):
            patch = load_patch(x, stream // bands, row, column, channel, valid, sizes, SIZE)
            raw = [dot(taps[tap][0], patch) for tap in tl.tuple(TAPS)]
            normed = [normalize(raw[tap], taps[tap][1]) for tap in tl.tuple(TAPS)]
            slopes = [tl.where(valid, tl.where(value > 0, 1.0, leak), 0.0) for value in normed]
            features = [features[tap] + slopes[tap] * normed[tap] for tap in tl.tuple(TAPS)]
            by_beta = [by_beta[tap] + slopes[tap] for tap in tl.tuple(TAPS)]
            by_gamma = [by_gamma[tap] + slopes[tap] * (raw[tap] - taps[tap][1][0]) for tap in tl.tuple(TAPS)]
    store_sums(partial, features + by_beta + by_gamma, stream, 3 * len(TAPS), channels, channel, live)


@kernel
def fill_columns(
    x, filters, slope, kept, attend, eca, image_sums, columns, first_stream, first_line, streams, bands,
    band_rows, channels, grouped, span, height, width, out_height, out_width, stride, padding, dilation, depth,
    SIZE: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Attention times gate times features, for a slice of the streams."""
    stream, channel, live = lanes(streams, channels, LANES)
    image, band = (first_stream + stream) // bands, (first_stream + stream) % bands
    sizes, leak = (channels, height, width, stride, padding, dilation), tl.load(slope) + kept
    gates = gates_of(image_sums, eca, image, channel, channels, out_height * out_width, span, live, TAPS)
    taps = [load_filter(filters, channel, tap, TAPS) for tap in tl.tuple(TAPS)]
    logit_weights = [tl.load(attend + channel * len(TAPS) + tap) for tap in tl.tuple(TAPS)]
    place = channel // grouped * grouped * len(TAPS) + channel % grouped
    for band_row in range(band_rows):
        row = band * band_rows + band_row
        valid, first_pixel = live & (row < out_height), (image * out_height + row - first_line) * out_width
        for column in range(out_width):
            patch = load_patch(x, image, row, column, channel, valid, sizes, SIZE)
            attention = attention_of(average(patch), logit_weights)
            pointers = columns + at(first_pixel + column, depth, place)
            for tap in tl.static_range(len(TAPS)):
                normed = normalize(dot(taps[tap][0], patch), taps[tap][1])
                tl.store(pointers, attention[tap] * gates[tap] * tl.where(normed > 0, normed, normed * leak), valid)
                pointers += grouped


@triton.jit
def store_strips(strips, grads, line, column, channel, valid, finished, sizes, SIZE: tl.constexpr):
    """Write the gradients of a patch's first `finished` columns, which no later patch of this row reads."""
    channels, _, width, stride, padding, dilation = sizes
    for across in tl.static_range(SIZE):
        left = column * stride - padding + across * dilation
        if (across < finished) & (left >= 0) & (left < width):
            pointers = strips + at(line * width + left, SIZE * channels, channel)
            for down in tl.static_range(SIZE):
                tl.store(pointers + down * channels, grads[down * SIZE + across], valid)


@triton.jit
def added(sums, tap: tl.constexpr, value):
    return sums[:tap] + [sums[tap] + value] + sums[tap + 1 :]  # noqa: RUF005


@triton.jit
def shifted(grads, tap: tl.constexpr, hop, SIZE: tl.constexpr):
    """What a tap of the next patch has received so far, which was `hop` taps further on in this one."""
    grad = tl.zeros_like(grads[0])
    for places in tl.static_range(1, SIZE - tap % SIZE):
        grad = tl.where(hop == places, grads[tap + places], grad)
    return grad


@kernel
def tap_gradients(
    x, filters, slope, kept, attend, eca, image_sums, columns, mean_grads, norm_grads, strips,
    partial, first_stream, first_line, streams, bands, band_rows, channels, grouped, span, height, width, out_height,
    out_width, stride, padding, dilation, phases, hop, taps, SIZE: tl.constexpr, TAPS: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    """The gradients of the weights, into `partial`, and of `x`, summed along each row of the patch, into `strips`.

    With `columns`, these are the gradients that arrive there, and the forward pass's values take their place. Without,
    they are those through the gate's means and the batch statistics, which need sums of the first kind.

    A thread takes every `phases`-th pixel of a row in turn, so that its next patch lies `hop` taps further on.
    """
    COUNT: tl.constexpr = len(TAPS)
    stream, channel, live = lanes(streams, channels, LANES)
    stream += first_stream
    image, zeros = stream // bands, [tl.zeros([LANES], tl.float32) for _ in tl.tuple(TAPS)]
    sizes, leak = (channels, height, width, stride, padding, dilation), tl.load(slope) + kept
    rows = COUNT * COUNT + 4 * COUNT + 2
    if columns is not None:
        gates = gates_of(image_sums, eca, image, channel, channels, out_height * out_width, span, live, TAPS)
        logit_weights = [tl.load(attend + channel * COUNT + tap) for tap in tl.tuple(TAPS)]
        place = channel // grouped * grouped * COUNT + channel % grouped
    else:
        incoming = [tl.load(mean_grads + at(image, channels * COUNT, channel * COUNT + tap)) for tap in tl.tuple(TAPS)]
        offsets = [tl.load(norm_grads + (2 * channels + channel) * COUNT + tap) for tap in tl.tuple(TAPS)]
        slopes = [tl.load(norm_grads + (3 * channels + channel) * COUNT + tap) for tap in tl.tuple(TAPS)]
    filter_grads, slope_grad = [zeros for _ in tl.tuple(TAPS)], zeros[0]
    gate_grads, beta_grads, gamma_grads, attend_grads = zeros, zeros, zeros, zeros

    for band_row in range(band_rows):
        row = stream % bands * band_rows + band_row
        valid, line = live & (row < out_height), image * out_height + row
        for phase in range(tl.minimum(phases, out_width)):
            grads = zeros
            for column in range(phase, out_width, phases):
                patch = load_patch(x, image, row, column, channel, valid, sizes, SIZE)
                if columns is not None:
                    pointers = columns + at((line - first_line) * out_width + column, channels * COUNT, place)
                    incoming = [load(pointers + tap * grouped, valid) for tap in tl.tuple(TAPS)]
                    attention = attention_of(average(patch), logit_weights)
                log_grads = zeros
                for tap in tl.static_range(COUNT):
                    # Always true. Without a branch here, the compiler loads all taps' weights at once and spills them.
                    if tap < taps:
                        weights, norm = load_filter(filters, channel, tap, TAPS)
                        centred = dot(weights, patch) - norm[0]
                        normed, grad = centred * norm[1] + norm[2], incoming[tap]
                        derivative = tl.where(normed > 0, 1.0, leak)
                        if columns is not None:
                            factor = attention[tap] * gates[tap]
                            tl.store(pointers, factor * derivative * normed, valid)
                            grad, pointers = grad * factor, pointers + grouped
                            log_grads = added(log_grads, tap, grad * derivative * normed)
                        slope_grad += tl.where(valid & (normed <= 0), grad * normed, 0.0)
                        grad *= derivative
                        if columns is not None:
                            beta_grads, gamma_grads = (
                                added(beta_grads, tap, grad),
                                added(gamma_grads, tap, grad * centred),
                            )
                        else:
                            grad -= offsets[tap] + slopes[tap] * centred
                        grad = tl.where(valid, grad * norm[1], 0.0)
                        own = [filter_grads[tap][source] + grad * patch[source] for source in tl.tuple(TAPS)]
                        filter_grads = [own if other == tap else filter_grads[other] for other in tl.tuple(TAPS)]
                        grads = [grads[source] + grad * weights[source] for source in tl.tuple(TAPS)]
                if columns is not None:
                    common, mean = average(log_grads), average(patch)
                    logit_grads = [log_grads[tap] - attention[tap] * common for tap in tl.tuple(TAPS)]
                    gate_grads = [gate_grads[tap] + log_grads[tap] for tap in tl.tuple(TAPS)]
                    attend_grads = [attend_grads[tap] + logit_grads[tap] * mean for tap in tl.tuple(TAPS)]
                    mean_grad = dot(logit_grads, logit_weights) * (1 / COUNT)
                    grads = [value + mean_grad for value in grads]
                finished = tl.where(column + phases < out_width, hop, SIZE)
                store_strips(strips, grads, line, column, channel, valid, finished, sizes, SIZE)
                grads = [shifted(grads, tap, hop, SIZE) for tap in tl.tuple(TAPS)]

    pointers, sums = partial + at(stream, rows * channels, channel), filter_grads
    if columns is None:
        tl.store(pointers, load(pointers, live) + slope_grad, live)
    else:
        tl.store(pointers, slope_grad, live)
        tl.store(pointers + channels, average(gate_grads) * COUNT, live)
        sums += [
            attend_grads,
            [gate_grads[tap] * (1 - gates[tap] / 2) for tap in tl.tuple(TAPS)],
            beta_grads,
            gamma_grads,
        ]
    pointers += 2 * channels
    for _group in range(len(sums)):  # unrolled, these stores would double the time to compile
        for tap in tl.static_range(COUNT):
            tl.store(pointers, sums[0][tap] if columns is not None else sums[0][tap] + load(pointers, live), live)
            pointers += channels
        sums = sums[1:] + sums[:1]


@kernel
def gate_gradients(
    image_grads, image_sums, eca, norms, shift, mean_grads, norm_grads, eca_sums, batch, channels, span,
    out_height, out_width, TAPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """From the gradients of the gate's logits, those of its means and its filter, and all of beta's and gamma's.

    The rows of `norm_grads` are those two, and the two terms of `through_statistics`.
    """
    features, pixels = channels * len(TAPS), out_height * out_width
    feature = tl.program_id(0) * LANES + tl.arange(0, LANES)
    live, place = feature < features, (feature % len(TAPS) * channels + feature // len(TAPS))[None, :]
    betas, gammas = tl.zeros([16, LANES], tl.float32), tl.zeros([16, LANES], tl.float32)
    eca_grads = tl.zeros([16], tl.float32)
    for start in range(0, batch, 16):
        image = start + tl.arange(0, 16)[:, None]
        valid, first = (image < batch) & live[None, :], at(image, 3 * features, 0)
        means, grads = load(image_sums + first + place, valid) / pixels, tl.zeros([16, LANES], tl.float32)
        for index in range(span):
            logit_grads = load_neighbour(
                image_grads + first, feature[None, :] - index + span // 2, channels, valid, TAPS
            )
            grads += logit_grads * (tl.load(eca + index) / pixels)
            eca_grads += tl.where(tl.arange(0, 16) == index, tl.sum(logit_grads * means), 0.0)
        tl.store(mean_grads + at(image, features, feature[None, :]), grads, valid)
        first += features + place
        betas += load(image_grads + first, valid) + grads * load(image_sums + first, valid)
        gammas += load(image_grads + first + features, valid) + grads * load(image_sums + first + features, valid)
    tl.store(eca_sums + tl.arange(0, 16) * tl.num_programs(0) + tl.program_id(0), eca_grads, tl.arange(0, 16) < span)
    if shift is None:
        norm = load_norm(norms, tl.minimum(feature, features - 1))
        beta_grad, gamma_grad = tl.sum(betas, 0), tl.sum(gammas, 0) * norm[3]
        offset, slope = through_statistics(norm, beta_grad, gamma_grad)
        found = beta_grad, gamma_grad, offset, slope
    else:
        found = (
            tl.sum(betas, 0),
            tl.zeros([LANES], tl.float32),
            tl.zeros([LANES], tl.float32),
            tl.zeros([LANES], tl.float32),
        )
    store_sums(norm_grads, found, tl.zeros_like(feature), 4, features, feature, live)
