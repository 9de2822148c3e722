"""SCARF's fused ops. Maps are (N, H, W, C), `geometry` holds a `Geometry`, and K is its number of taps."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops import reference
from seafec.ops.geometry import Geometry
from seafec.ops.library import FusedOp


def _scarf_fake(x: Tensor, filters: Tensor, *arguments: Tensor | list[int]) -> list[Tensor]:
    *_, project, geometry = arguments
    assert isinstance(project, Tensor) and isinstance(geometry, list)
    batch, height, width, channels = x.shape
    size = Geometry(*geometry).output_size
    y = x.new_empty((batch, size(height), size(width), project.shape[0]))
    return [y, filters.new_empty((batch, channels * filters.shape[1]))]


def _scarf_reference(
    x: Tensor,
    filters: Tensor,
    shifts: Tensor,
    slope: Tensor,
    attend: Tensor,
    eca: Tensor,
    scale: Tensor,
    project: Tensor,
    geometry: list[int],
) -> list[Tensor]:
    channels, taps = attend.shape
    size, *sampling = geometry

    def features(x: Tensor) -> Tensor:
        return F.prelu(F.conv2d(x, filters.view(-1, 1, size, size), shifts.view(-1), *sampling, channels), slope)

    y = reference.scarf(
        x.permute(0, 3, 1, 2),
        Geometry(*geometry),
        channels,
        partial(F.conv2d, weight=attend.view(-1, 1, 1, 1), groups=channels),
        features,
        partial(F.conv1d, weight=eca.view(1, 1, -1), padding=len(eca) // 2),
        partial(reference.project_taps, weight=project, taps=taps, groups=channels * taps // project.shape[1]),
    )
    return [scale * y.permute(0, 2, 3, 1)]


#: `scale` times SCARF, and the (N, C * K) means of its features, which the backward pass reuses.
#: In float32: filters (C, K, K) and shifts (C, K) with the norm folded in, slope (1,), attend (C, K),
#: eca (span,), scale (1,). In the dtype of x: project (out channels, K * C / groups), taps outermost.
scarf = FusedOp(
    "scarf",
    "Tensor x, Tensor filters, Tensor shifts, Tensor slope, Tensor attend, Tensor eca, Tensor scale, Tensor project, "
    "int[] geometry",
    family="scarf",
    fake=_scarf_fake,
    reference=_scarf_reference,
    kept=1,
)


def _moments_fake(x: Tensor, geometry: list[int]) -> list[Tensor]:
    channels, taps = x.shape[3], Geometry(*geometry).taps
    return [
        x.new_empty(shape, dtype=torch.float32)
        for shape in ((channels, taps), (channels, taps, taps), (channels, taps))
    ]


def _moments_reference(x: Tensor, geometry: list[int]) -> list[Tensor]:
    size, stride, padding, dilation = geometry
    patches = F.unfold(x.permute(0, 3, 1, 2), size, dilation, padding, stride).unflatten(1, (x.shape[3], -1))
    patches = patches.permute(1, 2, 0, 3).flatten(2)
    mean = patches.mean(2)
    centred = patches - mean[:, :, None]
    return [mean, centred @ centred.mT / patches.shape[2]]


#: The float32 mean (C, K) and biased covariance (C, K, K) of each channel's patches. They give the batch
#: statistics of any depthwise filter without building its output. A copy of the mean is kept for the backward pass.
patch_moments = FusedOp(
    "patch_moments",
    "Tensor x, int[] geometry",
    family="moments",
    fake=_moments_fake,
    reference=_moments_reference,
    kept=1,
)
