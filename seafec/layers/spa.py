"""The spatial attention that MSCA and EEBA share."""

from typing import Any

import torch
from torch import Tensor, nn

from seafec.layers.channels_last import backend_for, convolve, holds, run_fused


class SPA(nn.Module):
    """`project(attend(x) * x) + x`, where `attend` sees 23x23 pixels: (B, C, H, W) -> (B, C, H, W)."""

    def __init__(
        self, channels: int, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.attend = nn.Sequential(
            nn.Conv2d(channels, channels, 1, **factory),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 5, padding=2, groups=channels, **factory),
            nn.Conv2d(channels, channels, 7, padding=9, dilation=3, groups=channels, **factory),
            nn.Conv2d(channels, channels, 1, **factory),
        )
        self.project = nn.Conv2d(channels, channels, 1, **factory)

    def forward(self, x: Tensor) -> Tensor:
        backend = backend_for(self, x, lambda _: self.is_intact())
        if backend == "numba":
            return run_fused(self.fused, x, backend)
        return self.project(self.attend(x) * x) + x

    def is_intact(self) -> bool:
        conv = nn.Conv2d
        return holds(self.attend, conv, nn.ReLU, conv, conv, conv) and type(self.project) is conv

    def fused(self, x: Tensor, backend: str) -> Tensor:
        first, _, near, far, last = self.attend
        y = convolve(first, x, backend, "relu")
        y = convolve(near, y, backend)
        y = convolve(far, y, backend)
        y = convolve(last, y, backend, "times", x)
        return convolve(self.project, y, backend, "plus", x)
