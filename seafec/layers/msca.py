"""MSEA-Net's multi-scale spatial-channel attention block."""

from typing import Any

import torch
from torch import Tensor, nn

from seafec.layers.channels_last import backend_for, convolve, run_fused
from seafec.layers.conv_block import ConvBlock, InstanceNorm, conv_block
from seafec.layers.msca_whole import finish_on_cpu, run_on_gpu
from seafec.layers.spa import SPA

_STOCK = (InstanceNorm, nn.AdaptiveAvgPool2d, nn.Conv2d, nn.LeakyReLU, nn.ReLU, nn.Sequential, nn.Sigmoid)


def knows(part: Any) -> bool:
    """Whether the fused path can stand in for an MSCA, or for a module inside one."""
    return part.is_intact() if type(part) in (MSCA, ConvBlock, SPA) else type(part) in _STOCK


class MSCA(nn.Module):
    """Features at three scales, refined by spatial and then channel attention.

    (B, in_channels, H, W) -> (B, out_channels, H, W). The scales take a half and two quarters of `out_channels`,
    which must be a multiple of 4.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if out_channels < 4 or out_channels % 4:
            raise ValueError(f"MSCA's out_channels must be a positive multiple of 4, not {out_channels}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_channels, self.out_channels = in_channels, out_channels
        half, quarter = out_channels // 2, out_channels // 4
        self.first = conv_block(in_channels, half, 1, **factory)
        self.second = conv_block(half, quarter, 3, **factory)
        self.third = conv_block(quarter, quarter, 3, **factory)
        self.spa = SPA(out_channels, **factory)
        self.se = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(out_channels, quarter, 1, **factory),
            nn.ReLU(),
            nn.Conv2d(quarter, out_channels, 1, **factory),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        backend = backend_for(self, x, knows if self.is_intact() else lambda _: False)
        if backend == "numba":
            return run_fused(self.fused, x, backend)
        if backend == "triton" and (y := run_on_gpu(self, x)) is not None:
            return y
        x1 = self.first(x)
        x2 = self.second(x1)
        scales = torch.cat([x1, x2, self.third(x2)], -3)
        refined = self.spa(scales)
        return refined * self.se(refined) + scales

    def is_intact(self) -> bool:
        return type(self.first) is type(self.second) is type(self.third) is ConvBlock and type(self.spa) is SPA

    def fused(self, x: Tensor, backend: str) -> Tensor:
        return self.finish(convolve(self.first[0], x, backend), backend)

    def finish(self, raw: Tensor, backend: str) -> Tensor:
        """The steps after the first conv, on (N, H, W, C)."""
        if (y := finish_on_cpu(self, raw)) is not None:
            return y
        x1 = self.first.activate(raw, backend)
        x2 = self.second.fused(x1, backend)
        scales = torch.cat([x1, x2, self.third.fused(x2, backend)], 3)
        refined = self.spa.fused(scales, backend)
        return scales.addcmul(refined, self.se(refined.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
