"""MSEA-Net's multi-scale spatial-channel attention block."""

from typing import Any

import torch
from torch import Tensor, nn

from seafec.layers.conv_block import conv_block
from seafec.layers.spa import SPA
from seafec.ops import msea_net
from seafec.ops.unmodified import Checked


class MSCA(Checked):
    """Features at three scales, refined by spatial and then channel attention.

    (B, in_channels, H, W) -> (B, out_channels, H, W). The scales take a half and two quarters of `out_channels`,
    which must be a multiple of 4. `norm` is the paper's `"instance"`, or `"batch"`.
    """

    norm = "instance"  # for pickles that lack it

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        norm: str = "instance",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if out_channels < 4 or out_channels % 4:
            raise ValueError(f"MSCA's out_channels must be a positive multiple of 4, not {out_channels}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_channels, self.out_channels, self.norm = in_channels, out_channels, norm
        half, quarter = out_channels // 2, out_channels // 4
        self.first = conv_block(in_channels, half, 1, norm=norm, **factory)
        self.second = conv_block(half, quarter, 3, norm=norm, **factory)
        self.third = conv_block(quarter, quarter, 3, norm=norm, **factory)
        self.spa = SPA(out_channels, **factory)
        self.se = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(out_channels, quarter, 1, **factory),
            nn.ReLU(),
            nn.Conv2d(quarter, out_channels, 1, **factory),
            nn.Sigmoid(),
        )
        self.record_parts()

    def forward(self, x: Tensor) -> Tensor:
        return msea_net.run_msca(self, x)  # self.reference(x), or fused ops that compute the same

    def reference(self, x: Tensor) -> Tensor:
        x1 = self.first(x)
        x2 = self.second(x1)
        scales = torch.cat([x1, x2, self.third(x2)], -3)
        refined = self.spa(scales)
        return refined * self.se(refined) + scales

    def arguments(self) -> dict[str, Any]:
        return {"in_channels": self.in_channels, "out_channels": self.out_channels, "norm": self.norm}
