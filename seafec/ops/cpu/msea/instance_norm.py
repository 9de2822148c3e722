"""An instance norm and a leaky ReLU on channels-last maps. A task is one band of a sample's pixels."""

from typing import NamedTuple

from torch import Tensor

from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.lowering import inline, procedure
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    Floats,
    Vectors,
    ceil_div,
    full,
    load_first,
    share,
    sqrt,
    store_first,
    where_positive,
)
from seafec.ops.pages import empty_map

BAND = 256  # pixels: few enough to stay in the cache, and to sum accurately in float32
RUN = 16  # pixels taken through all their channels together, so that a cache line is fetched once


class Bands(NamedTuple):
    pixels: int
    channels: int
    each: int  # bands in a sample

    @staticmethod
    def of(pixels: int, channels: int) -> "Bands":
        return Bands(pixels, channels, ceil_div(pixels, BAND))


def norm_act(x: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float) -> list[Tensor]:
    dtype, x, bands = x.dtype, x.float(), _bands(x, weight)
    tasks = x.shape[0] * bands.each
    moments, statistics = x.new_empty((tasks, 2, bands.channels)), x.new_empty((x.shape[0], 2, bands.channels))
    y = empty_map(x.shape)
    band_moments(tasks, moments, x, bands)
    pool_moments(x.shape[0], statistics, moments, float(eps), bands)
    _normalize(tasks, y, x, statistics, weight, bias, float(slope), bands)
    return [y.to(dtype), statistics]


def norm_act_backward(
    grads: list[Tensor], saved: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float
) -> list[Tensor]:
    dtype, x, bands = x.dtype, x.float(), _bands(x, weight)
    tasks, shared = x.shape[0] * bands.each, (grads[0].float(), x, saved[0], weight, bias, float(slope), bands)
    partial, dx = x.new_empty((x.shape[0], bands.each, 2, bands.channels)), empty_map(x.shape)
    _sum_gradients(tasks, partial, *shared)
    sums = partial.sum(1)
    _input_gradient(tasks, dx, sums / bands.pixels, *shared)
    return [dx.to(dtype), sums[:, 1].sum(0), sums[:, 0].sum(0)]


def _bands(x: Tensor, weight: Tensor) -> Bands:
    _, height, width, channels = x.shape
    if weight.shape[0] != channels:
        raise RuntimeError(f"an instance norm of {weight.shape[0]} channels got {channels}")
    return Bands.of(height * width, channels)


@inline
def band_of(task: int, b: Bands) -> tuple[int, int, int]:
    """The task's sample, the offset of its first pixel, and its number of pixels."""
    sample, (first, stop) = task // b.each, share(b.pixels, task % b.each, b.each)
    return sample, (sample * b.pixels + first) * b.channels, stop - first


@inline
def _load_pair(pairs: Floats, index: int, channel: int, b: Bands) -> tuple[Vectors, Vectors]:
    at, lanes = pairs + (2 * index * b.channels + channel), b.channels - channel
    return load_first(at, lanes), load_first(at + b.channels, lanes)


@inline
def _store_pair(pairs: Floats, index: int, channel: int, b: Bands, first: Vectors, second: Vectors) -> None:
    at, lanes = pairs + (2 * index * b.channels + channel), b.channels - channel
    store_first(at, first, lanes)
    store_first(at + b.channels, second, lanes)


@kernel
def band_moments(task: int, moments: Floats, x: Floats, b: Bands) -> None:
    """Each band's mean and sum of squares about it. Raw squares would lose the variance of a nearly flat map."""
    _, start, count = band_of(task, b)
    for channel in range(0, b.channels, LANES):
        values, lanes = x + (start + channel), b.channels - channel
        pivot, offsets, squares = load_first(values, lanes), full(0.0, ONE), full(0.0, ONE)
        for pixel in range(count):
            offsets += load_first(values + pixel * b.channels, lanes) - pivot
        mean = pivot + offsets / count
        for pixel in range(count):
            centred = load_first(values + pixel * b.channels, lanes) - mean
            squares += centred * centred
        _store_pair(moments, task, channel, b, mean, squares)


