"""SCARF's steps along the taps, written to move few bytes. Their maps have a channel for each (channel, tap)."""

from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from seafec.ops import resample
from seafec.ops.torch_private import is_traced


@torch.fx.wrap
def softmax(logits: Tensor, taps: int) -> Tensor:
    """Over each channel's taps."""
    # Without a dtype, CUDA's autocast widens this map and all that follow. With one, a trace would freeze it.
    dtype = None if torch.jit.is_tracing() else logits.dtype
    return torch.unflatten(logits, 1, (-1, taps)).softmax(2, dtype=dtype).flatten(1, 2)


@torch.fx.wrap
def weigh(attention: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """`attention * features`, and the features' means over each image."""
    return (_weigh if is_traced(features) or torch.compiler.is_compiling() else _Weigh.apply)(attention, features)


def _weigh(attention: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    return attention * features, features.mean((2, 3))


class _Weigh(torch.autograd.Function):
    """Autograd would spread the means' gradient over a map of its own, and then add the two maps."""

    @staticmethod
    def forward(ctx: Any, attention: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(attention, features)
        return _weigh(attention, features)

    @staticmethod
    def backward(ctx: Any, d_weighted: Tensor, d_means: Tensor) -> tuple[Tensor, Tensor]:
        attention, features = ctx.saved_tensors
        each = d_means[:, :, None, None] / (features.shape[2] * features.shape[3])
        return d_weighted * features, each.addcmul(d_weighted, attention)


@torch.fx.wrap
def project(x: Tensor, gate: Tensor, weight: Tensor, taps: int, groups: int) -> Tensor:
    """The 1x1 convolution of `gate * x`, by a weight that is stored with the taps outermost."""
    weight = weight.reshape(weight.shape[0], taps, -1).transpose(1, 2).flatten(1)
    if is_traced(x) or torch.compiler.is_compiling() or x.shape[2] * x.shape[3] <= len(weight) // groups:
        return F.conv2d(x * gate[:, :, None, None], weight[:, :, None, None], groups=groups)
    # The weight is smaller than an image's map, so it takes the gate.
    weight = rearrange(weight, "(group out) tap -> group out tap", group=groups)
    gate = rearrange(gate, "n (group tap) -> n group 1 tap", group=groups)
    y = (weight * gate) @ rearrange(x, "n (group tap) h w -> n group tap (h w)", group=groups)
    return rearrange(y, "n group out (h w) -> n (group out) h w", h=x.shape[2])


@torch.fx.wrap
def plus_identity(offsets: Tensor, size: int) -> Tensor:
    """Tap filters from their offsets to the filters that pick one tap each."""
    tap = resample.arange(size * size, offsets)
    identity = (tap[:, None] == tap).type_as(offsets)
    return (offsets.reshape(-1, size * size, size * size) + identity).reshape(-1, 1, size, size)
