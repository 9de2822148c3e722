"""SCARF: spatial and channel attention over a convolution's receptive field."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seafec.layers.base import ConvLike, Device, Size, fusable, knows
from seafec.layers.takeover import conv_arguments, match_state, refuse_conv_weights
from seafec.ops import reference
from seafec.ops.dispatch import is_traced
from seafec.ops.norms import normalize
from seafec.ops.reference import plus_identity


@fusable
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
        width = in_channels * self.geometry.taps
        span = int((math.log2(width) + 1) / 2) | 1
        expand, act = (nn.Conv2d, nn.PReLU) if norm else (OffsetConv2d, OffsetPReLU)
        self.attend = nn.Conv2d(in_channels, width, 1, groups=in_channels, bias=False, **factory)
        self.expand = expand(in_channels, width, *self.geometry, groups=in_channels, bias=not norm, **factory)
        self.norm = nn.BatchNorm2d(width, **factory) if norm else None
        self.act = act(init=0.0 if norm else -1.0, **factory)
        self.eca = nn.Conv1d(1, 1, span, padding=span // 2, bias=False, **factory)
        self.project = TapProjection(width, out_channels, self.geometry.taps, groups, **factory)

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
        self.project.weight.copy_(weight.permute(0, 2, 3, 1).reshape(len(weight), -1, 1, 1))
        if bias is not None:
            self.get_parameter("bias").copy_(bias)

    def reference(self, x: Tensor) -> Tensor:
        steps: tuple[reference.TapStep, ...] = self.attend, self._features, self.project
        if self._can_export_folded(x):
            steps = reference.steps_by_tap(*self._folded(), self.project.weight, self.geometry, self.groups)
        attend, features, project = steps
        return reference.scarf(x, self.geometry, self.in_channels, attend, features, self.eca, project)

    def _can_export_folded(self, x: Tensor) -> bool:
        """Whether a graph is being recorded for a runtime, and nothing depends on calls to the children."""
        if not (torch.jit.is_tracing() or (is_traced(x) and torch.onnx.is_in_onnx_export())):
            return False
        return x.dtype == torch.float32 and not any(
            child.training or child._forward_hooks or child._forward_pre_hooks or not knows(child)
            for child in self.children()
        )

    def _features(self, x: Tensor) -> Tensor:
        x = self.expand(x)
        return self.act(x if self.norm is None else normalize(self.norm, x))

    def _folded(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The filters and shifts with the norm's running statistics folded in, the slope, and `attend`."""
        shape, norm = (self.in_channels, self.geometry.taps), self.norm
        if norm is None:
            filters, slope = plus_identity(self.expand.weight, self.geometry.kernel_size), self.act.weight + 1
            shifts: Any = self.expand.bias
        else:
            assert norm.running_mean is not None and norm.running_var is not None
            gain, slope = norm.weight * (norm.running_var + norm.eps).rsqrt(), self.act.weight
            filters, shifts = self.expand.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain
        return filters, shifts.view(shape), slope, self.attend.weight.reshape(shape)

    def check_children(self) -> None:
        self._check_conv("expand", self.geometry.stride, self.geometry.dilation)
        self._check_conv("attend", 1, 1)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "norm": self.norm is not None}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # The two structures share key names, and read them differently, so a loose load must not pass.
        if self.norm is None:
            refuse_conv_weights(state_dict, prefix)
        other = "norm.weight" if self.norm is None else "expand.bias"
        if prefix + other in state_dict and other not in dict(self.named_parameters()):
            fresh, kept = "a fresh layer (norm=True, weights='reset')", "a kept layer (norm=False, weights='keep')"
            stored, built = (fresh, kept) if self.norm is None else (kept, fresh)
            raise RuntimeError(f"the weights at '{prefix}' are those of {stored}, but the model has {built}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


@fusable
class TapProjection(nn.Conv2d):
    """The paper's stride-k convolution over rearranged taps, as the 1x1 convolution that it equals.

    The weight is stored with taps outermost, the order in which the fused ops multiply by it.
    """

    def __init__(self, width: int, out_channels: int, taps: int, groups: int, **factory: Any) -> None:
        super().__init__(width, out_channels, 1, groups=groups, bias=False, **factory)
        self.taps = taps

    def forward(self, x: Tensor) -> Tensor:
        return reference.project_taps(x, self.weight, self.taps, self.groups)


@fusable
class OffsetConv2d(nn.Conv2d):
    """Tap filters stored as offsets from picking one tap each, so that weight decay pulls toward the plain conv."""

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, plus_identity(self.weight, self.kernel_size[0]), self.bias)


@fusable
class OffsetPReLU(nn.PReLU):
    """A slope stored as its offset from 1, for the same reason."""

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self.weight + 1)


torch.fx.wrap("plus_identity")
torch.fx.wrap("normalize")
