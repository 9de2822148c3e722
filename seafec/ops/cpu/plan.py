"""What the two branches of one layer share while a pass is planned."""

from itertools import accumulate
from typing import Any, NamedTuple

from seafec.ops.cpu.patches import Grid
from seafec.ops.cpu.runtime.launch import Place
from seafec.ops.cpu.runtime.layout import Strides, to_rows
from seafec.ops.cpu.runtime.program import Program
from seafec.ops.spec import Spec


class Statistics(NamedTuple):
    """Where a norm's batch statistics go. The running variance is updated from the unbiased one."""

    mean: Place
    variance: Place
    unbiased: Place

    def at(self, channel: int) -> "Statistics":
        return Statistics(*(place + channel for place in self))


class LayerPlan:
    """A program's first inputs: three numbers, the layer's tensors, what it saves (if `save`), and its input."""

    def __init__(
        self, spec: Spec, grid: Grid, strides: Strides, saved_sizes: dict[str, int], save: bool, threads: int
    ) -> None:
        self.spec, self.grid, self.program = spec, grid, Program(threads)
        self.slope, self.scarf_scale, self.mefe_scale = (self.program.number() for _ in range(3))
        self.weights: dict[str, Any] = spec.by_name([self.program.place() for _ in spec.tensor_sizes()])
        saved = self.program.place() if save else self.program.scratch(sum(saved_sizes.values()))
        self.saved = side_by_side(saved, saved_sizes)
        self.x = to_rows(
            self.program, self.program.place(), strides, grid.batch, grid.channels, grid.height * grid.width
        )

    def norm(self, index: int, statistics: Statistics) -> list[Place]:
        """A norm's weight, bias, mean and variance."""
        weight, bias, *running = (
            self.weights[name][index] for name in ("gamma", "beta", "running_mean", "running_var")
        )
        return [weight, bias, *(statistics[:2] if self.spec.batched[index] else running)]


def side_by_side(start: Place, sizes: dict[str, int]) -> dict[str, Place]:
    return {name: start + offset for name, offset in zip(sizes, accumulate(sizes.values(), initial=0), strict=False)}
