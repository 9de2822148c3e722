"""What a model costs: parameters, multiply-adds and time."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import seafec


def seconds_per_call(call: Callable[[], object], device: torch.device, budget: float = 0.3) -> float:
    """The median of at least three calls that fill `budget` seconds, after one that compiles and warms caches."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < budget:
        start = time.perf_counter()
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


@torch.no_grad()
def measure_cost(model: nn.Module, image_size: int, channels: int = 3) -> dict[str, float]:
    """The cost columns of results.csv for one square image. Leaves `model` in evaluation mode."""
    weight = next(model.eval().parameters())
    image = torch.rand(1, channels, image_size, image_size, device=weight.device, dtype=weight.dtype)
    with seafec.backend("reference"), FlopCounterMode(display=False) as counter:
        model(image)
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "gmacs": counter.get_total_flops() / 2e9,
        "ms_per_image": 1e3 * seconds_per_call(lambda: model(image), weight.device),
    }
