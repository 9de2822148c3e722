"""MSEA-Net's plain block: a convolution, a norm and a leaky ReLU."""

from typing import Any

import torch
import torch.fx
from torch import Tensor, nn


@torch.fx.wrap
def instance_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if x.dim() == 3:
        return instance_norm(x[None], weight, bias, eps)[0]
    return torch.instance_norm(x, weight, bias, None, None, True, 0.0, eps, torch.backends.cudnn.enabled)


class InstanceNorm(nn.InstanceNorm2d):
    """An affine instance norm that takes a one-pixel map too, and returns its bias there."""

    def __init__(self, channels: int, **factory: Any) -> None:
        super().__init__(channels, affine=True, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return instance_norm(x, self.weight, self.bias, self.eps)


NORMS = {"instance": InstanceNorm, "batch": nn.BatchNorm2d}


class ConvBlock(nn.Sequential):
    """What `conv_block` builds."""


def conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, *, norm: str = "instance", **factory: Any
) -> ConvBlock:
    if norm not in NORMS:
        raise ValueError(f"norm must be 'instance' or 'batch', but is {norm!r}")
    return ConvBlock(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False, **factory),
        NORMS[norm](out_channels, **factory),
        nn.LeakyReLU(),
    )
