# mypy: ignore-errors
"""Device functions that compute SCARF's taps in registers.

Each thread serves one channel, so that the channel's weights are loaded once for many pixels. Weights are stored in
blocks of 16 channels, which puts each at a constant offset. With K taps, a block of the `table` has these rows:

    K * K  the filters, with the norm folded in
    K      the shifts
    K      the attention weights, times log2(e) / K: their product with a patch's sum is a base-2 logit
    3      the largest and the smallest of those, and the slope

A patch is a tuple of K tensors. Kernels that multiply it on tensor cores load it for a tile of pixels. The others
walk along a line of output pixels, one thread to a line and channel, and slide the patch as they go. A line takes
every `phases`-th pixel of a row, so that dilated patches overlap as plain ones do: a step brings in SHIFT columns.
"""

import triton
import triton.language as tl


@triton.jit
def block_start(base, block, ROWS: tl.constexpr):
    return base + tl.cast(block, tl.int64) * (ROWS * 16)


@triton.jit
def table_start(table, block, K: tl.constexpr):
    return block_start(table, block, K * K + 2 * K + 3)


@triton.constexpr_function
def _bits(count):
    return (count - 1).bit_length()


@triton.jit
def load_rows(pointer, COUNT: tl.constexpr):
    """A tuple of each thread's first COUNT rows.

    One load, split in registers, compiles several times faster than COUNT loads.
    """
    THREADS: tl.constexpr = pointer.shape[0]
    row = tl.arange(0, 2 ** _bits(COUNT))[None, :]
    parts = (tl.load(pointer[:, None] + row * 16, row < COUNT).to(tl.float32),)
    for level in tl.static_range(_bits(COUNT)):
        evens, odds = (), ()
        for part in tl.static_range(2**level):
            even, odd = tl.split(tl.reshape(parts[part], [THREADS, 2 ** (_bits(COUNT) - level - 1), 2]))
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    rows = ()
    for part in tl.static_range(COUNT):
        rows += (tl.reshape(parts[part], [THREADS]),)
    return rows


@triton.jit
def store_rows(pointer, rows):
    """The reverse of `load_rows`."""
    THREADS: tl.constexpr = pointer.shape[0]
    COUNT: tl.constexpr = len(rows)
    parts = rows + repeated(rows[0], 2 ** _bits(COUNT) - COUNT)
    for level in tl.static_range(_bits(COUNT) - 1, -1, -1):
        joined = ()
        for part in tl.static_range(2**level):
            joined += (
                tl.reshape(tl.join(parts[part], parts[2**level + part]), [THREADS, 2 ** (_bits(COUNT) - level)]),
            )
        parts = joined
    row = tl.arange(0, 2 ** _bits(COUNT))[None, :]
    tl.store(pointer[:, None] + row * 16, parts[0], row < COUNT)


