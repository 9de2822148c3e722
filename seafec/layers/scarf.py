"""SCARF: spatial and channel attention over a convolution's receptive field."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from seafec.layers.base import ConvLike, Device, Size
from seafec.layers.takeover import conv_arguments, match_state, refuse_conv_weights
from seafec.ops import norms, resample, taps


class SCARF(ConvLike):
    """A convolution whose taps are reweighted at every position (RFAConv) and by a channel gate (ECA).

    From the SEAFEC paper. The softmax is scaled by the number of taps and the gate by 2, so that both start near
    1. The paper leaves the activation unnamed: here it is a PReLU with one slope, which starts as a ReLU.

    The positional arguments are `Conv2d`'s. `padding=None` keeps the size.

    Args:
        norm: the paper's BatchNorm over the tap features. `from_conv` puts a bias in its place.

    >>> SCARF(8, 16, stride=2)(torch.randn(2, 8, 9, 9)).shape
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
        norm: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device, dtype)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        width = in_channels * self.taps
        span = int((math.log2(width) + 1) / 2) | 1
        expand, act = (nn.Conv2d, nn.PReLU) if norm else (OffsetConv2d, OffsetPReLU)
        self.attend = nn.Conv2d(in_channels, width, 1, groups=in_channels, bias=False, **factory)
        self.expand = expand(in_channels, width, *self.geometry, groups=in_channels, bias=not norm, **factory)
        self.norm = nn.BatchNorm2d(width, **factory) if norm else None
        self.act = act(init=0.0 if norm else -1.0, **factory)
        self.eca = nn.Conv1d(1, 1, span, padding=span // 2, bias=False, **factory)
        self.project = TapProjection(width, out_channels, self.taps, groups, **factory)
        self.record_parts()

    @property
    def taps(self) -> int:
        return self.geometry.kernel_size**2

    def reference(self, x: Tensor) -> Tensor:
        weighted, means = taps.weigh(self.attention(x), self.features(x))
        return self.project(weighted, self.gate(means))

    def attention(self, x: Tensor) -> Tensor:
        """(N, C * taps, H, W): at each output pixel, the weights of a channel's taps add up to 1."""
        logits = self.attend(resample.patch_mean(x, *self.geometry, self.training))
        return taps.softmax(logits, self.taps)

    def features(self, x: Tensor) -> Tensor:
        """(N, C * taps, H, W): what each tap sees."""
        x = self.expand(x)
        return self.act(x if self.norm is None else norms.normalize(self.norm, x))

    def gate(self, means: Tensor) -> Tensor:
        """(N, C * taps): ECA over the features' means, scaled so that `attention * gate` starts near 1."""
        return 2 * self.taps * self.eca(means[:, None]).sigmoid()[:, 0]

    @classmethod
    def from_conv(cls, conv: nn.Conv2d, **options: Any) -> "SCARF":
        """A layer that computes what `conv` does, in training and in evaluation."""
        layer = cls(**conv_arguments(conv), **{"norm": False, **options})
        layer.take_over(conv.weight, conv.bias)
        match_state(layer, conv)
        return layer

    @torch.no_grad()
    def take_over(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Become the plain convolution with these weights."""
        if self.norm is not None:
            raise ValueError("only a layer built with norm=False can take over a conv's weights")
        for parameter in self.parameters():
            parameter.zero_()
        self.project.weight.copy_(rearrange(weight, "out channel row column -> out (row column channel) 1 1"))
        if bias is not None:
            self.get_parameter("bias").copy_(bias)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "norm": self.norm is not None}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # The two structures share key names, and read them differently, so a loose load must not pass.
        if self.norm is None:
            refuse_conv_weights(state_dict, prefix)
        other = "norm.weight" if self.norm is None else "expand.bias"
        if prefix + other in state_dict and other not in dict(self.named_parameters()):
            reset, kept = "a reset layer (norm=True, weights='reset')", "a kept layer (norm=False, weights='keep')"
            stored, built = (reset, kept) if self.norm is None else (kept, reset)
            raise RuntimeError(f"the weights at '{prefix}' are those of {stored}, but the model has {built}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class TapProjection(nn.Conv2d):
    """The paper's stride-k convolution over rearranged taps, as the 1x1 convolution that it equals.

    The weight is stored with taps outermost, the order in which the fused ops multiply by it.
    """

    def __init__(self, width: int, out_channels: int, taps: int, groups: int, **factory: Any) -> None:
        super().__init__(width, out_channels, 1, groups=groups, bias=False, **factory)
        self.taps = taps

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        """The projection of `gate * x`, where `gate` has one value for each image and channel."""
        return taps.project(x, gate, self.weight, self.taps, self.groups)


class OffsetConv2d(nn.Conv2d):
    """Tap filters stored as offsets from picking one tap each, so that weight decay pulls toward the plain conv."""

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, taps.plus_identity(self.weight, self.kernel_size[0]), self.bias)


class OffsetPReLU(nn.PReLU):
    """A slope stored as its offset from 1, for the same reason."""

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self.weight + 1)
