"""A matrix product that a kernel can call on a tile that is still in its core's cache.

torch's own would have to be called from Python, on chunks large enough to pay for that, which no longer fit.
"""

from typing import Any

from numba.core import types

from seafec.ops.cpu.codegen import I64, CountType, PointerType, VectorsType, broadcast, primitive
from seafec.ops.cpu.layout import transpose
from seafec.ops.cpu.simd import (
    FUSE,
    LANES,
    ONE,
    TWO,
    Builder,
    Count,
    Floats,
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
def _load_sums(builder: Builder, pointer: Any, step: Any, count: Any, width: int) -> list[Any]:
    return [register for row in _rows(builder, pointer, step, count) for register in load(builder, row, width)]


@primitive(PointerType, types.Integer, types.Integer, VectorsType, returns=types.none)
def _store_sums(builder: Builder, pointer: Any, step: Any, count: Any, sums: list[Any]) -> None:
    width = len(sums) // ROWS
    for index, row in enumerate(_rows(builder, pointer, step, count)):
        store(builder, row, sums[index * width : (index + 1) * width])


@primitive(
    PointerType, types.Integer, types.Integer, types.Integer, VectorsType, VectorsType, returns=lambda *given: given[5]
)
def _add_outer(
    builder: Builder, pointer: Any, step: Any, count: Any, at: Any, weights: list[Any], sums: list[Any]
) -> list[Any]:
    results, remaining = [], iter(sums)
    for row in _rows(builder, pointer, step, count):
        value = broadcast(builder, builder.load(builder.gep(row, [at])))
        for weight in weights:
            results.append(builder.fadd(next(remaining), builder.fmul(value, weight, flags=FUSE), flags=FUSE))
    return results


@inline
def _sweep(
    out: Floats, out_step: int, rows: Floats, row_step: int, count: int, panel: Floats,
    pieces: int, piece_step: int, depth: int, width: Count,
) -> None:  # fmt: skip
    for row in range(0, count, ROWS):
        sums, weights = _load_sums(out + row * out_step, out_step, count - row, width), panel
        for piece in range(pieces):
            for index in range(piece * piece_step, piece * piece_step + depth):
                sums = _add_outer(rows + row * row_step, row_step, count - row, index, load(weights, width), sums)
                weights += PANEL
        _store_sums(out + row * out_step, out_step, count - row, sums)


@procedure
def add_product(
    out: Floats, out_step: int, rows: Floats, row_step: int, count: int, weights: Floats, weight_step: int, outputs: int,
    depth: int, pieces: int, row_piece_step: int, weight_piece_step: int,
) -> None:  # fmt: skip
    """out[r, o] += rows[r] . weights[o], where both vectors come in `pieces` of `depth` values.

    `out` needs room for `outputs` rounded up to whole registers.
    """
    most = max(DEPTH // pieces // LANES, 1) * LANES
    panel = stack(pieces * most * PANEL)
    for start in range(0, depth, most):
        part = min(most, depth - start)
        joined = part == row_piece_step  # one long loop is faster than many short ones
        loops, length = (1, pieces * part) if joined else (pieces, part)
        for output in range(0, outputs, PANEL):
            for piece in range(pieces):
                source = weights + output * weight_step + piece * weight_piece_step + start
                transpose(panel + piece * part * PANEL, PANEL, source, weight_step, min(PANEL, outputs - output), part)
            if outputs - output > LANES:
                _sweep(out + output, out_step, rows + start, row_step, count, panel, loops, row_piece_step, length, TWO)
            else:
                _sweep(out + output, out_step, rows + start, row_step, count, panel, loops, row_piece_step, length, ONE)
