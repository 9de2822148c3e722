"""MEFE's fused ops. Maps are (N, H, W, C). There are S scales of M channels each."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from seafec.ops import reference
from seafec.ops.library import FusedOp


def _edges_fake(
    contexts: list[Tensor], filters: Tensor, scales: list[int], size: list[int], grid: bool
) -> list[Tensor]:
    return [contexts[0].new_empty((contexts[0].shape[0], *size, filters.shape[0])) for _ in range(2)]


def _edges_reference(
    contexts: list[Tensor], filters: Tensor, scales: list[int], size: list[int], grid: bool
) -> list[Tensor]:
    features = reference.upsample([context.permute(0, 3, 1, 2) for context in contexts], scales, *size, grid)  # type: ignore[call-arg, arg-type]
    filtered = F.conv2d(reference.edges(features), filters, padding=1, groups=len(filters))
    return [features.permute(0, 2, 3, 1), filtered.permute(0, 2, 3, 1)]


#: The contexts upsampled to `size`, and their edges after the float32 depthwise `filters` (S * M, 1, 3, 3).
#: Both are (N, *size, S * M).
upsample_edges = FusedOp(
    "upsample_edges",
    "Tensor[] contexts, Tensor filters, int[] scales, SymInt[] size, bool grid",
    family="mefe",
    fake=_edges_fake,
    reference=_edges_reference,
)


def _enhance_fake(x: Tensor, contexts: list[Tensor], refine: list[Tensor], *arguments: Any) -> list[Tensor]:
    *_, stride, _ = arguments
    batch, height, width, _ = x.shape
    return [x.new_empty((batch, (height + stride - 1) // stride, (width + stride - 1) // stride, refine[0].shape[0]))]


#: All of MEFE before its last 1x1 convolution, for inference with running statistics: (N, h, w, S * M).
#: It takes the layer's tensors as they are, since folding seven norms would take longer than a small map does.
#: With norm = (weight, bias, running mean, running variance), `contexts` holds (reduce, *norm, spread, *norm)
#: for each scale, `refine` holds (edge, mix, *norm), and `eps` holds each norm's, in the same order.
enhance = FusedOp(
    "enhance",
    "Tensor x, Tensor[] contexts, Tensor[] refine, float[] eps, int[] scales, int stride, bool grid",
    family="mefe",
    fake=_enhance_fake,
)
