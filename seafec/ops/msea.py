"""MSEA-Net's fused ops: the steps that torch runs slowly. Maps are (N, H, W, C), and weights are float32."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops.library import FusedOp

_MSCA_PARTS = (
    *("first", "second", "third", "norm0", "norm1", "norm2"),
    *("attend_in", "wide", "dilated", "attend_out", "project", "squeeze", "expand"),
)
#: An MSCA block's weights and biases, in the order that the whole-block kernels take them.
MSCA_TENSORS = (*_MSCA_PARTS, *(f"{part}_bias" for part in _MSCA_PARTS[3:]))
#: Each of its norms' eps, and the slope after it.
Settings = tuple[tuple[float, float], ...]


def _depthwise_reference(x: Tensor, filters: Tensor, bias: Tensor, dilation: int) -> list[Tensor]:
    padding = dilation * (filters.shape[-1] // 2)
    return [F.conv2d(x.permute(0, 3, 1, 2), filters, bias, 1, padding, dilation, len(filters)).permute(0, 2, 3, 1)]


#: A depthwise convolution that keeps the size, with `filters` (C, 1, k, k) for an odd k, and `bias` (C,).
depthwise = FusedOp(
    "depthwise",
    "Tensor x, Tensor filters, Tensor bias, int dilation",
    fake=lambda x, *_: [x.new_empty(x.shape)],
    reference=_depthwise_reference,
)


def _norm_act_fake(x: Tensor, *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape), x.new_empty((x.shape[0], 2, x.shape[3]), dtype=torch.float32)]


def _norm_act_reference(x: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float) -> list[Tensor]:
    centred = x - x.mean((1, 2), keepdim=True)
    variance = centred.square().mean((1, 2), keepdim=True)
    return [F.leaky_relu(centred * (variance + eps).rsqrt() * weight + bias, slope)]


#: An affine instance norm and a leaky ReLU, then the (N, 2, C) means and reciprocal deviations, which the backward
#: pass reuses.
norm_act = FusedOp(
    "norm_act",
    "Tensor x, Tensor weight, Tensor bias, float eps, float slope",
    fake=_norm_act_fake,
    reference=_norm_act_reference,
    saved=1,
)

STEPS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "none": lambda y, _: y,
    "relu": lambda y, _: y.relu(),
    "times": torch.mul,
    "plus": torch.add,
}


def plain_pointwise(x: Tensor, weight: Tensor, bias: Tensor | None, then: str, other: Tensor | None) -> Tensor:
    """A 1x1 convolution, and `then` one of the `STEPS`, with the map `other` if it takes two."""
    return STEPS[then](F.linear(x, weight, bias), other)


#: The same in one pass, for float32 on the CPU. `other` is None unless the step takes it.
pointwise = FusedOp(
    "pointwise",
    "Tensor x, Tensor weight, Tensor? bias, str then, Tensor? other",
    fake=lambda x, weight, *_: [x.new_empty((*x.shape[:-1], weight.shape[0]))],
    reference=lambda *arguments: [plain_pointwise(*arguments)],
)
