"""The graph of SCARF that is recorded for a runtime: with its norm folded, and one tap at a time.

ONNX Runtime and OpenVINO run that about twice as fast as the layer's own equation: they have kernels for a plain
depthwise convolution, and no map is regrouped.
"""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops import resample
from seafec.ops.folding import folded
from seafec.ops.unmodified import why_modified


def applies(layer: Any, x: Tensor) -> bool:
    """Whether a traced SCARF is bound for a runtime, and nothing depends on calls to its children."""
    if not (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()):
        return False
    return x.dtype == torch.float32 and not (why_modified(layer) or any(part.training for part in layer.children()))


def scarf(layer: Any, x: Tensor) -> Tensor:
    (size, stride, padding, dilation), channels, count = layer.geometry, layer.in_channels, layer.geometry.taps
    filters, shifts, slope = folded(layer)
    filters, shifts = filters.reshape(channels, count, 1, size, size), shifts.view(channels, count)
    attend = layer.attend.weight.reshape(channels, count, 1, 1)
    project = layer.project.weight.reshape(layer.out_channels, count, -1, 1, 1)

    mean = resample.patch_mean(x, size, stride, padding, dilation, training=False)
    logits = [mean * attend[:, tap] for tap in range(count)]
    top = reduce(torch.maximum, logits).detach()
    scores = [(logit - top).exp() for logit in logits]
    total = reduce(torch.add, scores)

    maps = (F.conv2d(x, filters[:, tap], shifts[:, tap], stride, padding, dilation, channels) for tap in range(count))
    features = [part * slope + part.relu() * (1 - slope) for part in maps]  # ONNX Runtime's own PRelu is slow
    means = torch.stack([part.mean((2, 3)) for part in features], 2)
    gate = layer.gate(means.flatten(1)).reshape(-1, channels, count, 1, 1)
    weighted = (scores[tap] / total * features[tap] * gate[:, :, tap] for tap in range(count))
    outputs = (F.conv2d(part, project[:, tap], groups=layer.groups) for tap, part in enumerate(weighted))
    return reduce(torch.add, outputs)
