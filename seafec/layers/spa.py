"""The spatial attention that MSCA and EEBA share."""

from typing import Any

import torch
from torch import Tensor, nn

from seafec.ops import msea_net
from seafec.ops.unmodified import Checked


class SPA(Checked):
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
        self.record_parts()

    def forward(self, x: Tensor) -> Tensor:
        if (y := msea_net.fused_spa(self, x)) is not None:
            return y
        return self.project(self.attend(x) * x) + x

    def arguments(self) -> dict[str, Any]:
        return {"channels": self.project.in_channels}
