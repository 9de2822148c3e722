"""Fold SCARF's norm into its tap filters. What is left treats every image on its own."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from seafec.ops import norms, taps


def folded(scarf: Any, mean: Tensor | None = None, variance: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The filters, shifts and slope of `features`, with these statistics or the running ones."""
    weight, norm = scarf.expand.weight, scarf.norm
    if norm is None:
        return taps.plus_identity(weight, scarf.geometry.kernel_size), scarf.expand.bias, scarf.act.weight + 1
    return *fold_norm(weight, norm, mean, variance), scarf.act.weight


def fold_norm(
    weight: Tensor, norm: Any, mean: Tensor | None = None, variance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The weight and bias of one conv that does the work of a conv and its norm."""
    mean, variance = (norm.running_mean.clone(), norm.running_var) if mean is None else (mean, variance)
    gain = norm.weight / (variance + norm.eps).sqrt()
    filters, shifts = weight.flatten(1) * gain[:, None], norm.bias - mean * gain
    return filters.view(weight.shape).type_as(weight), shifts.type_as(weight)


def batch_statistics(scarf: Any, x: Tensor, slices: int) -> tuple[Tensor, ...]:
    """The mean and variance that SCARF's norm would take from `x`, if any. It updates the running ones."""
    norm, geometry = scarf.norm, scarf.geometry
    count: Any = len(x) * geometry.output_size(x.shape[2]) * geometry.output_size(x.shape[3])
    if norm is None or not norms.has_batch_statistics(norm, count):
        return ()
    filters = scarf.expand.weight.flatten().view(scarf.in_channels, -1, 1, *scarf.kernel_size)
    if count:
        sampling = [(size, size) for size in (geometry.stride, geometry.padding, geometry.dilation)]
        pieces = zip(x.chunk(slices, 1), filters.chunk(slices), strict=True)
        mean, variance = torch.cat([_Moments.apply(part, weight.flatten(0, 1), sampling) for part, weight in pieces], 1)
    else:  # a process without images still takes part in both exchanges
        mean = variance = x.sum() * filters.sum((2, 3, 4), dtype=_wide(filters)).flatten()
    if norms.is_synchronised(norm):
        mean, variance, count = _over_processes(mean, variance, count, norm.process_group)
    norms.update(norm, mean, variance * count / (count - 1))
    return mean, variance


class _Moments(torch.autograd.Function):
    """The means and variances of `conv(x, filters)`. The gradient of that map is one more convolution of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, sampling: list[Any]) -> Tensor:
        z = F.conv2d(x.contiguous(), filters, None, *sampling, x.shape[1])  # type: ignore[call-overload]
        ctx.sampling, ctx.dtype, ctx.count = sampling, z.dtype, z.numel() // z.shape[1]
        if z.is_cpu:  # where std_mean takes twenty times as long
            z = z.to(_wide(z))
            mean = z.mean((0, 2, 3))
            moments = torch.stack([mean, z.sub_(mean[:, None, None]).square_().mean((0, 2, 3))])
        else:
            deviation, mean = torch.std_mean(z, (0, 2, 3), correction=0)  # a variance could overflow float16
            moments = torch.stack([mean.to(_wide(z)), deviation.to(_wide(z)).square()])
        ctx.save_for_backward(x, filters, moments)
        return moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, filters, moments = ctx.saved_tensors
        x, gain = x.to(ctx.dtype).contiguous(), 2 * grad[1] / ctx.count
        scaled, shifts = gain[:, None, None, None] * filters, grad[0] / ctx.count - gain * moments[0]
        dz = F.conv2d(x, scaled.to(ctx.dtype), shifts.to(ctx.dtype), *ctx.sampling, x.shape[1])  # type: ignore[call-overload]
        rest = *ctx.sampling, False, (0, 0), x.shape[1], (*ctx.needs_input_grad[:2], False)
        return torch.ops.aten.convolution_backward(dz, x, filters.to(ctx.dtype), None, *rest)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _over_processes(mean: Tensor, variance: Tensor, count: int, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Pool every process's statistics, with one exchange in each pass."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    table = F.pad(torch.stack([mean, variance, torch.full_like(mean, count)])[:, None], (0, 0, rank, ranks - rank - 1))
    means, variances, counts = _SumOverProcesses.apply(table, group)
    total = counts.detach().sum(0)
    shares = counts.detach() / total
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), total


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverProcesses.apply(grad, ctx.group), None
