"""MSEA-Net's edge-enhanced bottleneck attention."""

import torch
from torch import Tensor, nn

from seafec.layers.sobel import Sobel
from seafec.layers.spa import SPA
from seafec.ops import resample


class EEBA(nn.Module):
    """Adds spatial attention over the input's edges, then max-pools: (B, C, H, W) -> (B, C, H // 2, W // 2).

    `pool=False` keeps the size.
    """

    pool = True  # for pickles that lack it

    def __init__(
        self,
        channels: int,
        *,
        pool: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels, self.pool = channels, pool
        self.sobel = Sobel()
        self.spa = SPA(channels, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.spa(self.sobel(x))
        return resample.max_pool(x) if self.pool else x