@kernel
def pool_moments(sample: int, statistics: Floats, moments: Floats, eps: float, b: Bands) -> None:
    first = sample * b.each
    for channel in range(0, b.channels, LANES):
        pivot, offsets, squares = _load_pair(moments, first, channel, b)[0], full(0.0, ONE), full(0.0, ONE)
        for band in range(first, first + b.each):
            offsets += (_load_pair(moments, band, channel, b)[0] - pivot) * band_of(band, b)[2]
        mean = pivot + offsets / b.pixels
        for band in range(first, first + b.each):
            centre, within = _load_pair(moments, band, channel, b)
            squares += within + (centre - mean) * (centre - mean) * band_of(band, b)[2]
        _store_pair(statistics, sample, channel, b, mean, 1.0 / sqrt(squares / b.pixels + eps))


@inline
def _channel_terms(
    statistics: Floats, weight: Floats, bias: Floats, sample: int, channel: int, b: Bands
) -> tuple[Vectors, Vectors, Vectors, Vectors]:
    """The mean, the reciprocal deviation, and the gain and shift that take a centred value to the activation."""
    (mean, scale), lanes = _load_pair(statistics, sample, channel, b), b.channels - channel
    return mean, scale, scale * load_first(weight + channel, lanes), load_first(bias + channel, lanes)


@procedure
def activate(
    y: Floats, pitch: int, first: int, count: int, x: Floats, statistics: Floats, weight: Floats, bias: Floats,
    slope: float, b: Bands,
) -> None:  # fmt: skip
    """Give `y` the output for `count` pixels of one sample, from the batch's pixel `first`, `pitch` apart."""
    sample, x = first // b.pixels, x + first * b.channels
    for run in range(0, count, RUN):
        for channel in range(0, b.channels, LANES):
            mean, _, gain, shift = _channel_terms(statistics, weight, bias, sample, channel, b)
            lanes = b.channels - channel
            for pixel in range(run, min(run + RUN, count)):
                z = (load_first(x + pixel * b.channels + channel, lanes) - mean) * gain + shift
                store_first(y + pixel * pitch + channel, where_positive(z, z, z * slope), lanes)


@kernel
def _normalize(
    task: int, y: Floats, x: Floats, statistics: Floats, weight: Floats, bias: Floats, slope: float, b: Bands
) -> None:
    _, start, count = band_of(task, b)
    activate(y + start, b.channels, start // b.channels, count, x, statistics, weight, bias, slope, b)


@kernel
def _sum_gradients(
    task: int, sums: Floats, dy: Floats, x: Floats, statistics: Floats, weight: Floats, bias: Floats, slope: float,
    b: Bands,
) -> None:  # fmt: skip
    """Each band's share of the gradients of the bias and of the weight."""
    sample, start, count = band_of(task, b)
    for channel in range(0, b.channels, LANES):
        mean, scale, gain, shift = _channel_terms(statistics, weight, bias, sample, channel, b)
        lanes, d_bias, d_gain = b.channels - channel, full(0.0, ONE), full(0.0, ONE)
        for pixel in range(count):
            at = start + pixel * b.channels + channel
            centred, grad = load_first(x + at, lanes) - mean, load_first(dy + at, lanes)
            dz = where_positive(centred * gain + shift, grad, grad * slope)
            d_bias += dz
            d_gain += dz * centred
        _store_pair(sums, task, channel, b, d_bias, d_gain * scale)


@kernel
def _input_gradient(
    task: int, dx: Floats, means: Floats, dy: Floats, x: Floats, statistics: Floats, weight: Floats, bias: Floats,
    slope: float, b: Bands,
) -> None:  # fmt: skip
    sample, start, count = band_of(task, b)
    for channel in range(0, b.channels, LANES):
        mean, scale, gain, shift = _channel_terms(statistics, weight, bias, sample, channel, b)
        (d_bias, d_weight), lanes = _load_pair(means, sample, channel, b), b.channels - channel
        for pixel in range(count):
            at = start + pixel * b.channels + channel
            centred, grad = load_first(x + at, lanes) - mean, load_first(dy + at, lanes)
            dz = where_positive(centred * gain + shift, grad, grad * slope)
            store_first(dx + at, gain * (dz - d_bias - centred * (scale * d_weight)), lanes)
