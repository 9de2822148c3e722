"""SEAFEC: SCARF and MEFE side by side, in place of one convolution."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from seafec.layers.base import ConvLike, Device, Size
from seafec.layers.mefe import MEFE
from seafec.layers.scarf import SCARF
from seafec.layers.takeover import conv_arguments, match_state, refuse_conv_weights


class SEAFEC(ConvLike):
    """`alpha * SCARF(x) + (1 - alpha) * MEFE(x)`, with a learned `alpha`.

    This is the weighted sum of the paper's method section, not the concatenation that its cost table implies.
    The output is linear: the host's own norm and activation follow it.

    The positional arguments are `Conv2d`'s. `padding=None` keeps the size.

    Args:
        scales, pooling: see `MEFE`.
        alpha: the starting weight of SCARF, strictly between 0 and 1.
        norm: True builds the paper's layer. False builds the one that `from_conv` fills, in which SCARF has a
            bias in place of its BatchNorm, and is divided by the starting `alpha`.

    >>> conv, x = nn.Conv2d(8, 16, 3, padding=1), torch.randn(2, 8, 9, 9)
    >>> torch.allclose(SEAFEC.from_conv(conv)(x), conv(x), atol=1e-5)
    True
    """

    scarf: SCARF
    mefe: MEFE
    start_alpha: float
    start_logit: Tensor
    logit_offset: Tensor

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
        alpha: float = 0.5,
        norm: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device, dtype)
        if not isinstance(alpha, Real) or not 0 < alpha < 1:
            raise ValueError(f"alpha must lie strictly between 0 and 1, but is {alpha!r}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.start_alpha = float(alpha)
        self.scarf = SCARF(in_channels, out_channels, *self.geometry, groups, norm=norm, **factory)
        self.mefe = MEFE(in_channels, out_channels, *self.geometry, groups, scales=scales, pooling=pooling, **factory)
        # As an offset, the logit decays toward its start, and cancels exactly against it in any precision.
        self.logit_offset = nn.Parameter(torch.empty(1, **factory))
        self.register_buffer("start_logit", torch.empty(1, **factory))
        self.reset_parameters()
        self.record_parts()

    def reference(self, x: Tensor) -> Tensor:
        scarf, mefe, alpha = self.scarf(x), self.mefe(x), self.alpha
        weight = alpha / self.start_logit.sigmoid() if self.scarf.norm is None else alpha  # a kept SCARF starts at 1
        return (weight.type_as(scarf) * scarf).addcmul(mefe, (1 - alpha).type_as(mefe))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.logit_offset)
        nn.init.constant_(self.start_logit, math.log(self.start_alpha / (1 - self.start_alpha)))

    @classmethod
    def from_conv(cls, conv: nn.Conv2d, **options: Any) -> "SEAFEC":
        """A layer that computes what `conv` does, in training and in evaluation.

        `options` are `scales`, `pooling` and `alpha`.
        """
        layer = cls(**conv_arguments(conv), **{"norm": False, **options})
        layer.take_over(conv.weight, conv.bias)
        match_state(layer, conv)
        return layer

    @torch.no_grad()
    def take_over(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Become the plain convolution with these weights."""
        self.scarf.take_over(weight)
        self.mefe.fuse.weight.zero_()
        self.reset_parameters()
        if bias is not None:
            self.get_parameter("bias").copy_(bias)

    @property
    def alpha(self) -> Tensor:
        """The present weight of SCARF."""
        return (self.start_logit + self.logit_offset).sigmoid()

    def arguments(self) -> dict[str, Any]:
        options = {"scales": self.mefe.scales, "pooling": self.mefe.pooling, "alpha": self.start_alpha}
        return {**super().arguments(), **options, "norm": self.scarf.norm is not None}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.scarf.norm is None:
            refuse_conv_weights(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
