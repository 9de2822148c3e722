"""MSEA-Net's edge-enhanced bottleneck attention."""

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn

from seafec.layers.sobel import Sobel
from seafec.layers.spa import SPA


@torch.fx.wrap
def halve(x: Tensor) -> Tensor:
    """A 2x2 max-pool that leaves a side of one pixel as it is."""
    return F.max_pool2d(x, 2 if torch.jit.is_tracing() else [1 if side == 1 else 2 for side in x.shape[-2:]])


class EEBA(nn.Module):
    """Adds spatial attention over the input's edges, then max-pools: (B, C, H, W) -> (B, C, H // 2, W // 2)."""

    def __init__(
        self, channels: int, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.channels = channels
        self.sobel = Sobel()
        self.spa = SPA(channels, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return halve(x + self.spa(self.sobel(x)))
