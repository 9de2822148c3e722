"""SCARF's features and attention at one pixel, and the pass that sums the features for the gate."""

from seafec.ops.cpu.patches import SLAB, Grid, filtered, locate, task_region
from seafec.ops.cpu.runtime.launch import kernel
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.simd import (
    LANES,
    ONE,
    Count,
    Floats,
    Pointers,
    Vectors,
    accumulate,
    clear,
    exp2,
    load,
    maximum,
    minimum,
    stack,
    stack_pointers,
    total,
)
from seafec.ops.cpu.scarf.tables import ATTEND, HIGHEST, LOWEST, block_of, named_row


@inline
def features_and_attention(
    block: Floats, patch: Pointers, lane: int, slope: float, taps: Count
) -> tuple[Vectors, Vectors, Vectors]:
    """The features, the softmax over taps, and the patch's sum."""
    z, summed = filtered(block, patch, lane, taps)
    highest, lowest = load(named_row(block, HIGHEST, taps), ONE), load(named_row(block, LOWEST, taps), ONE)
    scores = exp2(load(named_row(block, ATTEND, taps), taps) * summed - maximum(highest * summed, lowest * summed))
    return _prelu(z, slope), scores * (1.0 / total(scores)), summed


@inline
def _prelu(z: Vectors, slope: float) -> Vectors:
    return z + minimum(z, 0.0) * (slope - 1)


@kernel
def sum_features(task: int, sums: Floats, x: Floats, table: Floats, slope: float, grid: Grid, taps: Count) -> None:
    """Each band's sum of the features, as (bands, blocks, taps, LANES)."""
    band, start, stop, low, high = task_region(task, grid)
    patches = stack_pointers((stop - start) * len(taps))
    locate(patches, x + low, clear(stack(SLAB), SLAB), grid, start, stop - start, taps)
    for channel in range(low, high, LANES):
        target = clear(sums + (band * grid.pitch + channel) * len(taps), len(taps) * LANES)
        for pixel in range(stop - start):
            z, _ = filtered(block_of(table, channel, taps), patches + pixel * len(taps), channel - low, taps)
            accumulate(target, _prelu(z, slope))


@inline
def group_part(group: int, low: int, high: int, inputs: int) -> tuple[int, int]:
    """The first of the channels `low` to `high` that lies in `group`, and how many do."""
    first = max(low, group * inputs)
    return first, min(high, (group + 1) * inputs) - first
