# mypy: ignore-errors
"""SCARF's kernels. A stream is a band of one image's output rows, and each pass rebuilds the features from `x`.

A list holds one value for each tap. `columns` has a row for each output pixel, in (group, tap, channel) order.
"""

import triton
import triton.language as tl

from seafec.ops.gpu.launch import at, kernel, lanes, load, store_sums
from seafec.ops.gpu.norms import add_moment, filter_slot, load_norm, normalize, through_statistics


@triton.jit
def lines_of(x, image, row, channel, valid, sizes, SIZE: tl.constexpr):
    """Where each input row of an output row's patches starts, and whether it exists."""
    channels, height, width, stride, padding, dilation = sizes
    lines = []
    for down in tl.static_range(SIZE):
        top = row * stride - padding + down * dilation
        lines += [(x + at((image * height + top) * width, channels, channel), valid & (top >= 0) & (top < height))]
    return lines


@triton.jit
def fetch_patch(lines, column, sizes):
    """In the input's dtype. A loop can fetch its next patch and widen it a turn later, to compute meanwhile."""
    channels, _, width, stride, padding, dilation = sizes
    patch = []
    for down in tl.static_range(len(lines)):
        for across in tl.static_range(len(lines)):
            left = column * stride - padding + across * dilation
            inside = tl.where((left >= 0) & (left < width), lines[down][1], False)
            patch += [tl.load(lines[down][0] + left * channels, inside, 0.0)]
    return patch


@triton.jit
def fetch_columns(pointers, grouped, wanted, valid, TAPS: tl.constexpr):
    return [tl.load(pointers + tap * grouped, tl.where(wanted, valid, False), 0.0) for tap in tl.tuple(TAPS)]


@triton.jit
def widened(values):
    return [value.to(tl.float32) for value in values]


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
    least, most, mean = attend[0], attend[0], mean * 1.4426950408889634  # exp2 is one instruction, and exp five
    for tap in tl.static_range(1, len(attend)):
        least, most = tl.minimum(least, attend[tap]), tl.maximum(most, attend[tap])
    top = tl.maximum(mean * least, mean * most)
    scores = [tl.exp2(mean * weight - top) for weight in attend]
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


