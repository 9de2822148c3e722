"""How SCARF's backward pass is shared out. A task takes one panel of channels over one part of a run of pixels."""

import math
from typing import NamedTuple

from seafec.ops.cpu.patches import Grid
from seafec.ops.cpu.runtime.lowering import inline
from seafec.ops.cpu.runtime.matmul import PANEL
from seafec.ops.cpu.runtime.simd import ceil_div, share

LEAST_PIXELS = 96  # that repay a part's own sums of the weights' gradient
STRETCH = 128  # pixels whose sums are added first, so that a long sum keeps its digits


class Shares(NamedTuple):
    first: int  # pixel of the batch
    pixels: int
    parts: int
    #: With two turns, each part is halved, and a launch takes only the first halves or only the second.
    turns: int
    turn: int
    tasks: int

    @staticmethod
    def parts_of(grid: Grid, samples: range, threads: int) -> int:
        """The fewest parts that keep every thread busy."""
        panels = ceil_div(grid.pitch, PANEL)
        parts = 1 if panels >= 4 * threads else threads // math.gcd(panels, threads)
        return max(min(parts, len(samples) * grid.pixels // LEAST_PIXELS), 1)

    @staticmethod
    def of(grid: Grid, samples: range, parts: int, turns: int = 1, turn: int = 0) -> "Shares":
        tasks = parts * ceil_div(grid.pitch, PANEL)
        return Shares(samples.start * grid.pixels, len(samples) * grid.pixels, parts, turns, turn, tasks)

    @staticmethod
    def apart(grid: Grid, samples: range, parts: int) -> "list[Shares]":
        """Launches in which no two tasks' patches overlap, so that each can add to the input's gradient."""
        if len(samples) % parts == 0:
            return [Shares.of(grid, samples, parts)]
        reach = (grid.dilation * (grid.size - 1) // grid.stride + 1) * grid.out_width
        parts = min(parts, len(samples) * grid.pixels // (2 * reach))
        return (
            [Shares.of(grid, samples, parts, 2, turn) for turn in range(2)]
            if parts > 1
            else [Shares.of(grid, samples, 1)]
        )


@inline
def share_region(task: int, s: Shares, grid: Grid) -> tuple[int, int, int, int, int]:
    """A task's part, its range of the batch's pixels, and its range of channels."""
    part, panel = divmod(task, ceil_div(grid.pitch, PANEL))
    start, stop = share(s.pixels, part * s.turns + s.turn, s.parts * s.turns)
    return part, s.first + start, s.first + stop, panel * PANEL, min((panel + 1) * PANEL, grid.pitch)


@inline
def stretch(start: int, stop: int, grid: Grid) -> tuple[int, int]:
    """The sample of pixel `start`, and how many pixels to take from there: a few, and all of that sample."""
    sample = start // grid.pixels
    return sample, min(STRETCH, stop - start, (sample + 1) * grid.pixels - start)
