"""Compare what two modules compute: outputs, gradients and running statistics."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seafec import SEAFEC

Results = dict[str, Tensor]
#: Float32's limits on the relative error, against float64.
OUTPUT, GRADIENT = 1e-5, 2e-4


@torch.no_grad()
def randomized[Module: nn.Module](module: Module) -> Module:
    """`module` with no weight or running statistic left at a special value."""
    part: Any
    for part in module.modules():
        if isinstance(part, nn.Conv1d | nn.Conv2d):
            part.reset_parameters()
        elif isinstance(part, nn.BatchNorm2d | nn.SyncBatchNorm):
            for tensor in (part.weight, part.get_buffer("running_var")):
                tensor.uniform_(0.5, 1.5)
            for tensor in (part.bias, part.get_buffer("running_mean")):
                tensor.normal_(0, 0.2)
        elif isinstance(part, nn.PReLU):
            part.weight.uniform_(-0.6, -0.1)
        elif isinstance(part, SEAFEC):
            part.logit_offset.normal_(0, 0.3)
            if part.bias is not None:
                part.bias.normal_()
    return module


@torch.no_grad()
def off_the_kinks(exact: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """A random input that puts no activation of a float64 module so near zero that either slope would be right."""
    probe, distances = copy.deepcopy(exact), []
    for module in probe.modules():
        if isinstance(module, nn.PReLU):
            module.register_forward_pre_hook(lambda _, z: distances.append(z[0][z[0] != 0].abs()))
        elif isinstance(module, nn.BatchNorm2d):
            module.register_forward_hook(lambda _, __, z: distances.append(z[z != 0].abs()))
    for _ in range(20):
        distances.clear()
        probe(x := torch.randn(shape).to(next(probe.parameters())))
        if all((distance > 1e-6).all() for distance in distances):
            break
    return x


def step(module: nn.Module, x: Tensor, autocast: torch.dtype | None = None, call: Callable | None = None) -> Results:
    """The output, every gradient and every buffer after a forward and a backward pass, through `call` if given."""
    x, parameters = x.detach().requires_grad_(), dict(module.named_parameters())
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = (module if call is None else call)(x)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    grads = torch.autograd.grad(y, [x, *parameters.values()], torch.empty_like(y).copy_(upstream))
    results = {f"{name}.grad": grad for name, grad in zip(["x", *parameters], grads, strict=True)}
    return {"y": y.detach(), **results, **{name: buffer.clone() for name, buffer in module.named_buffers()}}


def error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The relative error in norm. `floor` stands in for the norm of a value that is zero but for rounding."""
    if actual.shape != expected.shape:
        raise ValueError(f"the shapes {tuple(actual.shape)} and {tuple(expected.shape)} differ")
    expected = expected.detach().double()
    return (actual.detach().to(expected) - expected).norm().item() / max(expected.norm().item(), floor, 1e-30)


def errors(actual: Results, expected: Results) -> dict[str, float]:
    """A gradient that is zero but for rounding is measured against the largest of the weights'."""
    floor = 1e-2 * max((value.norm().item() for name, value in expected.items() if _kind(name) == "weight"), default=0)
    return {name: error(actual[name], value, floor * (_kind(name) == "weight")) for name, value in expected.items()}


def mismatches(
    actual: Results, expected: Results, peer: Results | None = None, output: float = OUTPUT, gradient: float = GRADIENT
) -> Mapping[str, str]:
    """The results that are off by more than their limit, and by more than three times what `peer`'s are.

    The peer computes in the same precision, and so shows what rounding and flipped ReLUs cost. One small tensor's
    error is a matter of luck, so the weights' gradients are held to the peer's worst, and so are the buffers.
    """
    worst: dict[str, float] = {}
    for name, value in ({} if peer is None else errors(peer, expected)).items():
        worst[_kind(name)] = max(worst.get(_kind(name), 0), value)
    found = {}
    for name, value in errors(actual, expected).items():
        limit = max(gradient if name.endswith(".grad") else output, 3 * worst.get(_kind(name), 0))
        if not value <= limit:
            found[name] = f"off by {value:.2g}, where {limit:.2g} is allowed"
    return found


def _kind(name: str) -> str:
    return name if name in ("y", "x.grad", "inference") else "weight" if name.endswith(".grad") else "buffer"
