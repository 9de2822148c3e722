"""MEFE: multi-scale edge feature enhancement."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seafec.layers.base import ConvLike, Device, Size, whole
from seafec.ops import norms, resample


class MEFE(ConvLike):
    """Pools at several scales, sharpens each scale's edges, and fuses them with a 1x1 convolution.

    From the SEAFEC paper. The positional arguments are `Conv2d`'s, and set the output's shape alone: MEFE mixes
    all channels whatever `groups` is. `padding=None` keeps the size.

    Args:
        scales: the pool sizes. A scale of 1 works at full resolution.
        pooling: `"window"` averages windows of that many output pixels a side. `"grid"` averages into a grid of
            that many cells a side, whatever the image's size.

    >>> MEFE(8, 16, stride=2)(torch.randn(2, 8, 9, 9)).shape
    torch.Size([2, 16, 5, 5])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size | str | None = None,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = False,
        *,
        scales: Sequence[int] = (3, 5, 7),
        pooling: str = "window",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device, dtype)
        if pooling not in ("window", "grid"):
            raise ValueError(f"pooling must be 'window' or 'grid', but is {pooling!r}")
        if not isinstance(scales, Sequence) or not scales or len(set(scales)) < len(scales):
            raise ValueError(f"scales must be a list of different pool sizes, such as (3, 5, 7), but is {scales!r}")
        self.scales, self.pooling = tuple(sorted(whole("each of scales", scale) for scale in scales)), pooling
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        each = max(in_channels // len(scales), 1)
        width = each * len(scales)
        # The keys put the pooling into the state_dict, where no shape would tell one from another.
        self.context = nn.ModuleDict(
            {f"{pooling}{scale}": Context(in_channels, each, **factory) for scale in self.scales}
        )
        self.edge = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False, **factory)
        self.mix = nn.Conv2d(width, width, 1, groups=len(scales), bias=False, **factory)
        self.norm = nn.BatchNorm2d(width, **factory)
        self.fuse = nn.Conv2d(width, out_channels, 1, bias=False, **factory)
        self.record_parts()

    def reference(self, x: Tensor) -> Tensor:
        features = self.features(x)
        refined = norms.normalize(self.norm, self.mix(self.edge(self.edges(features))))
        return self.fuse(features + refined.sigmoid())

    def features(self, x: Tensor) -> Tensor:
        """Each scale's pooled context at the output's size, side by side along the channels."""
        height, width = self.geometry.output_size(x.shape[2]), self.geometry.output_size(x.shape[3])
        if margin := self.geometry.margin():  # puts the output on the convolution's own grid
            x = F.pad(x, [margin] * 4)
        x, maps = x.contiguous(), []
        for scale, context in zip(self.scales, self.context.values(), strict=True):
            pooled = context(resample.pool(x, scale, self.geometry.stride, self.pooling))
            maps.append(resample.upsample(pooled, scale, height, width, self.pooling, self.training))
        return torch.cat(maps, 1)

    def edges(self, features: Tensor) -> Tensor:
        """What a 3x3 blur removes."""
        return resample.minus_blur(features, self.training)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "scales": self.scales, "pooling": self.pooling}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        start = prefix + "context."
        stored = {key.removeprefix(start).partition(".")[0] for key in state_dict if key.startswith(start)}
        if not stored <= set(self.context):
            raise RuntimeError(
                f"the weights at '{prefix}' were trained with other scales or pooling ({', '.join(sorted(stored))}) "
                f"than the model has ({', '.join(self.context)})"
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Context(nn.Module):
    """One scale's pooled map through a 1x1 and a depthwise 3x3 convolution, each with its norm and a ReLU."""

    def __init__(self, in_channels: int, channels: int, **factory: Any) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(in_channels, channels, 1, bias=False, **factory)
        self.reduce_norm = nn.BatchNorm2d(channels, **factory)
        self.spread = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False, **factory)
        self.spread_norm = nn.BatchNorm2d(channels, **factory)

    def forward(self, x: Tensor) -> Tensor:
        x = norms.normalize(self.reduce_norm, self.reduce(x)).relu()
        return norms.normalize(self.spread_norm, self.spread(x)).relu()