@triton.jit
def columns_of(columns, line, out_width, depth, channel, grouped, TAPS: tl.constexpr):
    """Where a channel's first tap lies, at the start of a slice's `line`."""
    return columns + at(line * out_width, depth, channel // grouped * grouped * len(TAPS) + channel % grouped)


@kernel
def tap_moments(
    x, filters, partial, streams, bands, band_rows, channels, height, width, out_height, out_width, stride, padding,
    dilation, SIZE: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    stream, channel, live = lanes(streams, channels, LANES)
    sizes, count = (channels, height, width, stride, padding, dilation), tl.zeros([LANES], tl.float32)
    weights = [load_filter(filters, channel, tap, TAPS)[0] for tap in tl.tuple(TAPS)]
    moments = [(count, count) for _ in tl.tuple(TAPS)]
    for band_row in range(band_rows):
        row = stream % bands * band_rows + band_row
        valid = live & (row < out_height)
        lines = lines_of(x, stream // bands, row, channel, valid, sizes, SIZE)
        ahead = fetch_patch(lines, 0, sizes)
        for column in range(out_width):
            patch, ahead = widened(ahead), fetch_patch(lines, column + 1, sizes)
            count += tl.where(valid, 1.0, 0.0)
            moments = [add_moment(moments[tap], dot(weights[tap], patch), count, valid) for tap in tl.tuple(TAPS)]
    for tap in tl.static_range(len(TAPS)):
        sums = count, moments[tap][0], moments[tap][1]
        store_sums(partial, sums, stream, 3, channels * len(TAPS), channel * len(TAPS) + tap, live)


@kernel
def feature_sums(
    x, filters, slope, kept, attend, eca, image_sums, columns, partial, first_stream, first_line, streams, bands,
    band_rows, channels, grouped, span, height, width, out_height, out_width, stride, padding, dilation, depth,
    SIZE: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The sums of the features, for the gate, and of their derivatives by beta and gamma, for its gradient.

    With the gradients of the `columns` as weights, they become the gradients of the gate's logits, beta and gamma.
    """
    stream, channel, live = lanes(streams, channels, LANES)
    stream += first_stream
    image, sizes, leak = stream // bands, (channels, height, width, stride, padding, dilation), tl.load(slope) + kept
    taps = [load_filter(filters, channel, tap, TAPS) for tap in tl.tuple(TAPS)]
    by_beta = [tl.zeros([LANES], tl.float32) for _ in tl.tuple(TAPS)]
    by_gamma = by_beta
    if columns is not None:
        logit_weights = [tl.load(attend + channel * len(TAPS) + tap) for tap in tl.tuple(TAPS)]
    for band_row in range(band_rows):
        row = stream % bands * band_rows + band_row
        valid = live & (row < out_height)
        lines = lines_of(x, image, row, channel, valid, sizes, SIZE)
        ahead, above, below = fetch_patch(lines, 0, sizes), tl.where(valid, 1.0, 0.0), tl.where(valid, leak, 0.0)
        if columns is not None:
            pointers = columns_of(
                columns, image * out_height + row - first_line, out_width, depth, channel, grouped, TAPS
            )
            grads_ahead = fetch_columns(pointers, grouped, True, valid, TAPS)
        for column in range(out_width):
            patch, ahead = widened(ahead), fetch_patch(lines, column + 1, sizes)
            if columns is not None:
                incoming, pointers = widened(grads_ahead), pointers + depth
                grads_ahead = fetch_columns(pointers, grouped, column + 1 < out_width, valid, TAPS)
            centred = [dot(tap[0], patch) - tap[1][0] for tap in taps]
            slopes = [tl.where(centred[t] * taps[t][1][1] + taps[t][1][2] > 0, above, below) for t in tl.tuple(TAPS)]
            if columns is not None:
                attention = attention_of(average(patch), logit_weights)
                slopes = [slopes[tap] * attention[tap] * incoming[tap] for tap in tl.tuple(TAPS)]
            by_beta = [by_beta[tap] + slopes[tap] for tap in tl.tuple(TAPS)]
            by_gamma = [by_gamma[tap] + slopes[tap] * centred[tap] for tap in tl.tuple(TAPS)]
    if columns is not None:
        gates = gates_of(image_sums, eca, image, channel, channels, out_height * out_width, span, live, TAPS)
        by_beta = [by_beta[tap] * gates[tap] for tap in tl.tuple(TAPS)]
        by_gamma = [by_gamma[tap] * gates[tap] for tap in tl.tuple(TAPS)]
    sums = [by_gamma[tap] * taps[tap][1][1] + by_beta[tap] * taps[tap][1][2] for tap in tl.tuple(TAPS)]
    if columns is not None:
        sums = [sums[tap] * (1 - gates[tap] / 2) for tap in tl.tuple(TAPS)]
    store_sums(partial, sums + by_beta + by_gamma, stream, 3 * len(TAPS), channels, channel, live)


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
    # A gate is positive, so it may come before the activation.
    norms = [(taps[t][1][0], taps[t][1][1] * gates[t], taps[t][1][2] * gates[t]) for t in tl.tuple(TAPS)]
    logit_weights = [tl.load(attend + channel * len(TAPS) + tap) for tap in tl.tuple(TAPS)]
    for band_row in range(band_rows):
        row = band * band_rows + band_row
        valid = live & (row < out_height)
        lines = lines_of(x, image, row, channel, valid, sizes, SIZE)
        pointers = columns_of(columns, image * out_height + row - first_line, out_width, depth, channel, grouped, TAPS)
        ahead = fetch_patch(lines, 0, sizes)
        for column in range(out_width):
            patch, ahead = widened(ahead), fetch_patch(lines, column + 1, sizes)
            attention = attention_of(average(patch), logit_weights)
            for tap in tl.static_range(len(TAPS)):
                gated = normalize(dot(taps[tap][0], patch), norms[tap])
                tl.store(pointers + tap * grouped, attention[tap] * tl.where(gated > 0, gated, gated * leak), valid)
            pointers += depth


@triton.jit
def store_strips(strips, grads, column, valid, finished, padded, sizes, SIZE: tl.constexpr):
    """Write the gradients of a patch's first `finished` columns, which no later patch of this row reads."""
    _, _, width, stride, padding, dilation = sizes
    for across in tl.static_range(SIZE):
        left = column * stride - padding + across * dilation
        if (across < finished) & (left >= 0) & (left < width):
            for down in tl.static_range(SIZE):
                tl.store(strips + (left * SIZE + down) * padded, grads[down * SIZE + across], valid)


@triton.jit
def replaced(values, tap: tl.constexpr, value):
    return values[:tap] + [value] + values[tap + 1 :]  # noqa: RUF005


@triton.jit
def shifted(grads, tap: tl.constexpr, hop, SIZE: tl.constexpr):
    """What a tap of the next patch has received so far, which was `hop` taps further on in this one."""
    grad = tl.zeros_like(grads[0])
    for places in tl.static_range(1, SIZE - tap % SIZE):
        grad = tl.where(hop == places, grads[tap + places], grad)
    return grad


@kernel
def tap_gradients(
    x, filters, slope, kept, attend, eca, image_sums, columns, mean_grads, norm_grads, strips, partial, first_stream,
    first_line, streams, bands, band_rows, channels, padded, grouped, span, height, width, out_height, out_width,
    stride, padding, dilation, depth, phases, hop, taps, SIZE: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The gradients of the weights, into `partial`, and of `x`, summed along each row of the patch, into `strips`.

    The forward pass's values take the place of the gradients in `columns`. A thread takes every `phases`-th pixel of a
    row in turn, so that its next patch lies `hop` taps further on.
    """
    COUNT: tl.constexpr = len(TAPS)
    stream, channel, live = lanes(streams, channels, LANES)
    stream += first_stream
    image, zeros = stream // bands, [tl.zeros([LANES], tl.float32) for _ in tl.tuple(TAPS)]
    sizes, leak = (channels, height, width, stride, padding, dilation), tl.load(slope) + kept
    gates = gates_of(image_sums, eca, image, channel, channels, out_height * out_width, span, live, TAPS)
    logit_weights = [tl.load(attend + channel * COUNT + tap) for tap in tl.tuple(TAPS)]
    through_means = [tl.load(mean_grads + at(image, channels * COUNT, channel * COUNT + t)) for t in tl.tuple(TAPS)]
    offsets = [tl.load(norm_grads + (2 * channels + channel) * COUNT + tap) for tap in tl.tuple(TAPS)]
    slopes = [tl.load(norm_grads + (3 * channels + channel) * COUNT + tap) for tap in tl.tuple(TAPS)]
    filter_grads, attend_grads, slope_grad, blend_grad = [zeros for _ in tl.tuple(TAPS)], zeros, zeros[0], zeros[0]

    for band_row in range(band_rows):
        row = stream % bands * band_rows + band_row
        valid, line = live & (row < out_height), image * out_height + row
        lines = lines_of(x, image, row, channel, valid, sizes, SIZE)
        own_strips = strips + at(line * width, SIZE * padded, channel)
        for phase in range(tl.minimum(phases, out_width)):
            pointers = columns_of(columns, line - first_line, out_width, depth, channel, grouped, TAPS) + phase * depth
            grads = zeros
            for column in range(phase, out_width, phases):
                patch = widened(fetch_patch(lines, column, sizes))  # no register is left to fetch ahead
                incoming = widened(fetch_columns(pointers, grouped, True, valid, TAPS))
                mean, log_grads = average(patch), zeros
                attention = attention_of(mean, logit_weights)
                for tap in tl.static_range(COUNT):
                    # Always true. Without a branch here, the compiler loads all taps' weights at once and spills them.
                    if tap < taps:
                        weights, norm = load_filter(filters, channel, tap, TAPS)
                        centred = dot(weights, patch) - norm[0]
                        normed, factor = centred * norm[1] + norm[2], attention[tap] * gates[tap]
                        derivative = tl.where(normed > 0, 1.0, leak)
                        value, grad = factor * derivative * normed, incoming[tap] * factor + through_means[tap]
                        tl.store(pointers + tap * grouped, value, valid)
                        log_grads = replaced(log_grads, tap, incoming[tap] * value)
                        slope_grad += tl.where(valid & (normed <= 0), grad * normed, 0.0)
                        grad = tl.where(
                            valid, (grad * derivative - offsets[tap] - slopes[tap] * centred) * norm[1], 0.0
                        )
                        own = [filter_grads[tap][source] + grad * patch[source] for source in tl.tuple(TAPS)]
                        filter_grads = [own if other == tap else filter_grads[other] for other in tl.tuple(TAPS)]
                        grads = [grads[source] + grad * weights[source] for source in tl.tuple(TAPS)]
                common = average(log_grads)
                logit_grads = [log_grads[tap] - attention[tap] * common for tap in tl.tuple(TAPS)]
                attend_grads = [attend_grads[tap] + logit_grads[tap] * mean for tap in tl.tuple(TAPS)]
                blend_grad, mean_grad = blend_grad + common * COUNT, dot(logit_grads, logit_weights) * (1 / COUNT)
                grads = [value + mean_grad for value in grads]
                finished = tl.where(column + phases < out_width, hop, SIZE)
                store_strips(own_strips, grads, column, valid, finished, padded, sizes, SIZE)
                grads = [shifted(grads, tap, hop, SIZE) for tap in tl.tuple(TAPS)]
                pointers += phases * depth

    store_sums(partial, (slope_grad, blend_grad), stream, COUNT * COUNT + COUNT + 2, channels, channel, live)
    pointers = partial + at(stream, (COUNT * COUNT + COUNT + 2) * channels, 2 * channels + channel)
    sums = filter_grads + [attend_grads]  # noqa: RUF005
    for _group in range(len(sums)):  # unrolled, these stores would double the time to compile
        for tap in tl.static_range(COUNT):
            tl.store(pointers, sums[0][tap], live)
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
        norm = load_norm(norms, features, tl.minimum(feature, features - 1))
        beta_grad, gamma_grad = tl.sum(betas, 0), tl.sum(gammas, 0) * norm[3]
        offset, slope = through_statistics(norm, beta_grad, gamma_grad)
        found = beta_grad, gamma_grad, offset, slope
    else:
        zero = tl.zeros([LANES], tl.float32)
        found = tl.sum(betas, 0), zero, zero, zero
    store_sums(norm_grads, found, tl.zeros_like(feature), 4, features, feature, live)
