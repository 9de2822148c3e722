"""Sobel edge strength, the first step of EEBA."""

import torch
import torch.fx
from torch import Tensor, nn


@torch.fx.wrap
def sobel(x: Tensor) -> Tensor:
    """The functional form of `Sobel`."""
    # In fp16 the guard under the root underflows and the squares overflow.
    # Without a copy, a trace would take the wider map for `x` from here on.
    padded = x.to(torch.promote_types(x.dtype, torch.float32), copy=torch.jit.is_tracing())
    for dim in (-2, -1):  # F.pad's replication has no deterministic backward pass on CUDA
        padded = torch.cat([padded.narrow(dim, 0, 1), padded, padded.narrow(dim, padded.shape[dim] - 1, 1)], dim)
    across = padded[..., 2:] - padded[..., :-2]
    down = padded[..., 2:, :] - padded[..., :-2, :]
    gx = (across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]) / 8
    gy = (down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]) / 8
    edges = (gx * gx + gy * gy + 1e-6).sqrt()
    return edges.type_as(x) if x.is_floating_point() else edges


class Sobel(nn.Module):
    """Each channel's gradient magnitude, `sqrt(gx^2 + gy^2 + 1e-6)`: (B, C, H, W) -> (B, C, H, W).

    The filters are divided by 8, so a ramp of slope 1 gives 1. The border is replicated, so it is not an edge.
    """

    def forward(self, x: Tensor) -> Tensor:
        return sobel(x)
