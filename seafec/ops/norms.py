"""What SCARF and MEFE need from a BatchNorm, whether they call it or something stands in for it."""

from typing import Any

import torch
import torch.distributed as dist
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn

from seafec.ops.resample import safe_layout

NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


def normalize(norm: nn.Module, x: Tensor) -> Tensor:
    """`norm(x)`, except that one value per channel has no batch statistics and so uses the running ones."""
    x = safe_layout(x)
    if not norm.training or not isinstance(norm, NORMS) or torch.jit.is_tracing():
        return norm(x)
    if has_batch_statistics(norm, x.numel() // x.shape[1]):
        return norm(x)
    return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)


torch.fx.wrap("normalize")


def has_batch_statistics(norm: nn.Module, count: int) -> bool:
    """Whether `norm` would use the statistics of a batch with `count` values per channel."""
    return norm.training and (count > 1 or is_synchronised(norm))


@torch.no_grad()
def update(norm: Any, mean: Tensor, unbiased_variance: Tensor) -> None:
    """Move the running statistics toward a batch's."""
    norm.num_batches_tracked.add_(1)
    momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    for running, batch in (norm.running_mean, mean), (norm.running_var, unbiased_variance):
        running.add_(momentum * (batch - running))


def is_synchronised(norm: nn.Module) -> bool:
    shares = isinstance(norm, nn.SyncBatchNorm) and norm.training and _is_distributed()
    return shares and dist.get_world_size(norm.process_group) > 1  # type: ignore[arg-type]


def shares_statistics(layer: nn.Module) -> bool:
    return _is_distributed() and any(is_synchronised(part) for part in layer.modules())


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
