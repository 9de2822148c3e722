"""Time several calls against each other, in turns, so that a busy machine slows them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Run = Callable[[], Any]
#: A turn lasts this many seconds, so that the last contender's threads stop spinning before most of this one's calls.
TURN, LEAST_ROUNDS = 0.04, 3


def median_seconds(runs: Mapping[str, Run], seconds: float, device: torch.device | str = "cpu") -> dict[str, float]:
    """Each run's median time for one call, over rounds that take about `seconds` in all. With 0, one call each.

    The caller has called each run once already, to compile and to warm caches. The clock is the host's, so Python
    counts. On a GPU a whole turn is timed at once, since the host runs ahead of the device there, as in training.
    """
    device = torch.device(device)
    if device.type == "cuda":  # the next calls may capture CUDA graphs
        for run in runs.values():
            _seconds(run, 3, device)
    times = {name: [_seconds(run, 1, device)] for name, run in runs.items()}
    if seconds:
        calls = {name: math.ceil(TURN / first) for name, (first,) in times.items()}
        one_round = sum(calls[name] * first for name, (first,) in times.items())
        for _ in range(max(round(seconds / one_round), LEAST_ROUNDS - 1)):
            for name, run in runs.items():
                together = 1 if device.type == "cpu" else calls[name]
                times[name] += [_seconds(run, together, device) for _ in range(calls[name] // together)]
    return {name: statistics.median(values) for name, values in times.items()}


def inference(model: Callable[[Tensor], Any], x: Tensor) -> Run:
    def run() -> Any:
        with torch.no_grad():
            return model(x)

    return run


def gradients(layer: nn.Module, x: Tensor, upstream: Tensor, autocast: torch.dtype | None = None) -> Run:
    """A layer's forward and backward pass, with the gradients of its input and of every parameter."""
    inputs = [x.detach().requires_grad_(), *layer.parameters()]
    forward = torch.autocast(x.device.type, autocast)(layer.__call__) if autocast else layer

    def run() -> Tensor:
        y = forward(inputs[0])
        torch.autograd.grad(y, inputs, upstream)
        return y.detach()

    return run


def _seconds(run: Run, calls: int, device: torch.device) -> float:
    _wait_for(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _wait_for(device)
    return (time.perf_counter() - start) / calls


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