@triton.jit
def repeated(value, COUNT: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def filtered(patch, weights, K: tl.constexpr):
    """Every tap's filter and shift, from the first K * K + K rows of a table."""
    taps = ()
    for tap in tl.static_range(K):
        value = weights[K * K + tap]
        for j in tl.static_range(K):
            value += weights[tap * K + j] * patch[j]
        taps += (value,)
    return taps


@triton.jit
def tile_patch(x, image, pixel, channel, sizes, SIZE: tl.constexpr):
    """The patches of a (pixel, channel) tile."""
    height, width, out_width, channels, stride, padding, dilation = sizes
    row, column = pixel // out_width * stride - padding, pixel % out_width * stride - padding
    # Not `octets`: knowing the alignment, the compiler would give each thread several channels.
    pitch = (channels + 7) & -8
    pointer = x + (((image * height + row).to(tl.int64) * width + column) * pitch)[:, None] + channel[None, :]
    patch = ()
    for i in tl.static_range(SIZE):
        for j in tl.static_range(SIZE):
            inside = ((row + i * dilation).to(tl.uint32) < height) & ((column + j * dilation).to(tl.uint32) < width)
            offset = (i * width + j).to(tl.int64) * dilation * pitch
            patch += (tl.load(pointer + offset, inside[:, None] & (channel < channels)[None, :], 0.0).to(tl.float32),)
    return patch


@triton.jit
def softmax_terms(patch, table, K: tl.constexpr):
    """The patch's sum, and the level below which a tap's logit gives its attention."""
    total = patch[0]
    for j in tl.static_range(1, K):
        total += patch[j]
    table += (K * K + K) * 16
    peak = tl.maximum(total * tl.load(table + K * 16)[None, :], total * tl.load(table + (K + 1) * 16)[None, :])
    scores = tl.exp2(total * tl.load(table)[None, :] - peak)
    for tap in tl.static_range(1, K):
        scores += tl.exp2(total * tl.load(table + tap * 16)[None, :] - peak)
    return total, peak + tl.log2(scores * (1.0 / K))


@triton.jit
def weighted_tap(patch, total, level, table, gates, tap, K: tl.constexpr):
    """Attention times gate times feature, for one tap of a tile."""
    value = tl.load(table + (K * K + tap) * 16)[None, :]
    for j in tl.static_range(K):
        value = value + tl.load(table + (tap * K + j) * 16)[None, :] * patch[j]
    gate = tl.load(gates + tap * 16)
    gate = tl.where(value > 0, gate[None, :], (gate * tl.load(table + (K * K + 2 * K + 2) * 16))[None, :])
    return tl.exp2(total * tl.load(table + (K * K + K + tap) * 16)[None, :] - level) * (value * gate)


@triton.jit
def lanes(LINES: tl.constexpr):
    """Each thread's line within a group of lines, and its channel within a block."""
    lane = tl.arange(0, LINES * 16)
    return lane // 16, lane % 16


@triton.jit
def line_source(x, line, channel, sizes, SIZE: tl.constexpr):
    """For each row of the patch, a pointer to column 0 and whether it exists. Then the patch's first column."""
    batch, height, width, out_height, channels, stride, padding, dilation, phases = sizes
    image, top = line // phases // out_height, line // phases % out_height * stride - padding
    pitch = (channels + 7) & -8
    pointers, masks = (), ()
    for i in tl.static_range(SIZE):
        row = top + i * dilation
        pointers += (x + (image * height + row).to(tl.int64) * width * pitch + channel,)
        masks += ((image < batch) & (channel < channels) & (row >= 0) & (row < height),)
    return (pointers, masks, width, pitch, dilation), line % phases * stride - padding


@triton.jit
def slide(patch, source, column, SIZE: tl.constexpr, SHIFT: tl.constexpr):
    """The patch at `column`, from the one SHIFT columns before it."""
    pointers, masks, width, pitch, dilation = source
    moved = ()
    for i in tl.static_range(SIZE):
        for j in tl.static_range(SIZE):
            if j + SHIFT < SIZE:
                moved += (patch[i * SIZE + j + SHIFT],)
            else:
                at = column + j * dilation
                moved += (tl.load(pointers[i] + at * pitch, masks[i] & (at.to(tl.uint32) < width), 0.0).to(tl.float32),)
    return moved


@triton.jit
def line_target(strips, line, channel, source, phases, SIZE: tl.constexpr):
    """`source` with pointers into `strips`: (output rows, SIZE, width, pitch) gradients of the input's rows."""
    _, masks, width, pitch, dilation = source
    pointers = ()
    for i in tl.static_range(SIZE):
        pointers += (strips + (line // phases * SIZE + i).to(tl.int64) * width * pitch + channel,)
    return pointers, masks, width, pitch, dilation


@triton.jit
def emit(grads, target, column, SIZE: tl.constexpr, COUNT: tl.constexpr, ADD: tl.constexpr):
    """Store the first COUNT columns of a patch's gradient, which no later step reaches, and slide the rest."""
    pointers, masks, width, pitch, dilation = target
    moved = ()
    for i in tl.static_range(SIZE):
        for j in tl.static_range(SIZE):
            if j < COUNT:
                at, value = column + j * dilation, grads[i * SIZE + j]
                mask = masks[i] & (at.to(tl.uint32) < width)
                if ADD:
                    value += tl.load(pointers[i] + at * pitch, mask, 0.0).to(tl.float32)
                tl.store(pointers[i] + at * pitch, value, mask)
            if j + COUNT < SIZE:
                moved += (grads[i * SIZE + j + COUNT],)
            else:
                moved += (tl.zeros(column.shape, tl.float32),)
    return moved
