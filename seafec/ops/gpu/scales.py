# mypy: ignore-errors
"""Where MEFE's pooled cells lie, and how they map to pixels.

A pooled map has a row for each cell, scale after scale. A scale's channels are valid in its own rows only.
"""

import triton
import triton.language as tl

from seafec.ops.gpu.launch import at, lanes, load
from seafec.ops.gpu.norms import normalize


@triton.jit
def scale_at(index, batch, out_height, out_width, SCALES: tl.constexpr, GRID: tl.constexpr):
    """A scale's first row, its cells down and across, and its size."""
    first, size = index * 0, index * 0
    for other in tl.static_range(len(SCALES)):
        size = tl.where(index == other, SCALES[other], size)
        cells = SCALES[other] ** 2 if GRID else tl.cdiv(out_height, SCALES[other]) * tl.cdiv(out_width, SCALES[other])
        first += tl.where(index > other, batch * cells, 0)
    return first, size if GRID else tl.cdiv(out_height, size), size if GRID else tl.cdiv(out_width, size), size


@triton.jit
def quad_lanes(streams, columns, LANES: tl.constexpr):
    """`lanes` for four columns each, which share one load and the work of finding it. Also their first column."""
    stream, quad, live = lanes(streams, columns // 4, LANES)
    return stream[:, None], 4 * quad[:, None] + tl.arange(0, 4)[None, :], live[:, None], 4 * quad[:, None]


@triton.jit
def scale_lanes(streams, pitch, sizes, SCALES: tl.constexpr, GRID: tl.constexpr, LANES: tl.constexpr):
    """`quad_lanes` over the columns of all scales, with each thread's scale."""
    stream, column, live, first = quad_lanes(streams, pitch, LANES)
    return stream, column, live, scale_at(first // (pitch // len(SCALES)), sizes[0], sizes[1], sizes[2], SCALES, GRID)


@triton.jit
def cell_bounds(cell, extent, size, stride, GRID: tl.constexpr):
    """The pixels that a cell averages along one side of the padded input, which is `extent` long."""
    if GRID:
        start, stop = cell * extent // size, tl.cdiv((cell + 1) * extent, size)
    else:
        start, stop = cell * size * stride, tl.minimum((cell + 1) * size * stride, extent)
    return start, stop


@triton.jit
def source_of(pixel, pixels, cells, size, GRID: tl.constexpr):
    """Where bilinear upsampling reads the cells for an output pixel, along one side."""
    ratio = cells / pixels if GRID else 1 / size
    return tl.minimum(tl.maximum((pixel + 0.5) * ratio - 0.5, 0.0), cells - 1.0)


@triton.jit
def hat(source, cell):
    return tl.maximum(1 - tl.abs(source - cell), 0.0)


@triton.jit
def blur_share(pixel, pixels):
    """One over the pixels that a blur of three averages around `pixel`, or 0 beyond the border."""
    count = 1.0 + (pixel > 0).to(tl.float32) + (pixel < pixels - 1).to(tl.float32)
    return tl.where((pixel >= 0) & (pixel < pixels), 1 / count, 0.0)


@triton.jit
def side_weights(pixel, pixels, cells, size, CELLS: tl.constexpr, GRID: tl.constexpr, EDGES: tl.constexpr):
    """The first cell that a pixel reads along one side, and each cell's weight in it and in its blur."""
    before, here, after = [source_of(pixel + offset, pixels, cells, size, GRID) for offset in (-1, 0, 1)]
    first, share = (before if EDGES else here).to(tl.int32), blur_share(pixel, pixels)
    left, right = tl.where(pixel > 0, share, 0.0), tl.where(pixel < pixels - 1, share, 0.0)
    own = [hat(here, first + cell) for cell in tl.tuple(CELLS)]
    return (
        first,
        own,
        [own[c] * share + hat(before, first + c) * left + hat(after, first + c) * right for c in tl.tuple(CELLS)],
    )


@triton.jit
def relu(values):
    return tl.where(values <= 0, 0.0, values)  # unlike `maximum`, this keeps a NaN


@triton.jit
def upsample(
    context, norm, row, valid, scale, sizes, pitch, CELLS: tl.constexpr, GRID: tl.constexpr, EDGES: tl.constexpr
):
    """The features at an output pixel, from the context before its norm, or with `EDGES` what a blur removes."""
    first, high, wide, size = scale
    _, out_height, out_width = sizes
    line = row // out_width
    top, own_down, blur_down = side_weights(line % out_height, out_height, high, size, CELLS, GRID, EDGES)
    left, own_across, blur_across = side_weights(row % out_width, out_width, wide, size, CELLS, GRID, EDGES)
    corner, total = (
        context + at(first + (line // out_height * high + top) * wide + left, pitch, 0),
        tl.zeros_like(norm[0]),
    )
    for down in tl.static_range(len(CELLS)):
        for across in tl.static_range(len(CELLS)):
            weight = own_down[down] * own_across[across]
            if EDGES:
                weight -= blur_down[down] * blur_across[across]
            inside = valid & (top + down < high) & (left + across < wide)
            total += weight * relu(normalize(load(corner + (down * wide + across) * pitch, inside), norm))
    return total


@triton.jit
def load_window(pointers, first, row, valid, high, wide, pitch, RADIUS: tl.constexpr):
    """The square around a pixel of the images from row `first` on, and which of its values exist."""
    y, x, centre, values, masks = row // wide % high, row % wide, pointers + at(first + row, pitch, 0), [], []
    for down in tl.static_range(-RADIUS, RADIUS + 1):
        line, exists = centre + down * wide * pitch, valid & (y >= -down) & (y < high - down)
        for across in tl.static_range(-RADIUS, RADIUS + 1):
            inside = exists & (x >= -across) & (x < wide - across)
            values += [load(line + across * pitch, inside)]
            masks += [inside]
    return values, masks
