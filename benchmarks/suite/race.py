"""Time contenders against each other: outputs checked equal first, then interleaved rounds."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seafec.check import parity
from seafec.check.timing import Run, gradients, inference, median_seconds

__all__ = ["FLOORS", "OURS", "REFERENCE", "Race", "Row", "Run", "Settings", "gradients", "inference", "training_step"]

OURS = "seafec"
#: Our layer on the reference path, which is no peer.
REFERENCE = "reference"
#: These compute something else, and show what the work would cost without our layers.
FLOORS = ("Conv2d", "DeformConv2d", "stock")


class Settings(NamedTuple):
    seed: int
    #: Tiny inputs, one call each and no torch.compile: for correctness only.
    quick: bool
    #: Seconds that a race aims to take.
    seconds: float
    #: torch.compile takes about a minute for each graph, so by default it races on six shapes only.
    compile_all: bool = False

    def random(self, purpose: str) -> random.Random:
        return random.Random(f"{self.seed} {purpose}")


class Row(NamedTuple):
    group: str
    case: str
    weights: str
    mode: str
    threads: int
    contender: str
    value: float
    unit: str


@dataclass
class Race:
    group: str
    case: str
    weights: str
    mode: str
    contenders: dict[str, Run] = field(default_factory=dict)
    device: str = "cpu"
    #: How far the outputs may differ, relative to ours.
    tolerance: float = 1e-4

    def run(self, settings: Settings) -> list[Row]:
        self._check({name: run() for name, run in self.contenders.items()})
        times = median_seconds(self.contenders, 0 if settings.quick else settings.seconds, self.device)
        labels = self.group, self.case, self.weights, self.mode, torch.get_num_threads()
        return [Row(*labels, name, 1e3 * seconds, "ms") for name, seconds in times.items()]

    def _check(self, outputs: dict[str, Any]) -> None:
        ours = outputs.pop(OURS)
        for name, output in outputs.items():
            if name not in FLOORS and output is not None:
                error = parity.error(torch.as_tensor(output), torch.as_tensor(ours))
                if not error < self.tolerance:
                    raise RuntimeError(f"{self.group}, {self.case}, {self.mode}: {name} differs by {error:.2g}")


def training_step(model: nn.Module, loss: Callable[[nn.Module], Tensor]) -> Run:
    """With SGD at a rate of 0, which costs as much as any other and keeps the contenders equal."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0, momentum=0.9)

    def run() -> Tensor:
        optimizer.zero_grad()
        value = loss(model)
        value.backward()
        optimizer.step()
        return value.detach()

    return run
