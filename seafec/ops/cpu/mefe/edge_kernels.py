"""MEFE's loops at the output's size: upsample, subtract the blur, filter, mix, and add the gates.

A task takes one tile of one sample, and works on a block of channels at a time in planes on its stack. A plane holds
the tile and a halo of two pixels, with zeros outside the image.
"""

from seafec.ops.cpu.mefe.norm_kernels import ROWS, normalized
from seafec.ops.cpu.mefe.scales import TILE, Maps, mix_product, pooled_map, ratios, source, stage_filters
from seafec.ops.cpu.runtime import matmul
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.lowering import inline, procedure
from seafec.ops.cpu.runtime.matmul import add_product, load_sums, store_sums
from seafec.ops.cpu.runtime.simd import (
    LANES,
    NINE,
    ONE,
    THREE,
    Floats,
    Integers,
    Vectors,
    accumulate,
    clear,
    full,
    heap,
    join,
    load,
    release,
    share,
    sigmoid,
    stack,
    stack_integers,
    store,
    total,
)

HALO = 2
SIDE = TILE + 2 * HALO
PITCH = SIDE * LANES


@inline
def _tile(task: int, maps: Maps) -> tuple[int, int, int, int, int]:
    """A task's sample, top row, left column, and numbers of rows and columns."""
    sample, tile = divmod(task, maps.tiles_down * maps.tiles_across)
    top, bottom = share(maps.height, tile // maps.tiles_across, maps.tiles_down)
    left, right = share(maps.width, tile % maps.tiles_across, maps.tiles_across)
    return sample, top, left, bottom - top, right - left


@inline
def _cell(plane: Floats, row: int, column: int) -> Floats:
    return plane + (row + HALO) * PITCH + (column + HALO) * LANES


@inline
def _window(centre: Floats) -> Vectors:
    corner = centre + (-PITCH - LANES)
    return join(join(load(corner, THREE), load(corner + PITCH, THREE)), load(corner + 2 * PITCH, THREE))


@inline
def _column_sum(centre: Floats) -> Vectors:
    return load(centre + -PITCH, ONE) + load(centre, ONE) + load(centre + PITCH, ONE)


@inline
def _blur_weight(at: int, size: int) -> float:
    """One over the number of pixels that a 3-wide blur at `at` averages, or 0 outside the image."""
    if at < 0 or at >= size:
        return 0.0
    return 1.0 if size == 1 else 0.5 if at == 0 or at == size - 1 else 1 / 3


@procedure
def _find_edges(
    edges: Floats, blur: Floats, context: Floats, task: int, scales: Integers, index: int, maps: Maps
) -> None:
    """Upsample a block of `context` and subtract its blur, out to one pixel of halo. `blur` gets its weights."""
    sample, top, left, rows, columns = _tile(task, maps)
    first_cell, cells_down, cells_across = pooled_map(scales, index, sample, maps)
    down, across = ratios(scales[index], maps)
    features, lines, offsets, weights = stack(SIDE * PITCH), stack(2 * PITCH), stack_integers(2 * SIDE), stack(2 * SIDE)
    for i in range(columns + 2 * HALO):
        at = left + i - HALO
        first, second, weight = source(min(at, maps.width - 1), across, cells_across)
        offsets[2 * i], offsets[2 * i + 1] = first * maps.pitch, second * maps.pitch
        weights[2 * i], weights[2 * i + 1] = (1 - weight, weight) if 0 <= at < maps.width else (0.0, 0.0)
        blur[i] = _blur_weight(at, maps.width)
    # Edges do not depend on the level. With it taken out, a flat map has none, where rounding would leave some.
    current, level = -1, load(context + first_cell * maps.pitch, ONE)
    for row in range(-HALO, rows + HALO):
        target = _cell(features, row, -HALO)
        if not 0 <= top + row < maps.height:
            clear(target, (columns + 2 * HALO) * LANES)
            continue
        first, second, weight = source(top + row, down, cells_down)
        if first != current:
            current = first
            upper = context + (first_cell + first * cells_across) * maps.pitch
            lower = context + (first_cell + second * cells_across) * maps.pitch
            for i in range(columns + 2 * HALO):
                a, b = offsets[2 * i], offsets[2 * i + 1]
                near = join(load(upper + a, ONE), load(lower + a, ONE)) - level
                far = join(load(upper + b, ONE), load(lower + b, ONE)) - level
                store(lines + 2 * i * LANES, near * weights[2 * i] + far * weights[2 * i + 1])
        for i in range(columns + 2 * HALO):
            above, below = load(lines + 2 * i * LANES, ONE), load(lines + (2 * i + 1) * LANES, ONE)
            store(target + i * LANES, above + (below - above) * weight)
    for row in range(-1, rows + 1):
        row_weight = full(_blur_weight(top + row, maps.height), ONE)
        before, here = _column_sum(_cell(features, row, -2)), _column_sum(_cell(features, row, -1))
        for column in range(-1, columns + 1):
            centre = _cell(features, row, column)
            after = _column_sum(centre + LANES)
            store(
                _cell(edges, row, column),
                load(centre, ONE) - (before + here + after) * (row_weight * blur[column + HALO]),
            )
            before, here = here, after


@inline
def _filter(
    out: Floats, row_step: int, column_step: int, plane: Floats, staged: Floats, rows: int, columns: int
) -> None:
    taps = load(staged, NINE)
    for row in range(rows):
        for column in range(columns):
            store(out + row * row_step + column * column_step, total(_window(_cell(plane, row, column)) * taps))


@kernel
def mix_edges(
    task: int, mixed: Floats, context: Floats, filters: Floats, mix: Floats, scales: Integers, maps: Maps
) -> None:
    """Everything between the contexts and the last norm."""
    sample, top, left, rows, columns = _tile(task, maps)
    edges, blur, staged, size = stack(SIDE * PITCH), stack(SIDE), stack(9 * LANES), rows * columns * maps.pitch
    filtered = heap(2 * size)
    for index in range(maps.scales):
        for block in range(0, maps.pitch, LANES):
            _find_edges(edges, blur, context + block, task, scales, index, maps)
            stage_filters(staged, filters + index * maps.each * 9, block, maps.each, 0)
            _filter(filtered + block, columns * maps.pitch, maps.pitch, edges, staged, rows, columns)
        out, weights = clear(filtered + size, size), mix + index * maps.each * maps.each
        add_product(out, filtered, weights, rows * columns, mix_product(maps.pitch, maps))
        for row in range(rows):
            target = (
                mixed + (((sample * maps.height + top + row) * maps.width + left) * maps.scales + index) * maps.pitch
            )
            for block in range(0, maps.pitch, LANES):
                for column in range(columns):
                    values = load(out + (row * columns + column) * maps.pitch + block, ONE)
                    store(target + column * maps.scales * maps.pitch + block, values)
    release(filtered)


@procedure
def enhance_rows(
    out: Floats, first_pixel: int, count: int, scale: float, context: Floats, mixed: Floats, affine: Floats,
    scales: Integers, maps: Maps,
) -> None:  # fmt: skip
    """`scale * (upsampled context + sigmoid(norm(mixed)))` for `count` of the batch's pixels."""
    width, done = maps.scales * maps.pitch, 0
    for row in range(0, count, matmul.ROWS):  # several at a time, since one sigmoid would wait on itself
        for at in range(0, width, LANES):
            values = load_sums(mixed + (first_pixel + row) * width + at, width, count - row, ONE)
            store_sums(
                out + row * width + at, width, count - row, sigmoid(normalized(values, affine + at, width)) * scale
            )
    while done < count:
        line, left = divmod(first_pixel + done, maps.width)
        sample, y = divmod(line, maps.height)
        run = min(count - done, maps.width - left)
        for index in range(maps.scales):
            first_cell, cells_down, cells_across = pooled_map(scales, index, sample, maps)
            down, across = ratios(scales[index], maps)
            first, second, weight = source(y, down, cells_down)
            upper = context + (first_cell + first * cells_across) * maps.pitch
            lower = context + (first_cell + second * cells_across) * maps.pitch
            of_upper, of_lower = full((1 - weight) * scale, ONE), full(weight * scale, ONE)
            for column in range(run):
                first, second, weight = source(left + column, across, cells_across)
                target = out + (done + column) * width + index * maps.pitch
                for block in range(0, maps.pitch, LANES):
                    a, b = first * maps.pitch + block, second * maps.pitch + block
                    before = load(upper + a, ONE) * of_upper + load(lower + a, ONE) * of_lower
                    after = load(upper + b, ONE) * of_upper + load(lower + b, ONE) * of_lower
                    accumulate(target + block, before + (after - before) * weight)
        done += run


@kernel
def enhance(
    task: int, out: Floats, scale: float, context: Floats, mixed: Floats, affine: Floats, scales: Integers, maps: Maps
) -> None:
    first, count = task * ROWS, min(ROWS, maps.batch * maps.height * maps.width - task * ROWS)
    enhance_rows(out + first * maps.scales * maps.pitch, first, count, scale, context, mixed, affine, scales, maps)


@kernel
def edges_backward(
    task: int, d_features: Floats, filtered: Floats, filter_sums: Floats, d_filtered: Floats,
    context: Floats, filters: Floats, scales: Integers, maps: Maps,
) -> None:  # fmt: skip
    """Add the edges' part to `d_features`, and recompute `filtered`. `filter_sums` has nine registers a block."""
    sample, top, left, rows, columns = _tile(task, maps)
    grads, edges, blur, staged = stack(SIDE * PITCH), stack(SIDE * PITCH), stack(SIDE), stack(9 * LANES)
    step = maps.scales * maps.pitch
    for channel in range(0, step, LANES):
        index, block = divmod(channel, maps.pitch)
        origin = ((sample * maps.height + top) * maps.width + left) * step + channel
        _find_edges(edges, blur, context + block, task, scales, index, maps)
        stage_filters(staged, filters + index * maps.each * 9, block, maps.each, 0)
        _filter(filtered + origin, maps.width * step, step, edges, staged, rows, columns)
        for row in range(-HALO, rows + HALO):
            clear(_cell(grads, row, -HALO), PITCH)
            if 0 <= top + row < maps.height:
                for column in range(max(-HALO, -left), min(columns + HALO, maps.width - left)):
                    store(
                        _cell(grads, row, column), load(d_filtered + origin + (row * maps.width + column) * step, ONE)
                    )
        sums = full(0.0, NINE)
        for row in range(rows):
            for column in range(columns):
                sums += _window(_cell(edges, row, column)) * load(_cell(grads, row, column), ONE)
        store(filter_sums + (task * step + channel) * 9, sums)
        # From here on, `edges` holds their gradient times the blur's weight.
        stage_filters(staged, filters + index * maps.each * 9, block, maps.each, 1)
        flipped = load(staged, NINE)
        for row in range(-1, rows + 1):
            row_weight = full(_blur_weight(top + row, maps.height), ONE)
            for column in range(-1, columns + 1):
                weight = row_weight * blur[column + HALO]
                store(_cell(edges, row, column), total(_window(_cell(grads, row, column)) * flipped) * weight)
        for row in range(rows):
            row_weight = full(_blur_weight(top + row, maps.height), ONE)
            for column in range(columns):
                centre, weight = _cell(edges, row, column), row_weight * blur[column + HALO]
                target = d_features + origin + (row * maps.width + column) * step
                accumulate(target, load(centre, ONE) / weight - total(_window(centre)))


@kernel
def upsample_backward(task: int, d_context: Floats, d_features: Floats, scales: Integers, maps: Maps) -> None:
    """Write a stripe of one sample's pooled rows at every scale."""
    sample, stripe = divmod(task, maps.tiles_down)
    step, line = maps.scales * maps.pitch, heap(maps.width * maps.pitch)
    for index in range(maps.scales):
        first_cell, cells_down, cells_across = pooled_map(scales, index, sample, maps)
        down, across = ratios(scales[index], maps)
        start, stop = share(cells_down, stripe, maps.tiles_down)
        for row in range(start, stop):
            clear(line, maps.width * maps.pitch)
            for y in range(max(int((row - 1) / down), 0), min(int((row + 2) / down) + 1, maps.height)):
                first, second, weight = source(y, down, cells_down)
                part = (1 - weight if first == row else 0.0) + (weight if second == row else 0.0)
                grads = d_features + (sample * maps.height + y) * maps.width * step + index * maps.pitch
                for x in range(maps.width if part else 0):
                    for block in range(0, maps.pitch, LANES):
                        accumulate(line + x * maps.pitch + block, load(grads + x * step + block, ONE) * part)
            target = clear(d_context + (first_cell + row * cells_across) * maps.pitch, cells_across * maps.pitch)
            for x in range(maps.width):
                first, second, weight = source(x, across, cells_across)
                for block in range(0, maps.pitch, LANES):
                    value = load(line + x * maps.pitch + block, ONE)
                    accumulate(target + first * maps.pitch + block, value * (1 - weight))
                    accumulate(target + second * maps.pitch + block, value * weight)
    release(line)
