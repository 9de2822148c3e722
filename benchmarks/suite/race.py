"""Time contenders against each other: outputs checked equal first, then interleaved rounds."""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Run = Callable[[], Any]
OURS = "seafec"
#: These compute something else, and show what the work would cost without our layers.
FLOORS = ("Conv2d", "DeformConv2d", "stock")
BURST, LEAST_ROUNDS = 0.04, 3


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

    def run(self, settings: Settings) -> list[Row]:
        self._check({name: run() for name, run in self.contenders.items()})
        times = {name: [_seconds(run)] for name, run in self.contenders.items()}
        if not settings.quick:
            # A burst lets the last contender's threads stop spinning before most of this one's calls.
            repeats = {name: math.ceil(BURST / first[0]) for name, first in times.items()}
            one_round = sum(repeats[name] * first[0] for name, first in times.items())
            for _ in range(max(round(settings.seconds / one_round), LEAST_ROUNDS - 1)):
                for name, run in self.contenders.items():
                    times[name] += [_seconds(run) for _ in range(repeats[name])]
        labels = self.group, self.case, self.weights, self.mode, torch.get_num_threads()
        return [Row(*labels, name, 1e3 * statistics.median(values), "ms") for name, values in times.items()]

    def _check(self, outputs: dict[str, Any]) -> None:
        ours = outputs.pop(OURS)
        for name, output in outputs.items():
            if name not in FLOORS and output is not None:
                error = (torch.as_tensor(output) - torch.as_tensor(ours)).norm() / torch.as_tensor(ours).norm()
                if not error < 1e-4:
                    raise RuntimeError(f"{self.group}, {self.case}, {self.mode}: {name} differs by {error:.2g}")


def inference(model: Callable[[Tensor], Any], x: Tensor) -> Run:
    def run() -> Any:
        with torch.no_grad():
            return model(x)

    return run


def gradients(layer: nn.Module, x: Tensor, upstream: Tensor) -> Run:
    """A layer's forward and backward pass, with the gradients of its input and of every parameter."""
    x = x.detach().requires_grad_()

    def run() -> Tensor:
        y = layer(x)
        torch.autograd.grad(y, [x, *layer.parameters()], upstream)
        return y.detach()

    return run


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


def _seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
