"""SEAFEC's equations in plain torch. They serve export, tracing, hooks and every device without a kernel.

Learned steps arrive as callables: a layer passes its child modules, and an op passes functions of its weights.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops.geometry import Geometry

Step = Callable[[Tensor], Tensor]
#: Gives or takes a value for every tap: as one map of C * taps channels, or as a list of maps of C channels.
TapStep = Callable[[Any], Any]


def blend(scarf: Tensor, mefe: Tensor, start: Tensor, offset: Tensor, rescale: bool) -> Tensor:
    """`alpha * scarf + (1 - alpha) * mefe`. With `rescale`, SCARF's weight is divided by its starting value."""
    alpha = (start + offset).sigmoid()
    weight = alpha / start.sigmoid() if rescale else alpha
    return weight.to(scarf.dtype) * scarf + (1 - alpha).to(scarf.dtype) * mefe


def scarf(
    x: Tensor, geometry: Geometry, channels: int, attend: TapStep, features: TapStep, eca: Step, project: TapStep
) -> Tensor:
    """`project(attention * gate * features)`, each factor with `taps` values for every channel and output pixel."""
    logits, tapped = attend(mean_of_taps(x, geometry, channels)), features(x)
    listed = isinstance(logits, list)
    if not listed:
        shape = logits.shape[0], channels, geometry.taps, logits.shape[2], logits.shape[3]
        logits, tapped = [logits.reshape(shape)], [tapped.reshape(shape)]
    # The softmax times `taps`, written so that equal logits give exactly 1 in any precision.
    top = (reduce(torch.maximum, logits) if listed else logits[0].amax(2, keepdim=True)).detach()
    scores = [(part - top).exp() for part in logits]
    mean_score = reduce(torch.add, scores) / geometry.taps if listed else scores[0].mean(2, keepdim=True)
    means = torch.stack([part.mean((-2, -1)) for part in tapped], -1)
    gate = channel_gate(means.flatten(1), eca).reshape(means.shape)
    weighted = [score / mean_score * tapped[i] * gate[..., i, None, None] for i, score in enumerate(scores)]
    return project(weighted if listed else weighted[0].flatten(1, 2))


def steps_by_tap(
    filters: Tensor, shifts: Tensor, slope: Tensor, attend: Tensor, project: Tensor, geometry: Geometry, groups: int
) -> tuple[TapStep, TapStep, TapStep]:
    """`scarf`'s attend, features and project from folded weights, one tap at a time.

    ONNX Runtime and OpenVINO run that about twice as fast: they have kernels for a plain depthwise convolution, and
    no map is regrouped. Shapes are as for the fused op.
    """
    size, *sampling = geometry
    taps, channels = range(geometry.taps), int(attend.shape[0])
    filters = filters.reshape(channels, geometry.taps, 1, size, size)
    project = project.reshape(project.shape[0], geometry.taps, -1, 1, 1)

    def features(x: Tensor) -> list[Tensor]:
        maps = (F.conv2d(x, filters[:, tap], shifts[:, tap], *sampling, channels) for tap in taps)  # type: ignore[call-overload]
        return [part * slope + part.relu() * (1 - slope) for part in maps]  # ONNX Runtime's own PRelu is slow

    return (
        lambda mean: [mean * attend[:, tap, None, None] for tap in taps],
        features,
        lambda parts: reduce(torch.add, (F.conv2d(parts[tap], project[:, tap], groups=groups) for tap in taps)),
    )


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


def plus_identity(offsets: Tensor, size: int) -> Tensor:
    """Tap filters from their offsets to the filters that pick one tap each."""
    tap = torch.arange(size * size, device=offsets.device)
    identity = (tap[:, None] == tap).to(offsets.dtype)
    return (offsets.reshape(-1, size * size, size * size) + identity).reshape(-1, 1, size, size)


def mefe(
    x: Tensor, geometry: Geometry, scales: Sequence[int], grid: bool, contexts: Iterable[Step], refine: Step, fuse: Step
) -> Tensor:
    """`fuse(f + sigmoid(refine(edges(f))))`, where `f` is each scale's pooled context at the output's size."""
    height, width = geometry.output_size(x.shape[2]), geometry.output_size(x.shape[3])
    if geometry.margin():  # puts the output on the convolution's own grid
        x = F.pad(x, [geometry.margin()] * 4)
    pooled = [context(pool(x, scale, geometry.stride, grid)) for scale, context in zip(scales, contexts, strict=True)]
    features = upsample(pooled, scales, height, width, grid)
    return fuse(features + refine(edges(features)).sigmoid())


def pool(x: Tensor, scale: int, stride: int, grid: bool) -> Tensor:
    """Average over windows of `scale` output pixels a side, or into a `scale` by `scale` grid."""
    if grid:  # unlike adaptive_avg_pool2d, two matrix products export at any size and are deterministic
        return _bins(x, x.shape[2], scale) @ x @ _bins(x, x.shape[3], scale).transpose(0, 1)
    window = scale * stride
    if torch.jit.is_tracing() or (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()):
        # OpenVINO refuses a window that is larger than the map.
        sums, shares = (F.avg_pool2d(F.pad(t, [0, window - 1] * 2), window) for t in (x, torch.ones_like(x[:1, :1])))
        return sums / shares
    return F.avg_pool2d(x, window, ceil_mode=True, count_include_pad=False)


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
            _crop(F.interpolate(context, scale_factor=float(scale), mode="bilinear"), height, width)
            for context, scale in zip(contexts, scales, strict=True)
        ]
    return torch.cat(maps, 1)


def _crop(x: Tensor, height: int, width: int) -> Tensor:
    if not torch.compiler.is_compiling():
        return x[:, :, :height, :width]
    # A slice would tie torch.export's graph to whether anything was cut from its example.
    return x.index_select(2, torch.arange(height, device=x.device)).index_select(
        3, torch.arange(width, device=x.device)
    )


def edges(features: Tensor) -> Tensor:
    """What a 3x3 blur removes."""
    return features - F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)
