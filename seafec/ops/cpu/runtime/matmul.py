"""A matrix product that a kernel can call on a tile that is still in its core's cache.

torch's own would have to be called from Python, on chunks large enough to pay for that, which no longer fit.
"""

from typing import Any, NamedTuple

from numba.core import types

from seafec.ops.cpu.runtime.codegen import I64, CountType, PointerType, VectorsType, broadcast, primitive
from seafec.ops.cpu.runtime.layout import transpose
from seafec.ops.cpu.runtime.lowering import inline, procedure
from seafec.ops.cpu.runtime.prefetch import LINE, prefetch
from seafec.ops.cpu.runtime.simd import FUSE, LANES, ONE, TWO, Builder, Count, Floats, ceil_div, load, stack, store

ROWS = 6  # by two registers of outputs: as many sums as 16 registers have room for
PANEL = 2 * LANES
DEPTH = 288  # of a panel of weights, which stays in L1


class Product(NamedTuple):
    """out[r, o] = rows[r] . weights[o], where both vectors come in `pieces` of `depth` values.

    A step is the distance from one row or output to the next, and a gap from one piece to the next.
    """

    outputs: int
    depth: int
    out_step: int
    row_step: int
    weight_step: int
    pieces: int
    row_gap: int
    weight_gap: int


def _rows(builder: Builder, pointer: Any, step: Any, count: Any) -> list[Any]:
    """ROWS pointers. Past `count` they repeat the last row, which is then computed and stored more than once."""
    last = builder.sub(count, I64(1))
    indices = (builder.select(builder.icmp_signed("<", I64(row), last), I64(row), last) for row in range(ROWS))
    return [builder.gep(pointer, [builder.mul(index, step)]) for index in indices]


@primitive(
    PointerType, types.Integer, types.Integer, CountType, returns=lambda *given: VectorsType(ROWS * given[3].count)
)
def load_sums(builder: Builder, pointer: Any, step: Any, count: Any, width: int) -> list[Any]:
    return [register for row in _rows(builder, pointer, step, count) for register in load(builder, row, width)]


@primitive(PointerType, types.Integer, types.Integer, VectorsType, returns=types.none)
def store_sums(builder: Builder, pointer: Any, step: Any, count: Any, sums: list[Any]) -> None:
    width = len(sums) // ROWS
    for index, row in enumerate(_rows(builder, pointer, step, count)):
        store(builder, row, sums[index * width : (index + 1) * width])


@primitive(
    PointerType, types.Integer, types.Integer, types.Integer, VectorsType, VectorsType, returns=lambda *given: given[5]
)
def add_outer(
    builder: Builder, pointer: Any, step: Any, count: Any, at: Any, weights: list[Any], sums: list[Any]
) -> list[Any]:
    results, remaining = [], iter(sums)
    for row in _rows(builder, pointer, step, count):
        value = broadcast(builder, builder.load(builder.gep(row, [at])))
        for weight in weights:
            results.append(builder.fadd(next(remaining), builder.fmul(value, weight, flags=FUSE), flags=FUSE))
    return results


@inline
def _add_block(
    out: Floats, out_step: int, rows: Floats, row_step: int, count: int, weights: Floats,
    pieces: int, gap: int, depth: int, width: Count,
) -> None:  # fmt: skip
    if depth == gap:  # one long loop is faster than many short ones
        pieces, depth = 1, pieces * depth
    sums = load_sums(out, out_step, count, width)
    for piece in range(pieces):
        for index in range(piece * gap, piece * gap + depth):
            sums = add_outer(rows, row_step, count, index, load(weights, width), sums)
            weights += PANEL
    store_sums(out, out_step, count, sums)


@inline
def add_block(
    out: Floats, out_step: int, rows: Floats, row_step: int, count: int, panel: Floats,
    pieces: int, gap: int, depth: int, outputs: int,
) -> None:  # fmt: skip
    """Up to ROWS rows times a panel, which has PANEL weights for each of the rows' values."""
    if outputs > LANES:
        _add_block(out, out_step, rows, row_step, count, panel, pieces, gap, depth, TWO)
    else:
        _add_block(out, out_step, rows, row_step, count, panel, pieces, gap, depth, ONE)


@procedure
def add_product(out: Floats, rows: Floats, weights: Floats, count: int, p: Product) -> None:
    """`out` needs room for the outputs rounded up to whole registers."""
    most, ahead = max(DEPTH // p.pieces // LANES, 1) * LANES, ceil_div(PANEL, ceil_div(count, ROWS))
    panel = stack(p.pieces * most * PANEL)
    for start in range(0, p.depth, most):
        part = min(most, p.depth - start)
        for output in range(0, p.outputs, PANEL):
            source, left = weights + output * p.weight_step + start, p.outputs - output
            for piece in range(p.pieces):
                target = panel + piece * part * PANEL
                transpose(target, PANEL, source + piece * p.weight_gap, p.weight_step, min(PANEL, left), part)
            for row in range(0, count, ROWS):
                # The next panel's weights lie in short runs far apart, which the hardware does not foresee.
                soon = PANEL + row // ROWS * ahead
                for upcoming in range(soon, min(soon + ahead, 2 * PANEL, left)):
                    for piece in range(p.pieces):
                        for index in range(0, part, LINE):
                            prefetch(source + upcoming * p.weight_step + piece * p.weight_gap + index)
                sums, values = out + row * p.out_step + output, rows + row * p.row_step + start
                add_block(sums, p.out_step, values, p.row_step, count - row, panel, p.pieces, p.row_gap, part, left)
