"""What a model costs: parameters, multiply-adds and time."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode

import seafec
from seafec.check.timing import median_seconds


def clock(device: str) -> float:
    """Seconds. On one CPU thread it is the process's own time, which other programs do not add to."""
    return time.process_time() if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def ms_in_turns(calls: Mapping[str, Callable[[], object]], seconds: float, device: torch.device) -> dict[str, float]:
    """Each call's median milliseconds, over about `seconds` each. They take turns, so all meet the same load."""
    for call in calls.values():
        call()  # compiles
    return {name: 1e3 * median for name, median in median_seconds(calls, seconds * len(calls), device).items()}


@torch.no_grad()
def ms_per_image(models: Mapping[str, nn.Module], image_size: int) -> dict[str, float]:
    image = _image(next(iter(models.values())), image_size)
    return ms_in_turns({name: partial(model.eval(), image) for name, model in models.items()}, 0.3, image.device)


@torch.no_grad()
def measure_cost(model: nn.Module, image_size: int) -> dict[str, float]:
    """The size columns of results.csv for one square image. Leaves `model` in evaluation mode."""
    with seafec.backend("reference"), FlopCounterMode(display=False) as counter:
        model.eval()(_image(model, image_size))
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "gmacs": counter.get_total_flops() / 2e9,
    }


def _image(model: nn.Module, size: int) -> Tensor:
    weight = next(model.parameters())
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    return torch.rand(1, first.in_channels, size, size, device=weight.device, dtype=weight.dtype)


@contextmanager
def timed_run(device: str) -> Iterator[dict[str, float]]:
    """Fills in `run_seconds`, and `train_seconds`: the optimiser's steps, whoever's the trainer, at their median time.

    The median leaves out compiling and validation. Where the steps are in other processes, the whole run counts.
    """
    columns: dict[str, float] = {}
    steps: list[float] = []
    start = time.perf_counter()
    with register_optimizer_step_post_hook(lambda *_: steps.append(clock(device))):
        yield columns
    gaps = [later - earlier for earlier, later in pairwise(steps)]
    columns["run_seconds"] = time.perf_counter() - start
    columns["train_seconds"] = len(steps) * statistics.median(gaps) if gaps else columns["run_seconds"]
