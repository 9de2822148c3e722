"""SEAFEC's equations in plain torch. They serve export, tracing, hooks and every device without a kernel.

Learned steps arrive as callables: a layer passes its child modules, and an op passes functions of its weights.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops.geometry import Geometry

Step = Callable[[Tensor], Tensor]


def scarf(
    x: Tensor, geometry: Geometry, channels: int, attend: Step, features: Step, eca: Step, project: Step
) -> Tensor:
    """`project(attention * gate * features)`, each factor with `taps` values for every channel and output pixel."""
    taps = geometry.taps
    logits = attend(mean_of_taps(x, geometry, channels))
    batch, height, width = logits.shape[0], logits.shape[2], logits.shape[3]
    logits = logits.reshape(batch, channels, taps, height, width)
    # The softmax times `taps`, written so that equal logits give exactly 1 in any precision.
    scores = (logits - logits.amax(2, keepdim=True).detach()).exp()
    attention = (scores / scores.mean(2, keepdim=True)).reshape(batch, channels * taps, height, width)
    tapped = features(x)
    gate = channel_gate(tapped.mean((2, 3)), eca)
    return project(attention * tapped * gate[:, :, None, None])


def mean_of_taps(x: Tensor, geometry: Geometry, channels: int) -> Tensor:
    size, stride, padding, dilation = geometry
    if dilation == 1 and padding == size // 2:
        return F.avg_pool2d(x, size, stride, padding)
    return F.conv2d(x, x.new_ones((channels, 1, size, size)), None, stride, padding, dilation, channels) / geometry.taps


def channel_gate(means: Tensor, eca: Step) -> Tensor:
    """ECA over (N, C * taps) means, doubled so that it starts near 1."""
    return 2 * eca(means[:, None]).sigmoid()[:, 0]


def project_taps(x: Tensor, weight: Tensor, taps: int, groups: int) -> Tensor:
    """The 1x1 convolution of channels in (channel, tap) order by a weight stored in (tap, channel) order."""
    rows = weight.shape[0]
    return F.conv2d(x, weight.reshape(rows, taps, -1).transpose(1, 2).reshape(rows, -1, 1, 1), groups=groups)


def pool(x: Tensor, scale: int, stride: int, grid: bool) -> Tensor:
    """Average over windows of `scale` output pixels a side, or into a `scale` by `scale` grid."""
    if not grid:
        return F.avg_pool2d(x, scale * stride, ceil_mode=True, count_include_pad=False)
    # Unlike adaptive_avg_pool2d, two matrix products export at any size and are deterministic.
    return _bins(x, x.shape[2], scale) @ x @ _bins(x, x.shape[3], scale).transpose(0, 1)


def _bins(like: Tensor, size: int, count: int) -> Tensor:
    pixel = torch.arange(size, device=like.device)
    index = torch.arange(count, device=like.device)[:, None]
    inside = (((pixel + 1) * count > index * size) & (pixel * count < (index + 1) * size)).to(like.dtype)
    return inside / inside.sum(1, keepdim=True)


torch.fx.wrap("_bins")


def upsample(contexts: Sequence[Tensor], scales: Sequence[int], height: int, width: int, grid: bool) -> Tensor:
    """Bring every scale back to the output's size, side by side along the channels."""
    if grid:
        maps = [F.interpolate(context, (height, width), mode="bilinear") for context in contexts]
    else:
        maps = [
            F.interpolate(context, scale_factor=float(scale), mode="bilinear")[:, :, :height, :width]
            for context, scale in zip(contexts, scales, strict=True)
        ]
    return torch.cat(maps, 1)


def edges(features: Tensor) -> Tensor:
    """What a 3x3 blur removes."""
    return features - F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)
