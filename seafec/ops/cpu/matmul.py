"""A matrix product that a kernel can call on a tile that is still in its core's cache.

torch's own would have to be called from Python, on chunks large enough to pay for that, which no longer fit.
"""

from typing import Any

from numba.core import types

from seafec.ops.cpu.codegen import I64, CountType, PointerType, VectorsType, broadcast, primitive
from seafec.ops.cpu.layout import transpose
from seafec.ops.cpu.prefetch import LINE, prefetch
from seafec.ops.cpu.simd import (
    FUSE,
    LANES,
    ONE,
    TWO,
    Builder,
    Count,
    Floats,
    ceil_div,
    inline,
    load,
    procedure,
    stack,
    store,
)

ROWS = 6  # by two registers of outputs: as many sums as 16 registers have room for
PANEL = 2 * LANES
DEPTH = 288  # of a panel of weights, which stays in L1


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
    pieces: int, piece_step: int, depth: int, width: Count,
) -> None:  # fmt: skip
    if depth == piece_step:  # one long loop is faster than many short ones
        pieces, depth = 1, pieces * depth
    sums = load_sums(out, out_step, count, width)
    for piece in range(pieces):
        for index in range(piece * piece_step, piece * piece_step + depth):
            sums = add_outer(rows, row_step, count, index, load(weights, width), sums)
            weights += PANEL
    store_sums(out, out_step, count, sums)


@procedure
def add_product(
    out: Floats, out_step: int, rows: Floats, row_step: int, count: int,
    weights: Floats, weight_step: int, outputs: int, depth: int, pieces: int, row_piece: int, weight_piece: int,
) -> None:  # fmt: skip
    """out[r, o] += rows[r] . weights[o], where both vectors come in `pieces` of `depth` values.

    `out` needs room for `outputs` rounded up to whole registers.
    """
    most, ahead = max(DEPTH // pieces // LANES, 1) * LANES, ceil_div(PANEL, ceil_div(count, ROWS))
    panel = stack(pieces * most * PANEL)
    for start in range(0, depth, most):
        part = min(most, depth - start)
        for output in range(0, outputs, PANEL):
            source, left = weights + output * weight_step + start, outputs - output
            for piece in range(pieces):
                target = panel + piece * part * PANEL
                transpose(target, PANEL, source + piece * weight_piece, weight_step, min(PANEL, left), part)
            for row in range(0, count, ROWS):
                # The next panel's weights lie in short runs far apart, which the hardware does not foresee.
                for upcoming in range(
                    PANEL + row // ROWS * ahead, min(PANEL + (row // ROWS + 1) * ahead, 2 * PANEL, left)
                ):
                    for piece in range(pieces):
                        for index in range(0, part, LINE):
                            prefetch(source + upcoming * weight_step + piece * weight_piece + index)
                sums, values = out + row * out_step + output, rows + row * row_step + start
                if left > LANES:
                    _add_block(sums, out_step, values, row_step, count - row, panel, pieces, row_piece, part, TWO)
                else:
                    _add_block(sums, out_step, values, row_step, count - row, panel, pieces, row_piece, part, ONE)
