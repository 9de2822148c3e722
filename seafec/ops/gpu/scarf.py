"""SCARF's launches. Kernels write its columns, a slice at a time, and cuBLAS multiplies them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from seafec.ops.gpu import norms
from seafec.ops.gpu import scarf_kernels as kernels
from seafec.ops.gpu.launch import Pass, aligned
from seafec.ops.spec import ceil_div

#: The most bytes of columns that exist at once, unless one band of rows needs more.
SLICE_BYTES = 2**28
#: A thread takes up to this many pixels, to repay loading its weights and writing its sums...
RUN = 128
#: ...but fewer where that would leave less than this many threads.
THREADS = 2**16


def divide(step: Pass) -> None:
    """Cut each image into bands of rows, which are the streams, and the streams into slices."""
    lines = step.batch * step.out_height
    most_rows = max(min(RUN // step.out_width, lines * step.channels // THREADS), 1)
    step.band_rows = ceil_div(step.out_height, ceil_div(step.out_height, most_rows))
    step.bands = ceil_div(step.out_height, step.band_rows)
    step.streams = step.batch * step.bands
    band_bytes = step.band_rows * step.out_width * step.depth * step.dtype.itemsize
    count = ceil_div(step.streams, max(SLICE_BYTES // band_bytes, 1))
    step.cuts = [step.streams * index // count for index in range(count + 1)]


def forward(step: Pass) -> None:
    """All that comes before the columns."""
    lanes, partial = step.streams * step.channels, step.new(step.streams, 3, step.features)
    if step.shift is None:
        if step.batched[0]:
            step.launch(kernels.tap_moments, lanes, partial=partial)
        norms.fold(step, step.norms, partial if step.batched[0] else None, 0, 1, step.features, step.filters)
    step.launch(kernels.feature_sums, lanes, partial=partial, columns=None, first_stream=0, first_line=0)
    torch.sum(partial.view(step.batch, step.bands, -1), 1, out=step.image_sums)


def fill(step: Pass, columns: Tensor, where: dict[str, int]) -> None:
    step.launch(kernels.fill_columns, where["streams"] * step.channels, columns=columns, **where)


def backward(step: Pass, upstream: Tensor) -> None:
    """Leaves the gradients of the weights to `weights.collect`, and that of `x` to `input_gradient`."""
    parts, project = list(slices(step, step.features)), step.matrix[:, step.pitch :]
    partial = step.new(step.streams, 3, step.features)
    for rows, columns, where in parts:
        torch.mm(upstream[rows], project, out=columns)
        step.launch(kernels.feature_sums, where["streams"] * step.channels, columns=columns, partial=partial, **where)
    step.mean_grads, step.eca_parts = step.new(step.batch, step.features), ceil_div(step.features, 32)
    step.eca_sums, step.norm_grads = step.new(step.span, step.eca_parts), step.new(4, step.features)
    image_grads = partial.view(step.batch, step.bands, -1).sum(1)
    step.launch(kernels.gate_gradients, step.features, image_grads=image_grads, LANES=32)

    # The rows: the slope, the logarithm of SCARF's weight, the filters and attend.
    partial = step.new(step.streams, 2 + step.taps * step.taps + step.taps, step.channels)
    step.strips = step.new(step.batch * step.out_height, step.width, step.SIZE, step.padded, dtype=step.dtype)
    step.slices, step.project_sums = len(parts), step.new(len(parts), step.outputs, step.features, dtype=step.dtype)
    for index, (rows, columns, where) in enumerate(reversed(parts)):
        if index:  # the buffer still holds the last slice
            torch.mm(upstream[rows], project, out=columns)
        step.launch(kernels.tap_gradients, where["streams"] * step.channels, columns=columns, partial=partial, **where)
        torch.mm(upstream[rows].T, columns, out=step.project_sums[index])
    step.tap_sums = partial.sum(0)


def slices(step: Pass, width: int) -> Iterator[tuple[slice, Tensor, dict[str, int]]]:
    """Each slice's rows of the output, the one buffer cut to its size, and the kernels' arguments for it."""
    lines = [cut // step.bands * step.out_height + cut % step.bands * step.band_rows for cut in step.cuts]
    rows = [slice(lines[index] * step.out_width, line * step.out_width) for index, line in enumerate(lines[1:])]
    buffer = step.new(max(part.stop - part.start for part in rows), aligned(width), dtype=step.dtype)
    for index, part in enumerate(rows):
        first, last = step.cuts[index : index + 2]
        where = {"first_stream": first, "first_line": lines[index], "streams": last - first, "depth": aligned(width)}
        yield part, buffer[: part.stop - part.start, :width], where
