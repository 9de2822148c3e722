"""The fused op's result from its own arguments, through the plain equations, for gradients of gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from seafec.ops import reference
from seafec.ops.spec import Spec


def layer(spec: Spec, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    if any(spec.shared):
        raise RuntimeError("SyncBatchNorm has no gradients of gradients")
    weights = spec.by_name([tensor.float() for tensor in tensors])
    branches = [branch(spec, x, weights) for branch, present in ((_scarf, spec.span), (_mefe, spec.scales)) if present]
    if len(branches) == 1:
        return branches[0]
    return reference.blend(branches[0], branches[1], weights["start"], weights["logit"], rescale=not spec.normed)


def _normalize(spec: Spec, weights: dict[str, Any], index: int, x: Tensor) -> Tensor:
    batched = spec.batched[index]
    mean, variance = (None if batched else weights[name][index].clone() for name in ("running_mean", "running_var"))
    return F.batch_norm(
        x, mean, variance, weights["gamma"][index], weights["beta"][index], batched, eps=spec.eps[index]
    )


def _scarf(spec: Spec, x: Tensor, weights: dict[str, Any]) -> Tensor:
    size, stride, padding, dilation = spec.geometry
    filters = weights["expand"] if spec.normed else reference.plus_identity(weights["expand"], size)

    def features(x: Tensor) -> Tensor:
        x = F.conv2d(x, filters, weights.get("shift"), stride, padding, dilation, spec.channels)
        return F.prelu(_normalize(spec, weights, 0, x) if spec.normed else x, weights["slope"] + (not spec.normed))

    attend = partial(F.conv2d, weight=weights["attend"], groups=spec.channels)
    eca = partial(F.conv1d, weight=weights["eca"], padding=spec.span // 2)
    project = partial(reference.project_taps, weight=weights["project"], taps=spec.geometry.taps, groups=spec.groups)
    return reference.scarf(x, spec.geometry, spec.channels, attend, features, eca, project)


def _mefe(spec: Spec, x: Tensor, weights: dict[str, Any]) -> Tensor:
    count, first = len(spec.scales), int(spec.normed)

    def context(index: int, x: Tensor) -> Tensor:
        x = _normalize(spec, weights, first + index, F.conv2d(x, weights["reduce"][index])).relu()
        x = F.conv2d(x, weights["spread"][index], padding=1, groups=spec.each)
        return _normalize(spec, weights, first + count + index, x).relu()

    def refine(x: Tensor) -> Tensor:
        x = F.conv2d(F.conv2d(x, weights["edge"], padding=1, groups=count * spec.each), weights["mix"], groups=count)
        return _normalize(spec, weights, first + 2 * count, x)

    contexts = [partial(context, index) for index in range(count)]
    return reference.mefe(
        x, spec.geometry, spec.scales, spec.grid, contexts, refine, partial(F.conv2d, weight=weights["fuse"])
    )
