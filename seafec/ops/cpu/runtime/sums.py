"""Add up what tasks summed on their own. The order is fixed, so a result repeats bit for bit."""

from seafec.ops.cpu.runtime.launch import Place, kernel
from seafec.ops.cpu.runtime.layout import unblock
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.program import Program
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    Floats,
    Vectors,
    ceil_div,
    full,
    load_first,
    stack,
    store,
    store_first,
)

VALUES = 1024  # of a task
GROUP = 32  # parts that are added first, so that a long sum keeps its digits


@inline
def sum_of_parts(values: Floats, parts: int, step: int, lanes: int) -> Vectors:
    result = full(0.0, ONE)
    for first in range(0, parts, GROUP):
        group = full(0.0, ONE)
        for part in range(first, min(first + GROUP, parts)):
            group += load_first(values + part * step, lanes)
        result += group
    return result


def partial_sums(program: Program, zeros: Place, parts: int, size: int) -> Place:
    """Where each of `parts` tasks adds to its own `size` values, for `add_up` to put in `zeros`."""
    return zeros if parts == 1 else program.scratch(parts * size, zeroed=True)


def add_up(program: Program, out: Place, partial: Place, parts: int, size: int) -> None:
    if out != partial:
        program.launch(_add_up, ceil_div(size, VALUES), out, partial, parts, size)


@kernel
def _add_up(task: int, out: Floats, partial: Floats, parts: int, size: int) -> None:
    for at in range(task * VALUES, min((task + 1) * VALUES, size), LANES):
        store_first(out + at, sum_of_parts(partial + at, parts, size, size - at), size - at)


@kernel
def add_up_filters(task: int, out: Floats, partial: Floats, parts: int, step: int, channels: int, flip: int) -> None:
    """One block of channels' 3x3 filters, from nine registers a part. `flip` turns them by 180 degrees."""
    block, first = stack(9 * LANES), task * LANES
    for tap in range(9):
        store(
            block + (8 - tap if flip else tap) * LANES,
            sum_of_parts(partial + first * 9 + tap * LANES, parts, step, LANES),
        )
    unblock(out + first * 9, 9, block, LANES, channels - first, 9)


@kernel
def add_up_lanes(task: int, out: Floats, partial: Floats, parts: int, step: int) -> None:
    """One number, from a register of each part."""
    lanes, result = stack(LANES), 0.0
    store(lanes, sum_of_parts(partial + task * LANES, parts, step, LANES))
    for lane in range(LANES):
        result += lanes[lane]
    out[task] = result
