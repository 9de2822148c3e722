"""What SCARF and MEFE need from a BatchNorm, whether they call it or a fused op stands in for it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

Norm = nn.BatchNorm2d | nn.SyncBatchNorm


def normalize(norm: nn.Module, x: Tensor) -> Tensor:
    """`norm(x)`, except that one value per channel has no batch statistics and so uses the running ones."""
    if not norm.training or not isinstance(norm, Norm) or torch.jit.is_tracing():
        return norm(x)
    if has_batch_statistics(norm, x.numel() // x.shape[1]):
        return norm(x)
    return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)


def has_batch_statistics(norm: Norm, count: int) -> bool:
    """Whether `norm` would use the statistics of a batch with `count` values per channel."""
    return norm.training and (count > 1 or is_synchronised(norm))


@torch.no_grad()
def update(norm: Norm, mean: Tensor, unbiased_variance: Tensor) -> None:
    """Move the running statistics toward a batch's."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    norm.num_batches_tracked += 1
    momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    norm.running_mean += momentum * (mean - norm.running_mean)
    norm.running_var += momentum * (unbiased_variance - norm.running_var)


def is_synchronised(norm: Norm) -> bool:
    return (
        isinstance(norm, nn.SyncBatchNorm)
        and dist.is_available()
        and dist.is_initialized()
        and dist.get_world_size(norm.process_group) > 1
    )
